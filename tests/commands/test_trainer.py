"""A user's own loop around `distrain.Trainer`, against plain PyTorch."""

import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

import distrain
from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial

slow, gpu = pytest.mark.slow, pytest.mark.gpu
ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
IDS = torch.tensor([[4, 5, 6, 7]])
ROWS = tiny.make_rows()


def recipe_for(folder, model, /, **sections):
    keys = {"output_dir": str(folder / "run"), "model": {"path": str(model)}, "train": {"precision": "fp32"}}
    keys["optim"] = {"lr": RATE, "eps": EPS, "schedule": "constant"}
    return keys | {
        name: keys.get(name, {}) | more if isinstance(more, dict) else more for name, more in sections.items()
    }


def lines_of(folder):
    return [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


def status_of(folder):
    return json.loads((folder / "run" / "status.json").read_text())


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "run" / "checkpoints").glob("step-*"))


def weighted_rows(step):
    """Another number of rows at each step, and at the last fewer than ranks. Weights of each form, and of each sign."""
    rows, draw = tiny.make_rows(tiny.UNEQUAL_LENGTHS[step : 7 - step], seed=step), random.Random(step)
    forms = [lambda _: {"loss_weight": draw.uniform(-1, 2)}, lambda _: {}]
    forms.append(lambda row: {"loss_weight": [draw.uniform(-1, 2) for _ in row["labels"]]})
    return [row | forms[at % 3](row) for at, row in enumerate(rows)]


def logprobs(model, row):
    logits, labels = model(torch.tensor([row["input_ids"]])).logits[0, :-1], torch.tensor(row["labels"][1:])
    return -F.cross_entropy(logits, labels, reduction="none")[labels != -100]


def weighted_loss(model, row, rows):
    weights = torch.tensor(row.get("loss_weight", 1.0)).expand(len(row["labels"]))[1:]
    return -(logprobs(model, row) * weights[torch.tensor(row["labels"][1:]) != -100]).sum() / oracle.targets_in(rows)


def assert_same_weights(folder, model):
    torch.testing.assert_close(
        oracle.load(folder / "run" / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0
    )


def process_state():
    logger = logging.getLogger("distrain")
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)]
    return len(dist.distributed_c10d._world.pg_map), handlers, set(logger.handlers), logger.level, logger.propagate


def loops(recipes, until, finishes):
    """Takes each run to that step, one after another in this process."""
    results, states = [], [process_state()]
    for recipe in recipes:
        with distrain.Trainer(recipe) as trainer:
            lines = [trainer.step(weighted_rows(step)) for step in range(trainer.steps_done, until)]
            found = {"lines": lines, "logprobs": [each.tolist() for each in trainer.logprobs(ROWS)]}
            found |= {"loss": trainer.evaluate(ROWS)["eval_loss"], "logits": trainer.model(IDS).logits.tolist()}
            parameters = [weakref.ref(each) for each in trainer.model.parameters()]
            if finishes:
                trainer.finish()
        results.append(found | {"alive": sum(each() is not None for each in parameters)})
        states.append(process_state())
    return results, [state[0] for state in states], all(state[1:] == states[0][1:] for state in states)


