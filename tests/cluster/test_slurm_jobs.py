"""When a job goes back into the queue and when it ends, on a real Slurm."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from distrain.runtime.bundled import bundled
from tests.cluster.emulated_slurm import wait_until

pytestmark = pytest.mark.slow

STAND_IN = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_rank.py"))])
AWKWARD = """my "run's" $HOME `id` 100%j #1; é"""


def write_recipe(turns, folder=Path()):
    recipe = {
        "output_dir": "run",
        "model": {"path": "model"},
        "data": {"train": "turns"},
        "slurm": {"gpus_per_node": 0, "setup": [f"python=({STAND_IN})"]},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    (folder / "turns").write_text(turns)


def submit(slurm, turns, *overrides, folder=Path()):
    write_recipe(turns, folder)
    command = [sys.executable, "-m", "distrain", "submit", "recipe.json", "--nodes", "2", *overrides]
    return slurm.run(*command, cwd=folder).split()[-1]


def wait_for_start(number):
    wait_until(lambda: len(list(Path().glob(f"started-{number}-*"))) == 2, f"both ranks of start {number} run")


def warn(slurm, job):
    slurm.run("scancel", "--batch", "--signal=USR1", job)


def status():
    return json.loads(Path("run/status.json").read_text())


def test_awkward_text_stays_text_and_each_gpu_gets_a_task(slurm, workdir):
    folder = workdir / AWKWARD
    folder.mkdir()
    args = json.dumps([f"--comment={AWKWARD}", "--time 7"])
    overrides = [f"output_dir={AWKWARD}", f"log.name={AWKWARD}", f"slurm.args={args}", "slurm.gpus_per_node=2"]
    job = submit(slurm, "finish_at_once", *overrides, folder=folder)

    assert slurm.wait_for_end(job)["JobState"] == "COMPLETED"
    assert len(list(folder.glob("started-0-*"))) == 4
    assert slurm.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%j|%k|%l") == f"{AWKWARD}|{AWKWARD}|7:00"
    assert (folder / AWKWARD / "slurm" / f"{job}.log").is_file()
    assert json.loads((folder / AWKWARD / "slurm" / f"{job}.json").read_text())["log"]["name"] == AWKWARD


@pytest.mark.parametrize("turn", ["finish", "stop_at_step"])
def test_a_warned_run_that_is_at_its_end_is_not_requeued(slurm, workdir, turn):
    job = submit(slurm, turn)
    wait_for_start(0)
    warn(slurm, job)
    end = slurm.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "0")


@pytest.mark.parametrize(("options", "signal"), [([], "SIGTERM"), (["--signal=USR1"], "SIGUSR1")])
def test_scancel_saves_and_ends_the_job(slurm, workdir, options, signal):
    job = submit(slurm, "train")
    wait_for_start(0)
    slurm.run("scancel", *options, job)
    assert slurm.wait_for_end(job)["Restarts"] == "0"
    assert status()["stopped_by"] == signal


def test_a_failed_run_fails_the_job(slurm, workdir):
    end = slurm.wait_for_end(submit(slurm, "fail"))
    assert (end["JobState"], end["Restarts"]) == ("FAILED", "0")


def test_a_run_that_gets_no_further_is_given_up(slurm, workdir):
    job = submit(slurm, "stall stall")
    wait_for_start(0)
    Path(f"run/slurm/{job}.stops").write_text("0\n0\n")  # as after two requeues, each of which takes seconds
    warn(slurm, job)
    wait_for_start(1)
    warn(slurm, job)
    end = slurm.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("FAILED", "1")
    assert "no further than step 0" in Path(f"run/slurm/{job}.log").read_text()


def test_a_pre_empted_job_saves_and_comes_back(slurm, workdir):
    job = submit(slurm, "train finish_at_once")
    wait_for_start(0)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    end = slurm.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "1")
    assert "Stopped at step 1" in Path(f"run/slurm/{job}.log").read_text()
    assert status()["status"] == "finished"


def test_an_editable_script_finds_the_run_folder_in_the_recipe(slurm, workdir):
    write_recipe("finish")
    Path("run").mkdir()
    script = (bundled("launch") / "multi_node.sbatch").read_text()
    Path("job.sbatch").write_text(script.replace("python=(python)", f"python=({STAND_IN})"))
    options = ["--parsable", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1"]
    job = slurm.run("sbatch", *options, "job.sbatch", "recipe.json", f"log.name={AWKWARD}")
    wait_for_start(0)
    warn(slurm, job)
    end = slurm.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "0")  # it has read that the run is finished
    assert Path(f"distrain-{job}.log").read_text() == ""


def test_a_failing_setup_line_starts_no_rank(slurm, workdir):
    job = submit(slurm, "finish_at_once", "slurm.setup=" + json.dumps([f"python=({STAND_IN})", "false"]))
    assert slurm.wait_for_end(job)["JobState"] == "FAILED"
    assert not list(workdir.glob("started-*"))


def test_a_refusal_is_passed_on(slurm, workdir):
    with pytest.raises(AssertionError, match=r"error: Slurm refused the job:\n.*invalid partition specified: nowhere"):
        submit(slurm, "finish", "slurm.partition=nowhere")
