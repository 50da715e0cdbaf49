"""Unusable and shared GPUs, with torch.cuda's answers made up. Only the last test needs a real one."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from distrain.errors import UserError
from distrain.runtime import cuda_check, hardware, world
from tests.support import oracle
from tests.support.ranks import DEADLINE
from tests.support.runs import EPS, RATE, Trial

CU126, CU130 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
TRAIN = ["train", "model.path=m", "data.train=d"]


@pytest.fixture
def machine(monkeypatch):
    def pretend(*capabilities, kernels=CU130, error=None):
        def init():
            if error:
                raise RuntimeError(error)

        answers = {
            "init": init,
            "is_available": lambda: not error,
            "device_count": lambda: len(capabilities),
            "get_arch_list": kernels.split,
            "get_device_capability": lambda index: divmod(capabilities[index], 10),
            "get_device_name": lambda index: "NVIDIA H100",
            "get_device_properties": lambda index: SimpleNamespace(total_memory=80),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        cuda_check.refuse_unusable_gpus.cache_clear()

    yield pretend
    cuda_check.refuse_unusable_gpus.cache_clear()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020). Please", "+cu126 --extra-index-url"),
        ("The NVIDIA driver on your system is too old (found version 11080). Please", "update the driver, to 525"),
        ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", "Error 802"),
    ],
)
def test_gpus_that_cuda_cannot_start_are_not_taken_for_cpus(distrain, machine, error, message):
    machine(*[90] * 8, error=error)
    refused = distrain(*TRAIN)
    assert refused.status == 2 and message in refused.err and "CUDA_VISIBLE_DEVICES" in refused.err


@pytest.mark.parametrize(
    ("capability", "kernels", "message"),
    [(70, CU130, "Install the cu126 wheel"), (100, CU126, "Install the cu130 wheel"), (37, CU126, "No current wheel")],
)
def test_a_card_without_kernels_is_refused_on_every_rank(machine, monkeypatch, capability, kernels, message):
    machine(80, capability, kernels=kernels)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match=f"GPU 1.*{message}"):
        hardware.default_device()


@pytest.mark.parametrize("capabilities", [[75], [89], [103], [130], [90, 35]])
def test_a_card_that_runs_the_kernels_is_used_whatever_sits_idle_beside_it(machine, capabilities):
    machine(*capabilities)
    assert hardware.default_device().type == "cuda"


@pytest.mark.parametrize("flags", [["--share-gpus"], []])
def test_ranks_share_a_gpu_only_when_asked_and_then_plan_for_their_part(distrain, machine, monkeypatch, workdir, flags):
    machine(90, 90)
    (workdir / "rank").write_text(f"#!{sys.executable}\n" + RECORD_THE_ENVIRONMENT)
    (workdir / "rank").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(workdir / "rank"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert distrain(*TRAIN, "--ranks", 4, *flags).status == 0

    ranks = [json.loads((workdir / f"{rank}.json").read_text()) for rank in range(4)]
    monkeypatch.setattr(os, "environ", ranks[0])
    if flags:
        assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 4 and ranks[3]["NCCL_SOCKET_IFNAME"] == "lo"
        world._refuse_shared_gpus()
        assert hardware.total_memory(torch.device("cuda"), 4) == 40
    else:
        with pytest.raises(UserError, match="--share-gpus"):
            world._refuse_shared_gpus()


RECORD_THE_ENVIRONMENT = """\
import json, os
ours = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "LOCAL_", "DISTRAIN_"))}
open(os.environ["RANK"] + ".json", "w").write(json.dumps(ours))
"""


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [([], {}, "Add --ranks"), (["--ranks", 2], {}, "found no GPU"), ([], {"WORLD_SIZE": "2"}, "already started")],
)
def test_share_gpus_is_never_ignored(distrain, monkeypatch, flags, variables, message):
    for name, value in (variables | {"ACCELERATE_USE_CPU": "true"}).items():
        monkeypatch.setenv(name, value)
    refused = distrain(*TRAIN, "--share-gpus", *flags)
    assert refused.status == 2 and message in refused.err


@pytest.mark.gpu
def test_more_ranks_than_gpus_train_over_nccl(tmp_path, model_of):
    trial, ranks = Trial(tmp_path, model_of("llama")), torch.cuda.device_count() + 1
    words = ["train", *trial.words("--ranks", str(ranks), "--share-gpus")]
    subprocess.run([sys.executable, "-m", "distrain", *words], check=True, timeout=DEADLINE)
    expected = oracle.train(oracle.load(trial.model), trial.batches(), [RATE] * 3, eps=EPS)
    assert [line["loss"] for line in trial.steps()] == pytest.approx([step["loss"] for step in expected], rel=1e-3)
    assert trial.status()["setup"]["ranks"] == ranks