@slow
def test_a_loop_of_weighted_rows_is_plain_pytorch_on_every_engine_and_across_a_resume(tmp_path, model_of):
    base, model = model_of("llama"), oracle.load(model_of("llama"))
    figures = oracle.train(model, map(weighted_rows, range(4)), [RATE] * 4, eps=EPS, row_loss=weighted_loss)
    alone = [recipe_for(tmp_path / engine, base, layout={"engine": engine}) for engine in ENGINES]
    ((results, groups, has_same_handlers),) = Ranks(1, loops, alone, 2, False).results()
    assert (groups, has_same_handlers, [each["alive"] for each in results]) == ([0] * 6, True, [0] * 5)

    layouts = [{"engine": engine, "micro_tokens": 40} for engine in [*ENGINES[1:], ENGINES[0]]]
    together = [recipe | {"layout": layout} for recipe, layout in zip(alone, layouts, strict=True)]
    first, second = Ranks(2, loops, [*together, together[0]], 4, True).results()
    assert first == second
    results, groups, has_same_handlers = first
    assert has_same_handlers and groups[2:] == [groups[2]] * 5
    for engine, found in zip(ENGINES, results, strict=False):
        lines = lines_of(tmp_path / engine)
        assert lines[2:] == found["lines"] and found["alive"] == 0
        for line, expected in zip(lines, figures, strict=True):
            assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4)
        assert found["logprobs"] == [pytest.approx(logprobs(model, row).tolist(), abs=2e-3) for row in ROWS]
        assert found["loss"] == pytest.approx(oracle.evaluate(model, ROWS), rel=2e-4)
        torch.testing.assert_close(torch.tensor(found["logits"]), model(IDS).logits, atol=2e-3, rtol=0)
        assert_same_weights(tmp_path / engine, model)


def scaled(tokens):
    return -tokens.logprobs * tokens.fields["scale"], {"sure": tokens.logprobs.exp()}


def fails_on_long_rows(tokens):
    return -tokens.logprobs if len(tokens.logprobs) < 41 else 1 / 0


def loop_with_mistakes(recipe):
    rank, errors = int(os.environ.get("RANK", 0)), []
    with_scale = [row | {"scale": 2.0} for row in ROWS]
    mistakes = [
        lambda: trainer.step(with_scale[:2], loss=fails_on_long_rows),
        lambda: trainer.step(ROWS[rank:]),
        lambda: trainer.step([ROWS[0] | {"loss_weight": rank}]),
        lambda: trainer.step([{"input_ids": [3, 4 + 1000 * rank]}]),
        lambda: distrain.export(recipe["output_dir"], "nowhere") if rank else trainer.logprobs(ROWS),
    ]
    with distrain.Trainer(recipe) as trainer:
        for mistake in mistakes:
            with pytest.raises((distrain.UserError, distrain.RunError)) as raised:
                mistake()
            errors.append(str(raised.value))
        if rank:
            trainer.model(IDS)
        line = trainer.step(with_scale, loss=scaled, lr=RATE / 2)
        trainer.step(ROWS)
        found = [each.tolist() for each in trainer.logprobs(ROWS)]
        trainer.finish()
    distrain.export(recipe["output_dir"], f"{recipe['output_dir']}-exported")
    return errors, line, found


@slow
@pytest.mark.parametrize(
    "layout", [pytest.param({"engine": "fsdp"}, marks=gpu), {"engine": "zero2"}, {"context_parallel": 2}], ids=str
)
def test_a_mistake_is_one_error_on_all_ranks_and_leaves_the_run_as_it_was(tmp_path, model_of, layout):
    model = oracle.load(model_of("llama"))
    doubled = [row | {"loss_weight": 2.0} for row in ROWS]
    figures = oracle.train(model, [doubled, ROWS], [RATE / 2, RATE], eps=EPS, row_loss=weighted_loss)
    recipe = recipe_for(tmp_path, model_of("llama"), layout=layout, data={"fields": ["scale"]})
    first, second = Ranks(2, loop_with_mistakes, recipe).results()
    assert first == second
    errors, line, found = first
    assert "loss: fails_on_long_rows failed with ZeroDivisionError" in errors[0]
    assert all("Rank 1 passed other rows or arguments to trainer.step" in error for error in errors[1:4])
    assert "Rank 0 called trainer.logprobs, but rank 1 called distrain.export" in errors[4]
    assert line["loss"] == pytest.approx(figures[0]["loss"], rel=2e-4) and 0 < line["sure"] < 1
    assert found == [pytest.approx(logprobs(model, row).tolist(), abs=2e-3) for row in ROWS]
    assert_same_weights(tmp_path, model)
    assert (tmp_path / "run-exported" / "model.safetensors").exists()


