import pytest

from distrain.runtime.rendezvous import rank_environment

TASK = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


@pytest.fixture(autouse=True)
def no_scontrol(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_task_becomes_a_rank():
    assert rank_environment(TASK | {"MASTER_PORT": "1234"}) == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu07",
        "MASTER_PORT": "1234",
    }


@pytest.mark.parametrize(
    ("changes", "address"),
    [
        ({"SLURM_STEP_NODELIST": "a,b,c"}, "a"),
        ({"SLURM_STEP_NODELIST": "rack[1-2]-gpu[07,09],spare"}, "rack1-gpu07"),
        ({"SLURM_STEP_NODELIST": "head,gpu[1,3]"}, "head"),
        ({"SLURM_STEP_TASKS_PER_NODE": "20", "SLURM_NODEID": "0"}, "127.0.0.1"),
        ({"MASTER_ADDR": "gpu07-ib"}, "gpu07-ib"),
    ],
)
def test_ranks_meet_at_the_first_node(changes, address):
    assert rank_environment(TASK | changes)["MASTER_ADDR"] == address


def test_jobs_and_steps_get_ports_of_their_own():
    tasks = [TASK | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": step} for job in range(13900, 14400) for step in "012"]
    ports = {int(rank_environment(task | {"MASTER_ADDR": "gpu07"})["MASTER_PORT"]) for task in tasks}
    assert len(ports) == len(tasks) and min(ports) > 1024 and max(ports) < 32768


@pytest.mark.parametrize(
    "environ",
    [
        {},
        TASK | {"RANK": "3"},
        TASK | {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_JOB_ID": "4711", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"},
    ],
    ids=["no Slurm", "under torchrun", "one task", "batch script"],
)
def test_other_processes_are_left_alone(environ):
    assert rank_environment(environ) == {}
