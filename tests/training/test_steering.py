"""The best checkpoint, early stopping, samples and callbacks."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import distrain
from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.runs import Trial, assert_same_run

slow = pytest.mark.slow
PROMPTS = ["Hi", "What is seven times eight, please?", "Why?"]
CHATS = [{"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": p[::-1]}]} for p in PROMPTS]
CALLBACKS = """
import json, os, signal
SCORES = [0, 3, 5, 4, 5, 2, 9, 9]

def score(step):
    return {"score": SCORES[step.number] + step.rank}

def die_at_4(step):
    if step.number == 4:
        os.kill(os.getpid(), signal.SIGKILL)

def last_rank_asks(step):
    with open(f"{__file__}.{step.rank}.calls", "a") as file:
        print(step.number, sorted({"loss", "eval_loss"} & step.metrics.keys()), file=file)
    if step.rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        {1: step.save, 3: step.stop}.get(step.number, lambda: None)()

def answer(step):
    with open(f"{__file__}.{step.rank}.{step.number}.json", "w") as file:
        json.dump(step.generate([[{"role": "user", "content": "Hi"}], "Why?"], max_new_tokens=6), file)

def alone(step):
    if step.rank == 0:
        step.generate(["Hi"])

def divide(step):
    return {"ratio": 1 / (2 - step.number)}

def text(step):
    return {"best answer": "seven"}

def no_arguments():
    pass