def interrupted_loops(recipes):
    """In each run, something else befalls rank 1 after the second step."""
    faults = [lambda: 1 / 0, sys.exit, lambda: signal.raise_signal(signal.SIGINT)]
    faults.append(lambda: signal.raise_signal(signal.SIGTERM))
    endings = []
    for recipe, fault in zip(recipes, faults, strict=True):
        with pytest.raises(BaseException) as raised, distrain.Trainer(recipe) as trainer:
            while trainer.step(ROWS)["step"] < 9:
                if trainer.steps_done == 2 and os.environ["RANK"] == "1":
                    fault()
        endings.append(raised.type.__name__)
    return endings


@slow
def test_whatever_ends_one_rank_ends_all_once_the_step_is_saved(tmp_path, model_of):
    folders = [tmp_path / name for name in ("error", "exit", "interrupt", "terminate")]
    first, second = Ranks(2, interrupted_loops, [recipe_for(each, model_of("llama")) for each in folders]).results()
    assert first == ["RunError", "UserError", "KeyboardInterrupt", "SystemExit"]
    assert second == ["ZeroDivisionError", *first[1:]]
    assert [saved_steps(each) for each in folders] == [[2]] * 4
    statuses = [status_of(each) for each in folders]
    assert "ZeroDivisionError" in statuses[0]["error"] and "rank 1 closed the trainer" in statuses[1]["error"]
    assert [each["stopped_by"] for each in statuses[2:]] == ["SIGINT", "SIGTERM"]


@pytest.mark.parametrize("place", ["between calls", "in an evaluation"])
def test_ctrl_c_saves_at_once_and_ends_a_loop_of_runs(tmp_path, model_of, place):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        reached.append(place)

    before, reached = process_state(), []
    with pytest.raises(KeyboardInterrupt):
        for name in "ab":
            with distrain.Trainer(recipe_for(tmp_path / name, model_of("llama"))) as trainer:
                trainer.step(ROWS)
                trainer.model.model.layers[0].register_forward_hook(interrupt)
                interrupt() if place == "between calls" else trainer.evaluate(ROWS)
    assert (saved_steps(tmp_path / "a"), status_of(tmp_path / "a")["stopped_by"]) == ([1], "SIGINT")
    assert not reached and not (tmp_path / "b").exists() and process_state() == before


@slow
def test_bad_arguments_are_refused_and_change_nothing(tmp_path, model_of):
    recipe = recipe_for(tmp_path, model_of("llama"), optim={"schedule": "cosine"})
    with pytest.raises(distrain.UserError, match=r"data\.train is missing"):
        distrain.train(recipe)
    with distrain.Trainer(recipe) as trainer:
        for words, call in {
            "needs the run's length": lambda: trainer.step(ROWS),
            "rows is empty": lambda: trainer.step([], lr=RATE),
            r"rows\[1\]": lambda: trainer.step([ROWS[0], {"what": 1}], lr=RATE),
            "lr is -1": lambda: trainer.step(ROWS, lr=-1),
            "loss is 'dpo'": lambda: trainer.step(ROWS, loss="dpo"),
            "one value for each token": lambda: trainer.step(ROWS, loss=lambda each: each.logprobs.sum(), lr=RATE),
            "'loss', which is taken": lambda: trainer.step(ROWS, lr=RATE, metrics={"loss": 1}),
            "nothing to evaluate on": trainer.evaluate,
            "need a tokenizer": lambda: trainer.generate("Hi"),
            r"data\.train is missing": trainer.fit,
        }.items():
            with pytest.raises(distrain.UserError, match=words):
                call()
        state = torch.get_rng_state()
        with torch.no_grad():
            line = trainer.step(pd.DataFrame(ROWS), lr=RATE, metrics={"reward": 3})
        assert torch.equal(torch.get_rng_state(), state)
    (expected,) = oracle.train(oracle.load(model_of("llama")), [ROWS], [RATE])
    assert {key: line[key] for key in [*expected, "reward"]} == pytest.approx(expected | {"reward": 3}, rel=2e-4)
    assert (trainer.steps_done, saved_steps(tmp_path), status_of(tmp_path)["status"]) == (1, [1], "stopped")
    with pytest.raises(distrain.UserError, match="closed"):
        trainer.step(ROWS, lr=RATE)


