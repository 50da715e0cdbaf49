"""When a job goes back into the queue and when it ends, on a real Slurm."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import SHAPES
from distrain.runtime.bundled import bundled
from tests.cluster.emulated_slurm import wait_until
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

STAND_IN = shlex.join([sys.executable, str(Path(__file__).with_name("stand_in_rank.py"))])
AWKWARD = """my "run's" $HOME `id` 100%j #1; é"""


def write_recipe(turns, folder=Path()):
    recipe = {
        "output_dir": "run",
        "model": {"path": "model"},
        "data": {"train": "rows.jsonl"},
        "slurm": {"gpus_per_node": 0, "setup": [f"python=({STAND_IN})"]},
    }
    (folder / "recipe.json").write_text(json.dumps(recipe))
    (folder / "turns").write_text(turns)
    (folder / "rows.jsonl").write_text('{"text": "a"}')


def submit(slurm, turns, *overrides, folder=Path(), **variables):
    write_recipe(turns, folder)
    command = [sys.executable, "-m", "distrain", "submit", "recipe.json", "--nodes", "2", *overrides]
    return slurm.run(*command, cwd=folder, **variables).split()[-1]


def with_setup(*lines):
    return "slurm.setup=" + json.dumps([f"python=({STAND_IN})", *lines])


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


def test_a_job_that_is_submitted_within_a_step_has_its_own_tasks(slurm, workdir):
    write_recipe("finish_at_once")
    step = ["srun", "--ntasks=1", "--cpus-per-task=3", "--gpus=1", "--cpu-bind=mask_cpu:0x1"]
    job = slurm.run(*step, sys.executable, "-m", "distrain", "submit", "recipe.json", "--nodes", "2").split()[-1]
    assert slurm.wait_for_end(job)["JobState"] == "COMPLETED" and len(list(workdir.glob("started-0-*"))) == 2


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


def test_a_preempted_job_saves_and_comes_back(slurm, workdir):
    job = submit(slurm, "train finish_at_once")
    wait_for_start(0)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    end = slurm.wait_for_end(job)
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "1")
    assert "Stopped at step 1" in Path(f"run/slurm/{job}.log").read_text()
    assert status()["status"] == "finished"


def test_a_task_of_an_array_signals_and_requeues_only_itself(slurm, workdir):
    own_folder = "mkdir -p $SLURM_ARRAY_TASK_ID/run; cp turns $SLURM_ARRAY_TASK_ID; cd $SLURM_ARRAY_TASK_ID"
    array = submit(slurm, "train train", "slurm.args=--array=0-1", with_setup(own_folder))
    wait_until(lambda: len(list(Path().glob("?/started-0-*"))) == 4, "both tasks run")
    sibling, last = f"{array}_0", f"{array}_1"
    assert slurm.job(last)["JobId"] == array  # the case in which $SLURM_JOB_ID means all tasks
    warn(slurm, last)
    wait_until(lambda: slurm.job(last)["Restarts"] == "1", "the warned task is requeued")
    assert (slurm.job(sibling)["JobState"], slurm.job(sibling)["Restarts"]) == ("RUNNING", "0")
    assert [path.parts[0] for path in Path().glob("?/run/status.json")] == ["1"]


@pytest.mark.parametrize("failures", [2, 99])
def test_a_squeue_that_times_out_is_retried_and_then_fails_the_job_aloud(slurm, workdir, failures):
    Path("bin").mkdir()
    Path("bin/squeue").write_text(
        f"""#!/bin/bash
        echo >>calls
        (($(wc -l <calls) > {failures})) && PATH=${{PATH#*:}} exec squeue "$@"
        echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2; exit 1"""
    )
    Path("bin/squeue").chmod(0o755)
    job = submit(slurm, "train train", with_setup("PATH=$PWD/bin:$PATH", "sleep() { :; }"))
    wait_for_start(0)
    warn(slurm, job)
    wait_until(lambda: slurm.job(job)["JobState"] not in ("RUNNING", "COMPLETING"), "the first start ends")
    end, log = slurm.job(job), Path(f"run/slurm/{job}.log").read_text()
    if failures == 2:
        assert end["Restarts"] == "1" and "NOT requeued" not in log
    else:
        assert (end["JobState"], end["Restarts"]) == ("FAILED", "0") and "NOT requeued" in log


