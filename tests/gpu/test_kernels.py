"""A GPU's kernels are taken, give plain PyTorch's steps, and leave a step with one host sync."""

import pytest
import torch

from distrain.runtime.world import join
from tests.support import gpu, tiny
from tests.support.micro_batches import batch_of, objective_of
from tests.support.runs import Trial, assert_same_run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *[(kind, {}) for kind in ("llama", "mistral", "qwen2_moe", "deepseek_v3", "gpt_oss", "llama4_text")],
        ("deepseek_v3", {"layout__recompute": True}),
        ("llama", {"train__precision": "fp16"}),
        ("llama", {"train__precision": "fp32"}),
    ],
    ids=str,
)
def test_the_kernels_give_plain_pytorchs_steps_with_one_wait(trial_of, kind, keys):
    trial = trial_of(kind, **keys)
    assert gpu.train(trial).keys() <= {gpu.USUAL_WAIT}
    gpu.assert_near_oracle(trial)
    setup = trial.status()["setup"]
    assert setup["kernels"]["batches"] == "flat"
    assert ("variable-length" in setup["kernels"]["attention"]) == (setup["precision"] != "fp32")
    assert setup["kernels"].get("experts", "grouped kernel") == "grouped kernel" or kind == "llama4_text"


def test_equal_rows_take_cudnn_or_a_newer_flash_kernel(trial_of):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs Hopper or later")
    trial = trial_of("qwen2_moe", tiny.make_rows([200] * 4), {"head_dim": 64}, layout__micro_tokens=400)
    assert gpu.train(trial).total() <= 1
    gpu.assert_near_oracle(trial)
    kernels = trial.status()["setup"]["kernels"]
    assert kernels.pop("attention").startswith(("cuDNN for equal lengths", "variable-length FlashAttention"))
    assert kernels == {
        "batches": "flat",
        "experts": "grouped kernel",
        "head": "chunked, learned tokens only",
        "allocator": "expandable segments",
        "weights": "cast once a step",
    }


@pytest.mark.parametrize(("kind", "lora"), [("deepseek_v3", None), ("qwen3_moe", {"rank": 4, "experts": True})])
def test_no_pass_waits_for_the_device(kind, lora):
    objective, batch = objective_of(kind, "cuda", lora), batch_of([19, 3, 30], "cuda")
    objective(batch)  # the first probes the masks
    with gpu.host_syncs() as places:
        objective(batch).backward()
    assert places == []


def test_muon_adds_no_host_sync(trial_of):
    trial = trial_of("deepseek_v3", optim__name="muon")
    assert gpu.train(trial).keys() <= {gpu.USUAL_WAIT}
    assert trial.steps()[-1]["loss"] < trial.steps()[0]["loss"]


def test_a_run_moves_from_a_gpu_to_a_cpu_and_back(tmp_path, model_of):
    whole = Trial(tmp_path / "whole", model_of("deepseek_v3")).train()
    moved = Trial(tmp_path / "moved", model_of("deepseek_v3")).train(train__stop_at_step=1)
    moved.train(env={"ACCELERATE_USE_CPU": "true"}, train__stop_at_step=2)
    assert moved.status()["setup"]["device"] == "CPU"
    assert_same_run(moved.train(), whole, exactly=False)


@pytest.mark.gpu(real="it is about Inductor's kernels")
@pytest.mark.parametrize(
    ("kind", "rows", "keys"),
    [
        *[("qwen2_moe", None, {"layout__engine": engine}) for engine in ("ddp", "fsdp", "zero2")],
        ("deepseek_v3", None, {"layout__recompute": True}),
        ("llama", tiny.make_rows([100] * 4), {}),
    ],
    ids=["ddp", "fsdp", "zero2", "checkpointed", "equal rows"],
)
def test_compiled_layers_give_plain_pytorchs_steps(trial_of, kind, rows, keys):
    trial = trial_of(kind, rows, layout__compile=True, **keys)
    gpu.train(trial, deadline=400)
    gpu.assert_near_oracle(trial)
    assert trial.status()["setup"]["compile"]


@pytest.mark.gpu(real="it is about CUDA's allocator")
def test_memory_comes_from_expandable_segments(trial_of):
    trial_of("llama").train()
    held = torch.empty(1 << 26, device=join(1).device)
    assert held.is_cuda and any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