@slow
def test_the_recipes_keys_steer_the_loop_and_a_finished_run_can_go_on(tmp_path, model_of):
    def loop(until, **train):
        keys = {"data": {"eval": ROWS}, "checkpoint": {"every": 2, "keep": 9}, "callbacks": [lambda step: {"twice": 2}]}
        with distrain.Trainer(recipe_for(tmp_path, model_of("qwen2_moe"), train=train, **keys)) as trainer:
            lines = [trainer.step(ROWS) for _ in range(trainer.steps_done, until)]
            assert all(line in lines_of(tmp_path) for line in lines)
            trainer.finish()
            with pytest.raises(distrain.UserError, match="finished"):
                trainer.step(ROWS)
            return trainer.evaluate()

    assert loop(5, stop_at_step=3, eval_every=2) is None
    assert (status_of(tmp_path)["stopped_by"], saved_steps(tmp_path)) == ("train.stop_at_step", [2, 3])
    evaluation = loop(5, eval_every=2)
    assert [line["step"] for line in lines_of(tmp_path) if "eval_loss" in line] == [2, 4, 5]
    assert lines_of(tmp_path)[-1] == {"step": 5} | evaluation == {"step": 5} | distrain.evaluate(tmp_path / "run")
    finished = status_of(tmp_path), lines_of(tmp_path)
    assert loop(5) == evaluation and (status_of(tmp_path), lines_of(tmp_path)) == finished
    later = loop(6)
    for name, expected in {"final-step-5": evaluation, "final": later}.items():
        assert oracle.evaluate(oracle.load(tmp_path / "run" / name), ROWS) == pytest.approx(
            expected["eval_loss"], rel=1e-4
        )
    assert main(["plot", str(tmp_path / "run"), "-o", str(tmp_path / "plot.png")]) == 0


PAIRS = [{"prompt": f"{a} + 2 =", "chosen": f" {a + 2}", "rejected": " no idea"} for a in range(6)]
TEXTS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tiny.save_text_model(tmp_path_factory.mktemp("chat"))
    turn = "{{ m.role }}: {{ m.content }}</s>"
    prompt = "{% if add_generation_prompt %}assistant: {% endif %}"
    (folder / "chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}{{% endfor %}}{prompt}")
    return folder


def checksum(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


@slow
@pytest.mark.parametrize("name", ["dpo", "distill", "grpo"])
def test_steps_with_a_second_model_are_those_of_the_recipes_loop(tmp_path, chat_model, name):
    keys = {"objective": {"name": name}, "optim": {"lr": 1e-5}, "train": {"steps": 3, "global_batch_size": 2}}
    rows = {"dpo": PAIRS, "distill": TEXTS, "grpo": [{"prompt": row["prompt"]} for row in TEXTS]}[name]
    if name == "distill":
        keys["objective"]["teacher"] = str(tiny.save_text_model(tmp_path / "teacher", "qwen3"))
    elif name == "grpo":
        keys["objective"] |= {"rewards": [checksum], "beta": 0.1}
        keys["rollout"] = {"samples": 3, "max_new_tokens": 3}
    with distrain.Trainer(
        recipe_for(tmp_path / "fit", chat_model, data={"train": rows, "shuffle": False}, **keys)
    ) as fit:
        assert fit.fit()["status"] == "finished"
        expected = fit.evaluate(rows)
    for until in (2, 3):
        with distrain.Trainer(recipe_for(tmp_path / "loop", chat_model, **keys)) as trainer:
            for step in range(trainer.steps_done, until):
                trainer.step(rows[2 * step : 2 * step + 2])
            found, lengths = trainer.evaluate(rows), [len(each) for each in trainer.logprobs(TEXTS[:1])]
    norms = [[line["grad_norm"] for line in lines_of(tmp_path / each)] for each in ("fit", "loop")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4) and len(set(norms[0])) == 3
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5) and lengths == [3]


