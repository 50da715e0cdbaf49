"""Kills, signals, exceptions, full disks and non-finite steps, with real processes."""

import os
import resource
import signal
import sys

import pytest
import torch

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.own_models import FAULT_TOKEN, IdleExperts
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

slow = pytest.mark.slow
ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
KEPT_ALONE = {"train__steps": 4, "checkpoint__every": 1, "checkpoint__keep": 1, "train__eval_every": 2}
EXACTLY = not torch.cuda.is_available()


def killed_at_a_file_operation(words, event, name, occurrence):
    """Python's audit hook sees each operation just before it happens."""
    seen = []

    def watch(found, arguments):
        if found == event and name in str(arguments[0]) and os.environ["RANK"] == "0":
            seen.append(arguments)
            if len(seen) == occurrence:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return main(words)


@slow
def test_a_kill_at_each_stage_of_saving_pruning_and_exporting(tmp_path, model_of):
    keys = KEPT_ALONE | {"train__steps": 6}
    unbroken = Trial(tmp_path / "unbroken", model_of("qwen2_moe"), **keys).train(2)
    trial = Trial(tmp_path / "killed", model_of("qwen2_moe"), **keys)
    for stage in [
        ("open", "unfinished-step-2/shard-00000", 1),  # the shard is written but not flushed
        ("open", "unfinished-step-3/manifest.json", 1),
        ("os.rename", "unfinished-step-4", 1),
        ("os.rename", "checkpoints/step-4", 1),  # the new one is whole, and the old one is about to go
        ("os.remove", "shard-00001", 1),
        ("os.rename", "unfinished-final", 2),
    ]:
        statuses = Ranks(2, killed_at_a_file_operation, trial.words(), *stage).wait(60)
        assert statuses == [-signal.SIGKILL, 1], stage
        assert trial.checkpoints(), stage
        assert not (trial.out / "final").exists()
    assert_same_run(trial.train(2), unbroken, exactly=EXACTLY)
    torch.testing.assert_close(trial.weights(), unbroken.weights(), atol=0 if EXACTLY else 1e-4, rtol=0)
    assert [path.name for path in (trial.out / "checkpoints").iterdir()] == ["step-6"]


@slow
@pytest.mark.parametrize(("engine", "victims"), [("fsdp", [1]), ("zero2", [0]), ("zero3", [0, 1])])
def test_a_kill_in_the_middle_of_training(tmp_path, model_of, engine, victims):
    keys = KEPT_ALONE | {"layout__engine": engine, "train__steps": 8}
    unbroken = Trial(tmp_path / "unbroken", model_of("llama"), **keys).train(2)
    trial = Trial(tmp_path / "killed", model_of("llama"), **keys)
    ranks = trial.start(2)
    ranks.wait_until(lambda: len(trial.steps()) >= 3)
    ranks.signal(signal.SIGKILL, victims)
    assert all(ranks.wait(60))
    assert_same_run(trial.train(2), unbroken, exactly=EXACTLY)


@slow
@pytest.mark.parametrize(
    ("number", "engine"), [(signal.SIGTERM, "ddp"), (signal.SIGINT, "fsdp"), (signal.SIGUSR1, "zero3")]
)
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(tmp_path, model_of, number, engine):
    trial = Trial(tmp_path, model_of("llama"), train__steps=100_000, layout__engine=engine)
    ranks = trial.start(2)
    ranks.wait_until(trial.steps)
    while ranks.alive and trial.status()["status"] == "running":  # ranks often get a signal more than once
        ranks.signal(number, [1])
        ranks.processes[1].join(0.05)
    assert ranks.wait() == [0, 0], ranks.output
    status = trial.status()
    assert (status["status"], status["stopped_by"]) == ("stopped", number.name)
    assert trial.checkpoints() == [status["step"]] == [trial.steps()[-1]["step"]]


@slow
def test_a_second_run_on_one_folder_is_refused(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), train__steps=100_000)
    first = trial.start(1)
    first.wait_until(trial.steps)
    assert "Another run is using" in trial.refusal(capsys, "--overwrite")
    assert trial.status()["status"] == "running"
    first.signal(signal.SIGINT)
    assert first.wait() == [0]


def faulty(tmp_path, model_of, faulty_rows=(3,), **keys):
    """Two rows a step. On 2 ranks, the fourth row falls to rank 1 in step 2."""
    rows = tiny.make_rows((30, 9, 30, 9, 30, 9))
    for row in faulty_rows:
        rows[row]["input_ids"][0] = FAULT_TOKEN
    own = {"model__model_class": "tests.support.own_models:Faulty", "train__global_batch_size": 2}
    return Trial(tmp_path, model_of("llama"), rows, **own | keys)


@slow
def test_a_second_interrupt_ends_a_lone_process_at_once(tmp_path, model_of):
    trial = faulty(tmp_path, model_of)
    lone = trial.start(1, env={"FAULT": "stall"})
    lone.wait_until(trial.steps)
    while lone.alive and "Interrupted" not in lone.output:
        lone.signal(signal.SIGINT)
        lone.processes[0].join(0.5)
    assert lone.wait(30) == [1]


