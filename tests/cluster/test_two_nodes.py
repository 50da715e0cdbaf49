"""Real training on two Slurm nodes."""

import sys

import pytest

from tests.cluster import wandb_files
from tests.cluster.emulated_slurm import wait_until
from tests.support.runs import Trial, assert_same_run

STEPS = 60  # many more than pass between the first step and the signal


@pytest.mark.slow
def test_a_signalled_and_requeued_job_equals_the_unbroken_run(slurm, workdir, model_of, no_wandb_account):
    keys = {"train__steps": STEPS, "train__global_batch_size": 4, "optim__schedule": "cosine", "data__shuffle": True}
    (workdir / "steer.py").write_text("def twice(step):\n    return {'twice': 2 * step.number}")
    keys["callbacks"] = ["steer.py:twice"]
    unbroken, requeued = (Trial(workdir / name, model_of("qwen2_moe"), **keys) for name in ("unbroken", "it's $2"))
    distrain = [sys.executable, "-m", "distrain"]
    on_cpus = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    slurm.run("srun", "--nodes=2", *distrain, *unbroken.words(), **on_cpus)
    assert unbroken.status()["setup"]["ranks"] == 2

    words = requeued.words("--nodes=2", slurm__gpus_per_node=0)
    job = slurm.run(*distrain, "submit", *words, WANDB_MODE="offline", **on_cpus).split()[-1]
    requeued.file.write_text("the job holds its own copy")
    wait_until(lambda: requeued.steps() or slurm.job(job)["JobState"] == "FAILED", "the job trains")
    slurm.run("scancel", "--batch", "--signal=USR1", job)  # what Slurm does before the time limit
    end = slurm.wait_for_end(job)

    log = (requeued.out / "slurm" / f"{job}.log").read_text()
    assert (end["JobState"], end["Restarts"]) == ("COMPLETED", "1"), log
    assert "Stopped by SIGUSR1" in log and "resuming from" in log and "Traceback" not in log
    assert requeued.status()["status"] == "finished"
    assert_same_run(requeued, unbroken, exactly=True)
    assert requeued.status()["twice"] == 2 * STEPS

    assert {run.run_id for run in wandb_files.of_kind(requeued.out, "run")} == {requeued.status()["run_id"]}
    logged = [(row["step"], row["loss"]) for row in wandb_files.history(requeued.out) if "loss" in row]
    assert logged == [(line["step"], line["loss"]) for line in requeued.steps()]