@slow
def test_a_row_that_is_longer_than_planned_is_learned_whole(tmp_path, model_of):
    base = model_of("mistral", max_position_embeddings=4096, num_hidden_layers=1)
    rows = tiny.make_rows([2100, 9])
    with distrain.Trainer(recipe_for(tmp_path, base)) as trainer:
        line = trainer.step(rows)
    (expected,) = oracle.train(oracle.load(base), [rows], [RATE])
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4)
    assert any("over 2,048 tokens runs with activation" in note for note in status_of(tmp_path)["setup"]["notes"])


@slow
def test_draws_follow_from_the_step_and_the_call_and_prompts_from_training(tmp_path, chat_model):
    def draw(trainer):
        return trainer.generate(["Hi", "Hi"], n=2, temperature=1.0, max_new_tokens=6)

    recipe = recipe_for(tmp_path, chat_model, optim={"lr": 0}, log={"samples": ["Hi"], "sample_tokens": 2})
    with distrain.Trainer(recipe | {"train": {"precision": "fp32", "eval_every": 1}}) as trainer:
        calls = [draw(trainer), draw(trainer)]
        assert trainer.tokenizer.decode(calls[0][0].row["input_ids"]).startswith("user: Hi</s>assistant: ")
        for sample, found in zip(calls[0], trainer.logprobs([each.row for each in calls[0]]), strict=True):
            assert found.tolist() == pytest.approx(sample.logprobs, abs=1e-4)
        trainer.step(TEXTS)
        calls.append(draw(trainer))
    assert len({tuple(sample.ids) for call in calls for sample in call}) == 12
    with distrain.Trainer(recipe) as trainer:
        assert [sample.ids for sample in draw(trainer)] == [sample.ids for sample in calls[2]]
        (greedy,) = trainer.generate("Hi", max_new_tokens=3)
    assert "user" not in trainer.tokenizer.decode(greedy.row["input_ids"])
    assert distrain.generate(tmp_path / "run", ["Hi"], max_new_tokens=3)[0].row == greedy.row


@slow
def test_a_sample_of_pad_tokens_is_learned_whole(tmp_path):
    model = oracle.load(tiny.save_text_model(tmp_path / "base"))
    torch.nn.init.zeros_(model.lm_head.weight)  # of equal logits the first wins, which is that of <pad>
    model.save_pretrained(tmp_path / "base")
    recipe = recipe_for(tmp_path, tmp_path / "base", model={"special_tokens": {"pad": "<pad>"}})
    with distrain.Trainer(recipe) as trainer:
        (sample,) = trainer.generate("Hi", max_new_tokens=3)
        assert (sample.ids, len(trainer.logprobs([sample.row])[0])) == ([0, 0, 0], 3)


@slow
def test_any_id_of_a_new_models_head_can_be_drawn_and_learned_and_no_other_is_a_prompt(tmp_path):
    config = {key: value for key, value in tiny.config_keys("llama").items() if key != "vocab_size"}
    model = {"config": config, "tokenizer": str(tiny.save_tokenizer(tmp_path / "tokenizer"))}
    with distrain.Trainer(recipe_for(tmp_path, None) | {"model": model}) as trainer:
        for words, prompts in {
            "vocabulary of 320": {"input_ids": [4, 320]},
            "as a row": [4, 5],
            "bytes": b"Hi",
        }.items():
            with pytest.raises(distrain.UserError, match=words):
                trainer.generate(prompts)
        samples = trainer.generate({"input_ids": IDS[0]}, n=4, temperature=9.0, max_new_tokens=8)
        assert max(max(sample.ids) for sample in samples) >= len(trainer.tokenizer)
        assert trainer.step([sample.row for sample in samples])["tokens"] == sum(4 + len(each.ids) for each in samples)