@pytest.mark.parametrize(
    ("args", "tasks", "cores"),
    [
        (["--gres=gpu:h100:2", "--cpus-per-gpu=3"], 4, 12),
        (["--gpus-per-node=2", "--ntasks-per-gpu=1"], 4, 16),
        (["-G", "h100:2", "-c3"], 2, 6),
        (["--gpus-per-task=1", "--ntasks-per-node 2", "-N1"], 2, 8),
    ],
    ids=str,
)
def test_the_users_args_win_and_sbatch_variables_do_not(slurm, workdir, args, tasks, cores):
    keys = [f"slurm.args={json.dumps(args)}", "slurm.gpus_per_node=8", "slurm.partition=main", "slurm.time=9"]
    variables = {"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "3", "SBATCH_GRES": "gpu:1", "SBATCH_ACCOUNT": "lab"}
    job = submit(slurm, "finish_at_once", *keys, **variables)
    end = slurm.wait_for_end(job)
    assert (end["JobState"], Path(f"run/slurm/{job}.log").read_text()) == ("COMPLETED", "")
    assert (len(list(workdir.glob("started-0-*"))), int(end["NumCPUs"])) == (tasks, cores)
    assert (end["Partition"], end["TimeLimit"], end["Account"]) == ("main", "00:09:00", "lab")


@pytest.mark.parametrize(("shell", "world_sizes"), [(["bash", "--norc"], [None]), (["bash", "ask.sh"], ["4"] * 4)])
def test_a_command_typed_in_an_interactive_step_waits_for_no_other_task(slurm, workdir, shell, world_sizes):
    Path("ask.py").write_text(
        "import json, os\nfrom distrain.runtime.rendezvous import rank_environment\n"
        "open(os.environ['SLURM_PROCID'] + '.json', 'w').write(json.dumps(rank_environment(os.environ)))"
    )
    Path("ask.sh").write_text(f"{shlex.quote(sys.executable)} ask.py; exit\n")
    keyboard, terminal = os.openpty()
    os.write(keyboard, Path("ask.sh").read_bytes())
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    subprocess.run(["srun", "-n4", "--pty", *shell], env=slurm.environment, timeout=60, check=True, **streams)
    os.close(keyboard)
    os.close(terminal)
    assert [json.loads(file.read_text()).get("WORLD_SIZE") for file in workdir.glob("*.json")] == world_sizes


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


FAKE_VLLM = f"""\
echo "$SLURMD_NODENAME $SLURM_STEP_GPUS" >served
exec {sys.executable} -m http.server --bind 127.0.0.1 "$PORT" 2>/dev/null
"""
RANK_THAT_ASKS_THE_SERVER = f"""\
trap "" USR1
{STAND_IN} "$@"
[ "$2" = distrain ] || exit 0
echo "$SLURMD_NODENAME ${{@: -1}}" >ranks
curl --silent --fail "http://127.0.0.1:$PORT/health"
"""


def test_a_rollout_server_has_its_own_node_and_outlasts_the_warning(slurm, workdir):
    write_recipe("finish")
    Path("run").mkdir()
    Path("health").touch()
    Path("vllm").write_text(FAKE_VLLM)
    Path("rank").write_text(RANK_THAT_ASKS_THE_SERVER)
    script = (bundled("launch") / "rollout_server.sbatch").read_text()
    Path("job.sbatch").write_text(script.replace("vllm serve", "sh vllm serve").replace("(python)", "(bash rank)"))
    options = ["--parsable", "--ntasks-per-node=2", "--gpus-per-node=2"]
    port = str(free_port())
    job = slurm.run("sbatch", *options, "job.sbatch", "recipe.json", MODEL="model", PORT=port, no_proxy="127.0.0.1")
    wait_for_start(0)
    warn(slurm, job)
    assert slurm.wait_for_end(job)["JobState"] == "COMPLETED", Path(f"distrain-{job}.log").read_text()
    assert Path("served").read_text() == "n1 0,1\n"
    assert Path("ranks").read_text() == f"n2 rollout.server=http://n1:{port}\n"


def test_a_failing_setup_line_starts_no_rank(slurm, workdir):
    job = submit(slurm, "finish_at_once", with_setup("false"))
    assert slurm.wait_for_end(job)["JobState"] == "FAILED"
    assert not list(workdir.glob("started-*"))


def test_a_refusal_is_passed_on(slurm, workdir):
    with pytest.raises(AssertionError, match=r"error: Slurm refused the job:\n.*invalid partition specified: nowhere"):
        submit(slurm, "finish", "slurm.partition=nowhere")


def test_the_job_requests_the_memory_that_is_planned(slurm, distrain, workdir, monkeypatch):
    """The partition's one node, of 250 GiB, is down: the jobs wait, and Slurm shows what they asked for."""
    for name in ("SLURM_CONF", "PATH"):
        monkeypatch.setenv(name, slurm.environment[name])
    write_recipe("")

    def requested(layers, *overrides):
        (workdir / "model").mkdir(exist_ok=True)
        (workdir / "model/config.json").write_text(json.dumps(SHAPES["Qwen3-8B"] | {"num_hidden_layers": layers}))
        done = distrain("submit", "recipe.json", "slurm.partition=sized", "data.max_length=64", *overrides)
        assert done.status == 0, done.err
        return slurm.job(re.search(r"batch job (\d+)", done.out)[1])["MinMemoryNode"]

    state_and_copy = (16 + 12) * 1.63e9 / 2**30
    assert state_and_copy / 0.9 < int(requested(2).removesuffix("G")) < 2 * state_and_copy
    assert requested(2, "slurm.args=--mem=3G") == "3G"
    assert requested(48) == "0"  # more than the node has, so all of it
