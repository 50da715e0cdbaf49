"""`distrain submit` and the scripts in launch/, as far as they can be tested without Slurm."""

import json
import os
import subprocess

import pytest

from distrain import SlurmConfig, load_recipe
from distrain.recipe.saved import saved_form
from distrain.runtime.bundled import bundled
from distrain.slurm.options import job_options
from distrain.slurm.script import editable_scripts, job_script

KEYS = {"output_dir": "run", "model": {"path": "m"}, "data": {"train": "d"}}


@pytest.fixture
def submit(distrain, workdir, monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "1G")  # or the model would be looked up, to plan its memory
    (workdir / "recipe.json").write_text(json.dumps(KEYS))
    return lambda *words: distrain("submit", "recipe.json", *words)


def test_the_scripts_in_launch_are_current():
    shipped = {path.name: path.read_text() for path in bundled("launch").glob("*.sbatch")}
    assert shipped == editable_scripts(), "run `python -m tests.cluster.write_launch_scripts`"


def test_a_dry_run_prints_a_script_that_holds_the_recipe_and_writes_nothing(submit, workdir):
    overrides = ["slurm.partition=gpu", "slurm.gpus_per_node=4", "data.prompt_format=$(id) '{q}'\nRECIPE\n\\ é"]
    script = submit("--nodes", "3", "--dry-run", *overrides).out
    for option in ["nodes=3", "ntasks-per-node=4", "gpus-per-node=4", "partition=gpu", "requeue"]:
        assert f"#SBATCH --{option}\n" in script
    assert [path.name for path in workdir.iterdir()] == ["recipe.json"]

    until_srun = script.partition("\nset +e\n")[0]
    subprocess.run(["bash", "-c", f"SLURM_JOB_ID=7\n{until_srun}"], check=True, timeout=30)
    assert load_recipe("run/slurm/7.json") == load_recipe(KEYS, overrides)
    assert (workdir / "run/slurm/7.json").stat().st_mode & 0o077 == 0  # redaction can miss a secret


def test_a_secret_reaches_the_job_but_not_the_screen_or_the_saved_recipe(submit):
    setup = "slurm.setup=export HF_TOKEN=hunter2"
    shown = submit("--dry-run", setup)
    assert "hunter2" not in shown.out + shown.err and "hidden" in shown.err
    assert job_script(load_recipe(KEYS, [setup]), 1).count("hunter2") == 1


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("8", 120), ("2:00", 30), ("0:10:00", 150), ("0-0:12", 180), ("2-00", 300), ("UNLIMITED", 300)],
)
def test_the_warning_leaves_time_to_train(submit, time, seconds):
    assert f"#SBATCH --signal=B:USR1@{seconds}\n" in submit("--dry-run", f"slurm.time={time}").out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.time=4h", "hours:minutes:seconds"),
        ("slurm.partition=gpu\ntouch oops", "line break"),
        ("output_dir=a\\b", "backslash"),
        ("data.train=https://me:hunter2@example.invalid/d", "data.train holds a password"),
        ("slurm.setup=docker login -p <hidden>", "slurm.setup is from a saved recipe"),
        ("slurm.args=--export=ALL,HF_TOKEN=<hidden>", "slurm.args is from a saved recipe"),
        ('slurm.args=["--gpus=3", "-N2"]', "3 GPUs, which 2 nodes cannot share evenly"),
        ("data.train=rows.jsonl", "There is no file or folder rows.jsonl"),
        ("data.eval=./held-out/*.parquet", "No file matches"),
        ("model.path=./base", "model.path: there is no ./base"),
        ('callbacks=["score.py:exact_match"]', "callbacks: there is no score.py"),
        ('callbacks=["score.py:<lambda>"]', "a job cannot find score.py:<lambda> again"),
        ("log.samples=prompts.txt", "log.samples: there is no prompts.txt"),
        ("model.adapter=./sft", "model.adapter: there is no ./sft"),
        ("layout.deepspeed=zero.json", "layout.deepspeed: there is no zero.json"),
        ("seed=1", "no sbatch on this machine"),
    ],
)
def test_refusals(submit, workdir, monkeypatch, override, message):
    monkeypatch.setenv("PATH", str(workdir))
    refused = submit(override)
    assert refused.status == 2 and message in refused.err and "hunter2" not in refused.err
    assert [path.name for path in workdir.iterdir()] == ["recipe.json"]