@slow
@pytest.mark.parametrize(
    ("fault", "engine", "said"),
    [
        ("raise", "ddp", "ArithmeticError: the planted fault"),
        ("raise", "zero3", "ArithmeticError: the planted fault"),
        ("memory", "fsdp", "Lower layout.micro_tokens"),
        ("stall", "zero2", "which has stalled"),
    ],
)
def test_a_failure_on_one_rank_ends_all_and_is_said_once(tmp_path, model_of, fault, engine, said):
    trial = faulty(tmp_path, model_of, layout__engine=engine, checkpoint__every=1)
    ranks = trial.start(2, env={"FAULT": fault}, layout__timeout_minutes=0.15 if fault == "stall" else 10)
    assert ranks.wait(60) == [1, 1]
    assert ranks.output.count(said) == 1, ranks.output
    assert ranks.output.count("Traceback") == (fault == "raise")
    assert trial.status()["status"] == "failed" and said in trial.status()["error"]
    assert trial.checkpoints() == [1]


@slow
@pytest.mark.parametrize(
    ("engine", "fault", "keys"),
    [
        *[(engine, "nan gradient", {"optim__max_grad_norm": None, "train__precision": "bf16"}) for engine in ENGINES],
        ("ddp", "nan loss", {}),
        ("zero2", "nan loss", {"layout__offload": "optimizer"}),
        ("zero3", "nan loss", {"layout__offload": "all"}),
    ],
    ids=str,
)
def test_a_non_finite_step_on_one_rank_is_skipped_by_all(tmp_path, model_of, engine, fault, keys):
    trial = faulty(tmp_path, model_of, layout__engine=engine, checkpoint__every=1, optim__weight_decay=0.1, **keys)
    trial.train(2, env={"FAULT": fault})
    assert [line["skipped"] for line in trial.steps()] == [False, True, False]
    assert "Step 2 is skipped" in trial.output
    torch.testing.assert_close(trial.saved_state(2), trial.saved_state(1), atol=0, rtol=0)
    model, (first, _, third) = oracle.load(trial.model), trial.batches(2)
    clip = keys.get("optim__max_grad_norm", 1.0)
    expected = oracle.train(model, [first, third], [RATE] * 2, clip=clip, decay=0.1, eps=EPS)
    tolerance = 3e-2 if "train__precision" in keys else 2e-4
    assert trial.steps()[2]["grad_norm"] == pytest.approx(expected[1]["grad_norm"], rel=tolerance)
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(oracle.evaluate(model, trial.rows), rel=tolerance)


@pytest.mark.parametrize(("steps", "skipped"), [(50, 10), (3, 3)])
def test_a_streak_of_skips_fails_the_run(tmp_path, model_of, monkeypatch, capsys, steps, skipped):
    monkeypatch.setenv("FAULT", "nan gradient")
    trial = faulty(tmp_path, model_of, faulty_rows=range(6), train__steps=steps)
    assert main(trial.words()) == 1
    assert [line["skipped"] for line in trial.steps()] == [True] * skipped
    assert "in a row were skipped" in capsys.readouterr().err
    assert trial.status()["status"] == "failed" and not (trial.out / "final").exists()


@slow
@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_a_model_that_is_non_finite_from_the_start_has_every_step_reported(tmp_path, model_of, engine):
    model = oracle.load(model_of("llama"))
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path / "model")
    trial = Trial(tmp_path, tmp_path / "model", layout__engine=engine, train__steps=50)
    assert trial.train(2, train__stop_at_step=2).start(2).wait() == [1, 1]
    assert [(line["skipped"], line["loss"]) for line in trial.steps()] == [(True, None)] * 10


@slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_an_fp16_overflow_is_retried_at_a_lower_scale(tmp_path, model_of, engine):
    trial = faulty(tmp_path, model_of, train__precision="fp16", optim__name="sgd")
    trial.train(2, env={"FAULT": "overflow"}, layout__engine=engine, train__stop_at_step=2).train()
    expected = oracle.train(oracle.load(trial.model), trial.batches(2), [RATE] * 3, sgd=True)
    assert [line["grad_norm"] for line in trial.steps()] == pytest.approx(
        [step["grad_norm"] for step in expected], rel=1e-2
    )
    scales = [trial.manifest(step)["progress"]["loss_scale"] for step in (2, 3)]
    assert scales[0] == scales[1] < 2**13  # the lowered scale outlasts the resume


def with_a_full_disk(words):
    """On rank 1, no file can grow past 20 kB: writes then fail as they do on a full disk."""
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return main(words)


@slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), **KEPT_ALONE).train(train__stop_at_step=1)
    ranks = Ranks(2, with_a_full_disk, trial.words())
    assert ranks.wait(60) == [1, 1]
    assert ranks.output.count("step-1, is whole") == 1 and "Traceback" not in ranks.output
    assert [path.name for path in (trial.out / "checkpoints").iterdir()] == ["step-1"]
    assert [line["step"] for line in trial.train().steps()] == [1, 2, 3, 4]


@slow
@pytest.mark.parametrize(("engine", "find_unused"), [*((engine, "auto") for engine in ENGINES), ("ddp", True)])
def test_experts_that_are_idle_on_one_rank_or_on_all(tmp_path, model_of, engine, find_unused):
    torch.manual_seed(0)
    IdleExperts(oracle.load(model_of("llama")).config).save_pretrained(tmp_path / "model")
    rows = [{"input_ids": list(ids), "labels": list(ids)} for ids in (range(5, 25), range(60, 79))]
    trial = Trial(tmp_path, tmp_path / "model", rows, model__model_class="tests.support.own_models:IdleExperts")
    trial.train(2, moe__balance="none", layout__engine=engine, layout__find_unused_parameters=find_unused)
    model = oracle.load(trial.model, IdleExperts)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS))
