"""Callbacks, evaluation, samples and logging only observe a step: they cannot lose it, and can run its model."""

import copy
import json
import os
import signal

import pytest
import torch

import distrain
from distrain.cli import main
from distrain.training import run
from tests.support import oracle, tiny
from tests.support.runs import Trial, assert_same_run

slow, gpu = pytest.mark.slow, pytest.mark.gpu
IDS = [4, 5, 6, 7, 8, 9]
EXACTLY = not torch.cuda.is_available()
CODE = f"""
import os, signal, time, torch
SCORES = [0, 3, 7, 4, 5]

def strike(place):
    fault, at, rank = os.environ.get("FAULT", "::").split(":")
    if at == place and rank in ("all", os.environ.get("RANK", "0")):
        {{
            "raise": lambda: 1 / 0,
            "exit": lambda: exit(3),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "hang": lambda: time.sleep(600),
            "signal": lambda: signal.raise_signal(signal.SIGTERM),
        }}[fault]()

def score(step):
    strike(str(step.number))
    return {{"score": SCORES[step.number] + 0 * step.metrics["loss"]}}

def loss(tokens):
    if not torch.is_grad_enabled():
        strike("evaluation")
    return -tokens.logprobs

def take_long(step):
    time.sleep([7, 11][step.rank])

def probe(step):
    ids = torch.tensor([{IDS}])
    logits = step.model.lm_head(step.model.model(ids).last_hidden_state)[0, :-1].float().cpu()
    numbers = {{"by_parts": torch.nn.functional.cross_entropy(logits, ids[0, 1:])}}
    if step.rank == 0:
        numbers["probe"] = step.model(ids, labels=ids).loss
        numbers["next"] = step.model.generate(ids.to(step.model.device), max_new_tokens=2, do_sample=False)[0, -1]
    return numbers
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (file := tmp_path_factory.mktemp("code") / "observe.py").write_text(CODE)
    return lambda name: f"{file}:{name}"


@pytest.fixture(scope="module")
def observed(model_of, code):
    keys = {"train__steps": 4, "train__eval_every": 2, "train__best": {"metric": "score", "mode": "max"}}
    keys |= {"callbacks": code("score"), "objective__name": code("loss"), "checkpoint__keep": 1, "log__every": 1}
    return lambda folder, **more: Trial(folder, model_of("qwen2_moe"), **keys | more)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, observed):
    return observed(tmp_path_factory.mktemp("unbroken")).train()


def assert_goes_on_like(trial, unbroken, exactly=EXACTLY):
    assert_same_run(trial.train(), unbroken, exactly=exactly)
    assert [line.keys() for line in trial.lines()] == [line.keys() for line in unbroken.lines()]
    assert (trial.status()["best"], trial.checkpoints()) == ({"step": 2, "value": 7}, [2, 4])
    torch.testing.assert_close(trial.weights(), unbroken.weights(), atol=0 if exactly else 2e-4, rtol=0)


@slow
@pytest.mark.parametrize(("place", "saved"), [("2", [1, 2]), ("3", [2, 3]), ("4", [2, 4]), ("evaluation", [1, 2])])
def test_a_failing_observer_costs_no_step(tmp_path, observed, unbroken, monkeypatch, place, saved):
    trial = observed(tmp_path)
    with monkeypatch.context() as environment:
        environment.setenv("FAULT", f"raise:{place}:all")
        assert main(trial.words()) == 1
    assert (trial.status()["status"], trial.checkpoints()) == ("failed", saved)
    assert_goes_on_like(trial, unbroken)


@slow
def test_a_callback_that_exits_costs_no_step(tmp_path, observed, monkeypatch):
    trial = observed(tmp_path)
    monkeypatch.setenv("FAULT", "exit:3:all")
    with pytest.raises(SystemExit):
        main(trial.words())
    assert trial.checkpoints() == [2, 3]


@slow
def test_a_log_that_cannot_be_written_costs_no_step(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"))

    def block_the_log(step):
        (trial.out / "metrics.jsonl").unlink()
        (trial.out / "metrics.jsonl").mkdir()

    with pytest.raises(distrain.RunError, match="Could not write"):
        distrain.train(json.loads(trial.file.read_text()) | {"callbacks": [block_the_log]})
    assert trial.checkpoints() == [1]


@slow
def test_the_last_step_is_saved_before_it_is_observed(tmp_path, observed, unbroken):
    trial = observed(tmp_path)
    assert trial.start(1, env={"FAULT": "kill:4:all"}).wait() == [-signal.SIGKILL]
    assert trial.checkpoints() == [2, 4]
    assert_goes_on_like(trial, unbroken)


@slow
@pytest.mark.parametrize(
    ("engine", "fault", "said", "saved"),
    [
        pytest.param("fsdp", "raise:evaluation:1", "loss failed with ZeroDivisionError", [1, 2], marks=gpu),
        ("zero3", "raise:3:0", "score failed with ZeroDivisionError", [2, 3]),
        ("ddp", "hang:3:0", "stalled in the callback score", [2, 3]),
    ],
)
def test_a_step_is_saved_while_other_ranks_are_stuck(tmp_path, observed, unbroken, engine, fault, said, saved):
    trial = observed(tmp_path)
    timeout = 0.15 if fault.startswith("hang") else 10
    ranks = trial.start(2, env={"FAULT": fault}, layout__engine=engine, layout__timeout_minutes=timeout)
    assert ranks.wait(90) == [1, 1]
    assert ranks.output.count(said) == 1 and said in trial.status()["error"], ranks.output
    assert trial.checkpoints() == saved
    assert_goes_on_like(trial, unbroken, exactly=False)


@slow
def test_a_callback_may_take_longer_than_the_timeout_on_all_ranks(tmp_path, model_of, code):
    trial = Trial(tmp_path, model_of("llama"), train__steps=1, callbacks=code("take_long"))
    assert trial.train(2, layout__timeout_minutes=0.1).status()["status"] == "finished"


@slow
def test_a_signal_stops_a_long_evaluation_and_the_resume_does_it(tmp_path, observed, monkeypatch):
    rows = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.make_rows([3] * 300, seed=1))
    whole, trial = (observed(tmp_path / name, data__eval=rows) for name in ("whole", "stopped"))
    with monkeypatch.context() as patched:
        patched.setenv("FAULT", "signal:evaluation:all")
        patched.setattr(run, "SECONDS_TO_END_AN_EVALUATION", 0)
        trial.train()
    assert (trial.status()["stopped_by"], trial.checkpoints(), trial.evaluations()) == ("SIGTERM", [1, 2], [])
    assert_goes_on_like(trial, whole.train())


@slow
@pytest.mark.parametrize(
    ("ranks", "kind", "keys"),
    [
        pytest.param(1, "llama", {"train__precision": "bf16"}, marks=gpu),
        (1, "llama", {"train__precision": "bf16", "model__lora__rank": 4}),
        (2, "llama", {"layout__engine": "zero3", "train__precision": "bf16"}),
        (2, "qwen3_moe", {"layout__engine": "fsdp", "layout__expert_parallel": 2, "layout__recompute": True}),
    ],
    ids=str,
)
def test_the_live_model_gives_the_loss_of_an_export(tmp_path, model_of, code, ranks, kind, keys):
    trial = Trial(tmp_path, model_of(kind), train__steps=2, callbacks=code("probe"), **keys).train(ranks)
    assert main(["export", str(trial.out), str(tmp_path / "exported"), "--merge", "--dtype=fp32"]) == 0
    exported, found = oracle.load(tmp_path / "exported"), trial.lines()[-1]
    loss = oracle.evaluate(exported, [{"input_ids": IDS, "labels": IDS}])
    is_rounded = "train__precision" in keys
    assert [found["probe"], found["by_parts"]] == pytest.approx([loss, loss], rel=5e-3 if is_rounded else 1e-4)
    assert is_rounded or found["next"] == exported.generate(torch.tensor([IDS]), max_new_tokens=2)[0, -1]


def test_a_copy_of_the_live_model_keeps_its_step(tmp_path, model_of):
    trial, kept = Trial(tmp_path, model_of("llama"), checkpoint__every=1), {}

    def keep(step):
        kept[step.number] = copy.deepcopy(step.model), step.model(torch.tensor([IDS])).logits

    distrain.train(json.loads(trial.file.read_text()) | {"callbacks": [keep]})
    model, logits = kept[1]
    torch.testing.assert_close(model(torch.tensor([IDS], device=model.device)).logits, logits)


def test_ctrl_c_ends_a_loop_of_runs_once_the_step_is_saved(tmp_path, model_of):
    trials = [Trial(tmp_path / name, model_of("llama")) for name in "ab"]

    def interrupt(step):
        if step.number == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        for trial in trials:
            distrain.train(json.loads(trial.file.read_text()) | {"callbacks": [interrupt]})
    assert (trials[0].status()["stopped_by"], trials[0].checkpoints()) == ("SIGINT", [2])
    assert not trials[1].out.exists()