@slow
def test_no_metric_takes_the_place_of_the_runs_own_records(tmp_path, model_of, monkeypatch):
    with distrain.Trainer(recipe_for(tmp_path, model_of("llama"))) as trainer:
        with pytest.raises(distrain.UserError, match="'rollouts', which is taken"):
            trainer.step(ROWS, metrics={"rollouts": 8})
        trainer.step(ROWS, metrics={"best": 0.9, "steps": 7, "recipe": 2})
        threads = set(threading.enumerate())
        trainer.finish()
        assert set(threading.enumerate()) <= threads
    assert lines_of(tmp_path)[0]["steps"] == 7 and status_of(tmp_path)["steps"] is None
    monkeypatch.setenv("HOME", str(tmp_path))
    distrain.export("~/run", "~/exported")
    assert (tmp_path / "exported" / "model.safetensors").exists()


@slow
def test_two_trainers_both_get_a_signal_and_may_close_in_any_order(tmp_path, model_of):
    before = process_state()
    first, second, third = (distrain.Trainer(recipe_for(tmp_path / name, model_of("llama"))) for name in "abc")
    first.close()
    assert callable(signal.getsignal(signal.SIGTERM))
    signal.raise_signal(signal.SIGTERM)
    for trainer in (second, third):
        with pytest.raises(SystemExit), trainer:
            trainer.step(ROWS)
    assert [status_of(tmp_path / name)["stopped_by"] for name in "bc"] == ["SIGTERM"] * 2
    assert process_state() == before


def start_with_own_keys(folder, model):
    rank, errors = int(os.environ["RANK"]), []
    for keys in ({"data": {"train": ROWS[rank:]}}, {"output_dir": str(folder / str(rank)), "seed": rank}):
        with pytest.raises(distrain.UserError) as raised:
            distrain.Trainer(recipe_for(folder, model, **keys))
        errors.append(str(raised.value))
    return errors


@slow
def test_ranks_with_different_recipes_get_one_error(tmp_path, model_of):
    first, second = Ranks(2, start_with_own_keys, tmp_path, model_of("llama")).results()
    assert first == second and not any((tmp_path / name).exists() for name in ("run", "0", "1"))
    assert "in data.train. " in first[0] and "in output_dir and seed. " in first[1]


@slow
def test_the_first_example_of_the_docs_runs(tmp_path, chat_model, monkeypatch):
    page = (Path(distrain.__file__).parents[1] / "docs" / "python.md").read_text()
    example = re.search("```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) < 30
    monkeypatch.chdir(tmp_path)
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model)), {})
    status = json.loads((tmp_path / "runs/sums/status.json").read_text())
    assert (status["status"], status["step"], status["accuracy"]) == ("finished", 8, 0)


@slow
def test_the_functions_do_what_their_commands_do(tmp_path, model_of, capsys):
    trial, before = Trial(tmp_path, model_of("llama"), model__lora__rank=2).train(), process_state()
    distrain.export(trial.out, tmp_path / "merged", merge=True, dtype="fp32")
    expected = oracle.evaluate(oracle.load(tmp_path / "merged"), ROWS[:3])
    assert distrain.evaluate(trial.out, ROWS[:3])["eval_loss"] == pytest.approx(expected, rel=1e-4)
    planned = distrain.plan(trial.file, ranks=2, gpu="H100")
    with pytest.raises(distrain.UserError, match="not an empty folder"):
        distrain.export(trial.out, tmp_path / "merged")
    assert process_state() == before
    capsys.readouterr()
    assert main(["plan", str(trial.file), "--ranks=2", "--gpu=H100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == planned
    assert distrain.plan(recipe_for(tmp_path / "none", model_of("llama")))["steps"] is None


def test_importing_the_package_imports_no_torch():
    code = "import sys, distrain; distrain.Sample, distrain.generate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60, cwd=Path(distrain.__file__).parents[1])
