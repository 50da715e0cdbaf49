"""The real client, offline and against a stand-in server. Each start is a new process, as in a real run."""

import os
import select
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from distrain.trackers import git, wandb_account
from tests.cluster import wandb_files
from tests.cluster.wandb_server import WandbServer

pytestmark = pytest.mark.usefixtures("no_wandb_account")

SECRET = "hunter2-is-secret"
START = f"""
import json, sys
from pathlib import Path
from distrain.runtime import console
from distrain import load_recipe
from distrain.trackers import open_trackers

console.log_to(sys.stderr)
keys = dict(output_dir="run", model=dict(path="m"), data=dict(train="https://me:{SECRET}@example.invalid/d"))
recipe = load_recipe(keys, sys.argv[1:])

def train(trackers, steps):
    for step in steps:
        line = dict(step=step, loss=1 / step, step_time=25.0)
        with open("run/metrics.jsonl", "a") as file:
            print(json.dumps(line), file=file)
        trackers.log(line)
"""


def start(code, *overrides, **variables):
    done = subprocess.run(
        [sys.executable, "-c", START + code, *overrides],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_without_a_key_everything_is_logged_offline_and_no_secret_is(workdir):
    said = start(
        """
trackers = open_trackers(recipe, "id1", 1)
trackers.log(dict(step=1, loss=2.5, skipped=False, expert_load=[[0.5, 1.5], [1.0] * 1024]))
trackers.log(dict(step=2, loss=None, skipped=True))
trackers.log({"step": 2, "eval_loss": 2.25, "eval_loss/code": 2.0})
trackers.close(dict(status="finished", setup=dict(ranks=2)))
""",
        "log.to=wandb",
        "optim.lr=0.25",
        f"slurm.setup=unlock {SECRET}",  # in a form that no pattern knows
        f"slurm.args=--comment={SECRET}",
    )
    assert "no API key" in said and "wandb sync run/wandb/" in said

    run = wandb_files.of_kind("run", "run")[0]
    assert (run.run_id, run.project, run.display_name) == ("id1", "distrain", "run")
    assert wandb_files.as_dict(run.config.update)["optim"]["lr"] == 0.25
    assert ("*", "step") in [(metric.glob_name, metric.step_metric) for metric in wandb_files.of_kind("run", "metric")]

    first, skipped, evaluation = wandb_files.history("run")
    assert (first["step"], first["loss"], first["expert_load/layer_0.values"]) == (1, 2.5, [0.5, 1.5])
    assert first["expert_load/layer_1.values"] == [2.0] * 512
    assert skipped["skipped"] == 1 and "loss" not in skipped
    assert (evaluation["step"], evaluation["eval_loss/code"]) == (2, 2.0)

    summary = wandb_files.as_dict(item for change in wandb_files.of_kind("run", "summary") for item in change.update)
    assert (summary["status"], summary["setup"]) == ("finished", {"ranks": 2})
    assert [path.name for path in workdir.iterdir()] == ["run"]
    assert not [file for file in workdir.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.slow
def test_no_step_is_lost_when_the_service_is_killed_and_steps_are_repeated(workdir):
    said = start(
        """
import psutil
trackers = open_trackers(recipe, "id1", 1)
train(trackers, range(1, 5))
for service in psutil.Process().children():
    service.terminate()  # as scancel does
    service.wait(60)
train(trackers, range(5, 8))
trackers.close(dict(status="stopped"))
""",
        WANDB_MODE="offline",
    )
    assert said.count("wandb failed") == 1 and "Traceback" not in said

    resume = "trackers = open_trackers(recipe, 'id1', 6); train(trackers, range(6, 9)); trackers.close({})"
    start(resume, WANDB_MODE="offline")
    assert {run.run_id for run in wandb_files.of_kind("run", "run")} == {"id1"}
    assert {row["step"]: row["loss"] for row in wandb_files.history("run")} == {n: 1 / n for n in range(1, 9)}
    assert not (workdir / "run/wandb/not-closed").exists()


@pytest.fixture
def server(workdir):
    with WandbServer(workdir / "outage") as server:
        yield server
        server.shutdown()


def train_through(server, steps, *, outage=False, **variables):
    code = f"""
import distrain.trackers.wandb
distrain.trackers.wandb._FINISH_SECONDS = {1 if outage else 30}
trackers = open_trackers(recipe, "id1", {steps[0]})
if {outage}:
    Path("outage").touch()
train(trackers, {steps})
trackers.close(dict(step={steps[-1]}))
"""
    said = start(code, **server.variables, **variables)
    server.outage.unlink(missing_ok=True)
    assert "wandb failed" not in said and "cannot log online" not in said
    return said


def run_the_sync_command_in(said, server):
    command = f"{shlex.quote(sys.executable)} -m wandb sync {said.rpartition('wandb sync')[2].splitlines()[0]}"
    subprocess.run(command, shell=True, env=os.environ | server.variables, check=True, timeout=120)


def assert_one_run_with(server, steps):
    assert server.names == {"id1"}
    assert [(row["step"], row["loss"]) for row in server.history] == [(step, 1 / step) for step in steps]
    assert [row["_step"] for row in server.history] == list(range(len(steps)))


@pytest.mark.slow
def test_offline_starts_sync_into_one_run_with_every_step(server):
    train_through(server, range(1, 3), outage=True)
    train_through(server, range(3, 5), WANDB_MODE="offline")
    run_the_sync_command_in(train_through(server, range(5, 7), WANDB_MODE="offline"), server)
    assert_one_run_with(server, range(1, 7))


@pytest.mark.slow
def test_an_online_start_sends_what_the_server_lacks(server):
    offline = train_through(server, range(1, 3), WANDB_MODE="offline")
    train_through(server, range(3, 5))
    train_through(server, range(5, 7), outage=True)
    train_through(server, range(7, 9))
    run_the_sync_command_in(offline, server)
    assert_one_run_with(server, [1, 2, 3, 4, 4, 5, 6, 7, 8])  # step 4's evaluation could have been lost


@pytest.mark.slow
def test_after_an_outage_at_the_very_end_the_warning_says_how_to_send_the_rest(server):
    run_the_sync_command_in(train_through(server, range(1, 3), outage=True), server)
    assert_one_run_with(server, range(1, 3))


@pytest.mark.slow
def test_a_malformed_key_falls_back_to_offline(workdir):
    with socket.create_server(("127.0.0.1", 0)) as server:  # wandb refuses the key before it would connect
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        code = "trackers = open_trackers(recipe, 'id1', 1); train(trackers, [1]); trackers.close({})"
        said = start(code, WANDB_API_KEY=SECRET, WANDB_BASE_URL=address)
        assert select.select([server], [], [], 0)[0] == []
    assert "cannot log online" in said and SECRET not in said
    assert [row["step"] for row in wandb_files.history("run")] == [1]


@pytest.mark.parametrize(
    ("variables", "netrc_host", "own_server", "is_set_up"),
    [
        ({}, None, None, False),
        ({"WANDB_MODE": "offline"}, None, None, True),
        ({"WANDB_API_KEY": "key"}, None, None, True),
        ({}, "api.wandb.ai", None, True),
        ({}, "github.com", None, False),
        ({}, "wandb.example:8080", "https://wandb.example:8080", True),
        ({"WANDB_BASE_URL": "https://wandb.example"}, "api.wandb.ai", None, False),
    ],
)
def test_it_is_on_by_default_where_it_is_set_up(tmp_path, monkeypatch, variables, netrc_host, own_server, is_set_up):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if netrc_host:
        (tmp_path / "netrc").write_text(f"machine {netrc_host}\n  login user\n  password key\n")
    if own_server:
        (tmp_path / "wandb-config").mkdir()
        (tmp_path / "wandb-config/settings").write_text(f"[default]\nbase_url = {own_server}\n")
    assert wandb_account.is_set_up() == is_set_up


@pytest.mark.slow
def test_the_commit_and_the_remote_are_logged_without_its_credentials(workdir):
    for words in [
        "init -q",
        "-c user.name=test -c user.email=test@example.invalid commit -q --allow-empty -m first",
        f"remote add origin https://{SECRET}:x-oauth-basic@example.invalid/repo.git",
    ]:
        subprocess.run(["git", *words.split()], check=True)
    start('open_trackers(recipe, "id1", 1).close({})', WANDB_MODE="offline")
    logged = wandb_files.of_kind("run", "run")[0].git
    assert logged.remote_url == "https://example.invalid/repo.git" and len(logged.commit) >= 40
    assert not [path for path in Path("run").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("remote", "logged"),
    [
        (f"https://{SECRET}@example.invalid/a.git", "https://example.invalid/a.git"),
        (f"https://me:a/b@{SECRET}@example.invalid:8443/a.git", "https://example.invalid:8443/a.git"),
        (f"https://example.invalid/a.git?access_token={SECRET}", "https://example.invalid/a.git"),
        (f"{SECRET}@example.invalid:a.git", "example.invalid:a.git"),
        ("git@example.invalid:me/a.git", "git@example.invalid:me/a.git"),
    ],
)
def test_every_form_of_credentials_is_taken_out_of_a_remote(remote, logged):
    assert git.without_credentials(remote) == logged
