"""Each way of starting a run, with the real launcher."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import distrain
from distrain.cli import main
from tests.support import oracle
from tests.support.own_models import FAULT_TOKEN
from tests.support.ranks import DEADLINE, Ranks, free_port
from tests.support.runs import EPS, RATE, Trial

BIN = Path(sys.executable).parent
ON_CPUS = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(program, *words):
        with (tmp_path / "log").open("w") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | ON_CPUS, "start_new_session": True}
            started.append(psutil.Popen([BIN / program, *words], **options))
        return started[-1]

    yield start
    for launcher in started:
        for process in [*launcher.children(recursive=True), launcher] if launcher.poll() is None else []:
            process.kill()


def wait_for(condition, log):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number", "ranks", "engine"),
    [
        ("distrain train --ranks 2", signal.SIGHUP, 2, "ddp"),
        ("torchrun --nproc_per_node 2 --master_port {port} -m distrain", signal.SIGTERM, 2, "ddp"),
        ("accelerate launch -m distrain", signal.SIGTERM, 1, "ddp"),
        ("accelerate launch --num_processes 2 -m distrain", signal.SIGINT, 2, "ddp"),
        (
            "accelerate launch --use_deepspeed --zero_stage 3 --num_processes 2 --main_process_port {port} -m distrain",
            signal.SIGINT,
            2,
            "zero3",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_launcher_trains_and_a_signal_to_it_stops_the_run(tmp_path, model_of, launch, command, number, ranks, engine):
    trial, log = Trial(tmp_path, model_of("llama"), train__steps=100_000), tmp_path / "log"
    launcher = launch(*command.format(port=free_port()).split(), *trial.words())
    wait_for(lambda: len(trial.steps()) >= 2 or launcher.poll() is not None, log)
    processes = launcher.children(recursive=True)
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)  # a terminal signals the whole group
    status = launcher.wait(DEADLINE)
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes), log)

    assert trial.status()["status"] == "stopped", log.read_text()
    assert status == 0 or not command.startswith("distrain")
    assert trial.checkpoints() == [trial.steps()[-1]["step"]]
    assert (trial.status()["setup"]["ranks"], trial.status()["setup"]["engine"]) == (ranks, engine)
    expected = oracle.train(oracle.load(trial.model), trial.batches(steps=2), [RATE] * 2, eps=EPS)
    assert [line["loss"] for line in trial.steps()[:2]] == pytest.approx([step["loss"] for step in expected], rel=1e-4)
    assert log.read_text().count("step 1/") == 1 and "\r" not in log.read_text()


def train_on_a_terminal(words, hangup):
    """Trains as from a terminal, which is closed on SIGUSR2. The kernel then sends SIGHUP, and writing fails."""
    signal.signal(signal.SIGHUP, hangup)
    window, terminal = os.openpty()
    os.login_tty(terminal)
    signal.signal(signal.SIGUSR2, lambda *_: os.close(window))
    status = main(words)
    sys.stdout = sys.stderr = io.StringIO()  # for the harness, which flushes
    return status


@pytest.mark.parametrize(("hangup", "stopped_by"), [(signal.SIG_DFL, "SIGHUP"), (signal.SIG_IGN, "SIGUSR1")])
def test_closing_the_terminal_saves_and_stops_unless_under_nohup(tmp_path, model_of, hangup, stopped_by):
    trial = Trial(tmp_path, model_of("llama"), train__steps=100_000)
    ranks = Ranks(1, train_on_a_terminal, trial.words(), hangup)
    ranks.wait_until(trial.steps)
    ranks.signal(signal.SIGUSR2)
    if hangup == signal.SIG_IGN:
        closed_at = len(trial.steps())
        ranks.wait_until(lambda: len(trial.steps()) > closed_at + 12)
        ranks.signal(signal.SIGUSR1)
    assert ranks.wait() == [0]
    assert trial.status()["stopped_by"] == stopped_by and trial.checkpoints() == [trial.steps()[-1]["step"]]


@pytest.mark.slow
def test_a_second_interrupt_ends_distrain_train_at_once(tmp_path, model_of, launch, monkeypatch):
    monkeypatch.setenv("FAULT", "stall")
    rows = [{"input_ids": [5, 6]}, {"input_ids": [FAULT_TOKEN, 6]}]
    trial = Trial(tmp_path, model_of("llama"), rows, model__model_class="tests.support.own_models:Faulty")
    launcher = launch("distrain", "train", "--ranks", "2", *trial.words(train__global_batch_size=1))
    wait_for(trial.steps, tmp_path / "log")
    ranks = launcher.children()
    for _ in range(2):
        launcher.send_signal(signal.SIGINT)
        time.sleep(0.5)
    assert launcher.wait(60) == 1
    assert not any(rank.is_running() for rank in ranks) and trial.status()["status"] == "failed"


@pytest.mark.slow
def test_a_mistake_is_said_once_and_exits_2(tmp_path, model_of):
    words = [BIN / "distrain", "train", "--ranks", "2", f"model.path={model_of('llama')}", "data.train=missing.jsonl"]
    process = subprocess.run(
        words, cwd=tmp_path, env=os.environ | ON_CPUS, capture_output=True, text=True, timeout=DEADLINE
    )
    assert process.returncode == 2
    assert (
        process.stderr.count("error:") == 1 and "missing.jsonl" in process.stderr and "Traceback" not in process.stderr
    )


def test_from_python_with_a_data_set_in_memory(tmp_path, model_of):
    import datasets

    trial = Trial(tmp_path, model_of("llama"))
    keys = {
        "output_dir": trial.out,
        "model": {"path": trial.model},
        "data": {"train": datasets.Dataset.from_list(trial.rows)},
    }
    status = distrain.train(distrain.Recipe(**keys, train={"precision": "fp32"}))
    assert status["status"] == "finished"
    assert status["loss"] == pytest.approx(oracle.evaluate(oracle.load(trial.model), trial.rows), rel=1e-5)
    assert distrain.train(trial.out / "recipe.json") == status
    assert distrain.train(trial.out / "recipe.json", overwrite=True)["loss"] == pytest.approx(status["loss"])