@pytest.mark.parametrize(
    ("override", "is_queued"),
    [
        ("slurm.setup=cp -r /shared/corpus local", True),
        ("slurm.setup=cd /shared", True),
        ("slurm.args=--dependency=afterok:7", True),
        ("slurm.setup=module load cuda", False),
    ],
)
def test_missing_data_is_only_a_warning_if_it_may_be_there_in_time(submit, workdir, monkeypatch, override, is_queued):
    monkeypatch.setenv("PATH", str(workdir))
    said = submit("data.train=local/corpus/rows.jsonl", override).err
    assert "no file or folder local/corpus/rows.jsonl" in said and ("no sbatch" in said) == is_queued


@pytest.mark.parametrize(
    ("args", "ours"),
    [
        ([], "nodes=2 ntasks-per-node=8 gpus-per-node=8 cpus-per-task=4"),
        (["--gres=gpu:h100:4"], "nodes=2 ntasks-per-node=4 cpus-per-task=4"),
        (["--gres", "nvme:100,gpu:2"], "nodes=2 ntasks-per-node=2 cpus-per-task=4"),
        (["--gres gpu:1g.10gb"], "nodes=2 ntasks-per-node=1 cpus-per-task=4"),
        (["--gres=gres/gpu:a100:1,gres/gpu:h100:2"], "nodes=2 ntasks-per-node=3 cpus-per-task=4"),
        (
            ["--gres=nvme:100", "--gres-flags=enforce-binding"],
            "nodes=2 ntasks-per-node=8 gpus-per-node=8 cpus-per-task=4",
        ),
        (["--gpus-per-node=h100:4", "--cpus-per-gpu=12"], "nodes=2 ntasks-per-node=4"),
        (["--gpus-per-n", "4", "--cpus-per-g 12"], "nodes=2 ntasks-per-node=4"),
        (["-G h100:12", "-N", "3", "-c12"], "ntasks-per-node=4 gpus-per-node=h100:4"),
        (["--gpus-per-task=1", "-n8"], "nodes=2 ntasks-per-node=4 cpus-per-task=4"),
        (["--tres-per-task=cpu=8,gres/gpu=1"], "nodes=2 ntasks-per-node=8"),
        (["--ntasks-per-gpu=1"], "nodes=2 ntasks=16 gpus-per-node=8 cpus-per-task=4"),
    ],
    ids=str,
)
def test_our_options_give_way_to_the_users_in_every_spelling(args, ours):
    rest = ["--signal=B:USR1@300", "--open-mode=append", "--requeue"]
    assert job_options(SlurmConfig(args=args), 2, {}) == [*(f"--{option}" for option in ours.split()), *rest, *args]


def test_the_warning_follows_a_time_limit_in_the_args(submit):
    assert "--signal=B:USR1@120\n" in submit("--dry-run", "slurm.time=12:00:00", "slurm.args=-t 8").out


@pytest.fixture
def sbatch(workdir, monkeypatch):
    """A stand-in for it, which keeps the script and its environment."""
    (workdir / "bin").mkdir()
    (workdir / "bin/sbatch").write_text("#!/bin/sh\ncat >script\nenv >environment\necho 7\n")
    (workdir / "bin/sinfo").write_text("#!/bin/sh\necho 'gpu* 500000'\n")
    for command in (workdir / "bin").iterdir():
        command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{workdir / 'bin'}:{os.environ['PATH']}")

    def given():
        names = {line.partition("=")[0] for line in (workdir / "environment").read_text().splitlines()}
        return (workdir / "script").read_text(), names

    return given