"""


@pytest.fixture
def callback(tmp_path):
    (file := tmp_path / "steer.py").write_text(CALLBACKS)
    return lambda name: f"{file}:{name}"


def scored(folder, model_of, callback, **keys):
    best = {"metric": "score", "mode": "max", "patience": 3}
    keys = {"train__steps": 7, "train__best": best, "checkpoint__keep": 1, "callbacks": [callback("score")]} | keys
    return Trial(folder, model_of("llama"), **keys)


def test_the_best_evaluation_becomes_the_result_and_patience_ends_the_run(tmp_path, model_of, capsys):
    other_rows = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.make_rows()[:3] + tiny.make_rows(seed=1))
    keys = {"data__eval": other_rows, "train__eval_every": 1, "train__eval_at_start": True, "train__steps": 40}
    trial = Trial(tmp_path, model_of("llama"), train__best__patience=2, checkpoint__keep=1, **keys).train()
    losses = [line["eval_loss"] for line in trial.evaluations()]
    step = losses.index(min(losses))
    assert [line["step"] for line in trial.evaluations()] == list(range(step + 3)) and 0 < step < 30
    assert trial.status()["best"] == {"step": step, "value": losses[step]}
    assert (trial.status()["status"], trial.checkpoints()) == ("finished", [step, step + 2])
    rows = [json.loads(line) for line in other_rows.read_text().splitlines()]
    assert main(["export", str(trial.out), str(tmp_path / "exported")]) == 0
    for folder, expected in [
        (trial.model, losses[0]),
        (trial.out / "final", losses[step]),
        (tmp_path / "exported", losses[step]),
    ]:
        assert oracle.evaluate(oracle.load(folder), rows) == pytest.approx(expected, rel=1e-4)
    assert main(["plot", str(trial.out), "-o", str(tmp_path / "plot.svg")]) == 0
    assert f"best: step {step}" in (tmp_path / "plot.svg").read_text()
    shutil.rmtree(trial.out / "final")  # as after a kill between the last save and the export
    assert len(trial.train().evaluations()) == len(losses)
    assert oracle.evaluate(oracle.load(trial.out / "final"), rows) == pytest.approx(losses[step], rel=1e-4)


def test_the_untrained_model_can_be_the_best(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), train__eval_at_start=True, train__best__mode="max")
    trial.train(train__stop_at_step=1).train()
    assert [line["step"] for line in trial.evaluations()] == [0, 1, 2, 3]
    assert "at step 0, before any training" in capsys.readouterr().out
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), oracle.load(trial.model).state_dict())


@slow
@pytest.mark.parametrize("engine", ["fsdp", "zero2"])
def test_the_best_and_the_patience_survive_a_kill_and_another_layout(tmp_path, model_of, callback, engine):
    whole = scored(tmp_path / "whole", model_of, callback).train()
    broken = scored(tmp_path / "broken", model_of, callback, checkpoint__every=3)
    with pytest.raises(AssertionError):
        broken.train(2, layout__engine=engine, callbacks=[callback("score"), callback("die_at_4")])
    assert_same_run(broken.train(), whole, exactly=False)
    assert broken.status()["best"] == whole.status()["best"] == {"step": 2, "value": 5}
    assert broken.checkpoints() == [2, 5]
    torch.testing.assert_close(broken.weights(), whole.weights(), atol=2e-4, rtol=0)


def test_the_last_step_never_stands_in_for_a_lost_best_one(tmp_path, model_of, callback, capsys):
    trial = scored(tmp_path, model_of, callback).train(train__stop_at_step=3)
    shutil.rmtree(trial.out / "checkpoints/step-2")
    assert "It is the best step" in trial.refusal(capsys)
    assert not (trial.out / "final").exists()


def test_a_mistyped_metric_is_refused_with_the_names_and_can_be_corrected(tmp_path, model_of, callback, capsys):
    assert "eval_loss, perplexity" in Trial(tmp_path, model_of("llama")).refusal(capsys, train__best__metric="loss")
    assert not (tmp_path / "run").exists()
    trial = scored(tmp_path, model_of, callback, train__eval_every=2, checkpoint__every=1)
    assert "eval_tokens, score" in trial.refusal(capsys, train__best__metric="scores")
    assert trial.train().status()["best"]["step"] == 2


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_any_rank_can_save_and_stop_and_a_callback_runs_once_a_step(tmp_path, model_of, callback, ranks):
    keys = {"train__steps": 9, "train__eval_every": 2, "callbacks": [callback("last_rank_asks"), callback("score")]}
    trial = Trial(tmp_path, model_of("llama"), **keys).train(ranks)
    assert (trial.checkpoints(), trial.status()["status"], trial.status()["step"]) == ([1, 3], "finished", 3)
    assert [line["step"] for line in trial.evaluations()] == [2, 3] and trial.weights()
    assert [line["score"] for line in trial.lines() if "score" in line] == [3, 5, 4]
    for rank in range(ranks):
        calls = (tmp_path / f"steer.py.{rank}.calls").read_text().splitlines()
        assert calls == ["1 ['loss']", "2 ['eval_loss', 'loss']", "3 ['loss']"]


def test_a_function_in_the_recipe_gets_a_step_that_it_cannot_change(tmp_path, model_of):
    def look(step):
        assert isinstance(step, distrain.Step)
        with pytest.raises(TypeError):
            step.metrics["loss"] = 0
        with pytest.raises(AttributeError):
            step.number = 0
        return {"loss_of_ids": step.model(torch.tensor([[4, 5, 6]]), labels=torch.tensor([[4, 5, 6]])).loss}

    trial = Trial(tmp_path, model_of("llama"))
    status = distrain.train(json.loads(trial.file.read_text()) | {"callbacks": [look]})
    expected = oracle.evaluate(oracle.load(trial.out / "final"), [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}])
    assert status["loss_of_ids"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("divide", 1, "callbacks: divide failed with ZeroDivisionError"),
        ("text", 1, "returned a str for 'best answer'"),
        ("no_arguments", 2, "must take one argument"),
        ("absent", 2, "cannot load"),
    ],
)
def test_a_faulty_callback_is_named_and_costs_no_checkpoint(tmp_path, model_of, callback, capsys, name, code, words):
    trial = Trial(tmp_path, model_of("llama"), checkpoint__every=1)
    assert main(trial.words(callbacks=callback(name))) == code
    assert words in capsys.readouterr().err
    assert trial.checkpoints() == {"divide": [1, 2], "text": [1]}.get(name, [])
    assert [line["step"] for line in trial.train().steps()] == [1, 2, 3]


def chatting(folder, tmp_path, kind="llama", **keys):
    model = tiny.save_text_model(tmp_path / "model", kind) if not (tmp_path / "model").exists() else tmp_path / "model"
    return Trial(folder, model, CHATS, data__chat_template="chatml", train__eval_every=2, **keys)


def stock_answer(folder, prompt, new_tokens):
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ].tolist()
    stops = model.generation_config.eos_token_id
    return tokenizer.decode([token for token in new if token not in stops])


@pytest.mark.parametrize(
    ("ranks", "kind", "keys"),
    [
        (1, "llama", {"model__lora__rank": 4, "model__lora__dropout": 0.1}),
        pytest.param(2, "llama", {"layout__engine": "fsdp", "layout__recompute": True}, marks=slow),
        pytest.param(1, "lfm2", {"layout__tile_tokens": 4, "layout__recompute": "selective"}, marks=slow),
        pytest.param(2, "llama", {"layout__engine": "zero3"}, marks=slow),
        pytest.param(2, "qwen3_moe", {"layout__engine": "fsdp", "layout__expert_parallel": 2}, marks=slow),
    ],
)
def test_generation_in_training_is_stock_generate_and_changes_nothing(tmp_path, callback, ranks, kind, keys):
    plain = chatting(tmp_path / "plain", tmp_path, kind, **keys).train(ranks)
    keys = keys | {"log__samples": PROMPTS, "log__sample_tokens": 6, "callbacks": callback("answer")}
    trial = chatting(tmp_path / "sampled", tmp_path, kind, **keys).train(ranks)
    assert_same_run(trial, plain, exactly=True)
    assert main(["export", str(trial.out), str(tmp_path / "exported"), "--merge"]) == 0
    expected = [stock_answer(tmp_path / "exported", prompt, 6) for prompt in PROMPTS]
    samples = [json.loads(line) for line in (trial.out / "samples.jsonl").read_text().splitlines()]
    assert [line["step"] for line in samples] == [2, 2, 2, 3, 3, 3] and any(expected)
    assert samples[3:] == [{"step": 3, "prompt": p, "generated": g} for p, g in zip(PROMPTS, expected, strict=True)]
    for rank in range(ranks):
        assert json.loads((tmp_path / f"steer.py.{rank}.3.json").read_text()) == expected[::2]


@slow
def test_generating_on_one_rank_is_an_error_not_a_hang(tmp_path, callback):
    with pytest.raises(AssertionError, match=r"alone must call step\.generate on every rank"):
        chatting(tmp_path, tmp_path, callbacks=callback("alone")).train(2)


def test_samples_from_a_file_stand_once_after_a_resume_and_a_users_file_is_left_alone(tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("\ufeffHi\r\n\r\nWhy?\r\n")
    trial = chatting(
        tmp_path, tmp_path, log__samples=tmp_path / "prompts.txt", log__sample_tokens=2, checkpoint__every=1
    )
    shutil.rmtree(trial.train(train__stop_at_step=2).out / "checkpoints/step-2")
    samples = [json.loads(line) for line in (trial.train().out / "samples.jsonl").read_text().splitlines()]
    assert [(line["step"], line["prompt"]) for line in samples] == [(2, "Hi"), (2, "Why?"), (3, "Hi"), (3, "Why?")]
    assert "sample  Why?" in capsys.readouterr().out
    (trial.out / "samples.jsonl").write_text('{"prompt": "mine"}\n')
    assert "samples.jsonl, which no distrain run wrote" in trial.refusal(capsys, "--overwrite")
    assert "prompt.txt" in trial.refusal(capsys, output_dir=tmp_path / "other", log__samples="prompt.txt")
