"""Starting a run's folder again: in a requeued job, and after a kill while its files were first written."""

import json
import os
import signal
import stat
import sys

import pytest

from distrain.cli import main
from tests.support.ranks import Ranks
from tests.support.runs import Trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("job", "restarts"),
    [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")],
)
def test_overwrite_spares_what_the_same_job_wrote_before_its_restart(tmp_path, model_of, monkeypatch, job, restarts):
    trial = Trial(tmp_path, model_of("llama"), train__steps=9)

    def run_id_after(step, name, count):
        monkeypatch.setenv(job, name)
        monkeypatch.setenv(restarts, str(count))
        return trial.train(1, "--overwrite", train__stop_at_step=step).status()["run_id"]

    first = run_id_after(1, "7", 0)
    assert (run_id_after(2, "7", 1), trial.checkpoints()) == (first, [1, 2])
    again = run_id_after(1, "7", 1)  # a second command of the same script
    assert again != first and trial.checkpoints() == [1]
    assert run_id_after(1, "8", 2) != again  # a job that was requeued before it could remove anything


def killed_before_renaming(words, name):
    def watch(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    return main(words)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=["plain", "overwrite"])
def test_a_kill_during_a_start_leaves_no_stale_file_for_good(tmp_path, model_of, flags):
    trial = Trial(tmp_path, model_of("llama"))
    if flags:
        trial.train(train__stop_at_step=1)
    for every, name in enumerate(["run/status.json", "run/recipe.json", "metrics.jsonl", "run/recipe.json"], 1):
        words = trial.words(*flags, log__every=every)
        assert Ranks(1, killed_before_renaming, words, name).wait() == [-signal.SIGKILL]
    (trial.out / ".notes.partial").write_text("mine")
    trial.train(1, *flags, log__every=77)
    assert json.loads((trial.out / "recipe.json").read_text())["log"]["every"] == 77
    names = {path.name for path in trial.out.iterdir()} - {".lock", ".identity.json"}
    assert names == {"checkpoints", "final", "metrics.jsonl", "recipe.json", "status.json", ".notes.partial"}


def test_a_kill_while_a_checkpoint_is_marked_as_observed_does_not_keep_it_from_pruning(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), checkpoint__every=1, checkpoint__keep=1)
    assert Ranks(1, killed_before_renaming, trial.words(), "step-1/manifest.json").wait() == [-signal.SIGKILL]
    assert trial.train().checkpoints() == [3] and [line["step"] for line in trial.steps()] == [1, 2, 3]


def test_only_its_owner_can_read_the_saved_recipe(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), slurm__setup=["unzip -P SESAME rows.zip"], log__to="tensorboard")
    before = os.umask(0o022)
    try:
        trial.train()
    finally:
        os.umask(before)
    holders = [path for path in trial.out.rglob("*") if path.is_file() and b"SESAME" in path.read_bytes()]
    assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in holders] == [("recipe.json", 0o600)]
    assert stat.S_IMODE((trial.out / "status.json").stat().st_mode) == 0o644