def test_sbatch_variables_give_way_to_the_recipe_and_beat_its_defaults(submit, sbatch, monkeypatch):
    variables = {"GPUS_PER_NODE": "h100:4", "TIMELIMIT": "8", "NO_REQUEUE": "1", "QOS": "low", "PARTITION": "gpu"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    said = submit("slurm.args=-q high").err
    script, names = sbatch()
    for option in ["--gpus-per-node=h100:4", "--ntasks-per-node=4", "--signal=B:USR1@120", "--no-requeue", "-q high"]:
        assert f"#SBATCH {option}\n" in script
    assert "--requeue" not in script and "SBATCH_PARTITION" in names and "SBATCH_QOS" not in names
    assert "win over SBATCH_QOS." in said and "warning" not in said

    submit("slurm.gpus_per_node=2", "slurm.time=60")
    script, names = sbatch()
    assert "--gpus-per-node=2\n" in script and "h100" not in script
    assert not names & {"SBATCH_GPUS_PER_NODE", "SBATCH_TIMELIMIT"}


def test_the_variables_of_an_enclosing_allocation_do_not_reach_the_job(submit, sbatch, monkeypatch):
    dropped = ["SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR"]
    kept = ["SLURM_CONF", "SLURM_JWT", "NCCL_SOCKET_IFNAME"]
    for name in dropped + kept:
        monkeypatch.setenv(name, "1")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert submit().status == 0 and sbatch()[1] >= {*dropped, *kept}  # on a login node they are the user's own
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("TMPDIR", "/scratch/job_41")
    assert submit().status == 0 and sbatch()[1] & {*dropped, *kept, "SLURM_JOB_ID", "TMPDIR"} == set(kept)


def test_a_script_for_sbatch_forgets_an_inherited_binding_and_memory():
    start = editable_scripts()["one_node.sbatch"].partition("\noutput_dir=")[0]
    own = {"SLURM_MEM_PER_NODE": "9", "SLURM_CPU_BIND": "cores"}
    inherited = {"SLURM_STEP_ID": "0", "SLURM_CPU_BIND_LIST": "0x1", "SLURM_MEM_PER_CPU": "1"}
    for variables, left in [(own, set(own)), (own | inherited, set())]:
        shown = subprocess.check_output(["bash", "-c", start + '\necho "${!SLURM@}"'], env=variables, timeout=30)
        assert set(shown.decode().split()) == left


def test_a_run_that_cannot_be_planned_here_asks_for_all_the_memory(submit, sbatch, monkeypatch):
    monkeypatch.delenv("SBATCH_MEM_PER_NODE")
    done = submit("model.path=./staged", "slurm.setup=cp -r /models/base staged")
    assert done.status == 0 and "#SBATCH --mem=0\n" in sbatch()[0]


@pytest.mark.parametrize(("samples", "status"), [("prompts.csv", 2), ("eval/prompts", 2), ("Why?", 0), ("...", 0)])
def test_log_samples_is_a_file_where_training_takes_it_for_one(submit, sbatch, samples, status):
    assert submit(f"log.samples={samples}").status == status


def test_a_changed_recipe_is_refused_before_it_waits_in_the_queue(submit, workdir):
    (workdir / "run/checkpoints/step-5").mkdir(parents=True)
    (workdir / "run/recipe.json").write_text(json.dumps(saved_form(load_recipe(KEYS))))
    assert submit("--dry-run", "layout.engine=zero3", "slurm.time=60").status == 0
    refused = submit("--dry-run", "optim.lr=0.5")
    assert refused.status == 2 and "optim.lr: was 0.0001, is 0.5" in refused.err


def test_a_tilde_is_the_home_folder(submit, workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir))
    assert f"#SBATCH --output={workdir}/run/slurm/%j.log\n" in submit("--dry-run", "output_dir=~/run").out


@pytest.mark.slow
def test_a_data_set_in_memory_is_stored_for_the_job(distrain, workdir):
    from datasets import load_from_disk

    data = 'dict(train=__import__("datasets").Dataset.from_dict(dict(text=["a", "b"])))'
    (workdir / "in_memory.py").write_text(f'recipe = dict(model=dict(path="m"), data={data})')
    script = distrain("submit", "in_memory.py", "--dry-run", "slurm.args=--mem=0").out
    frozen = json.loads(script.partition("<<'RECIPE'")[2].partition("\nRECIPE\n")[0])
    assert list(load_from_disk(frozen["data"]["train"][0]["path"])["text"]) == ["a", "b"]
