"""`distrain submit` and the scripts in launch/, as far as they can be tested without Slurm."""

import json
import subprocess

import pytest

from distrain import SlurmConfig, load_recipe
from distrain.runtime.bundled import bundled
from distrain.slurm.options import job_options, overruled_variables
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


def test_only_the_sbatch_variables_that_would_beat_the_recipe_are_dropped_and_named(submit, monkeypatch):
    dropped = {"SBATCH_GPUS": "1", "SBATCH_MEM_PER_CPU": "1G", "SBATCH_QOS": "low", "SBATCH_NO_REQUEUE": "1"}
    kept = {"SBATCH_GRES": "nvme:100", "SBATCH_PARTITION": "gpu", "SBATCH_MEM_BIND": "local", "QOS": "low"}
    options = job_options(SlurmConfig(gpus_per_node=0, args=["--mem=0", "-q high"]), 1, {})
    assert overruled_variables(options, dropped | kept) == list(dropped)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "5")
    assert "warning: The recipe wins over SBATCH_TIMELIMIT" in submit("--dry-run", "slurm.time=60").err


def test_a_changed_recipe_is_refused_before_it_waits_in_the_queue(submit, workdir):
    (workdir / "run/checkpoints/step-5").mkdir(parents=True)
    (workdir / "run/recipe.json").write_text(json.dumps(KEYS))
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
