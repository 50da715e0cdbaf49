"""Each engine and each key for long rows, on one GPU and on two, against plain PyTorch."""

import pytest

from tests.support import gpu

pytestmark = pytest.mark.gpu
ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
LONG_ROWS = {"layout__recompute": True, "layout__tile_tokens": 20, "layout__offload_activations": True}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_gives_plain_pytorchs_steps(trial_of, engine, ranks):
    trial = trial_of("qwen2_moe", layout__engine=engine)
    gpu.train(trial, ranks)
    gpu.assert_near_oracle(trial)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2"])
def test_an_engine_scales_the_loss_in_fp16(trial_of, engine):
    trial = trial_of("qwen2_moe", layout__engine=engine, train__precision="fp16")
    gpu.train(trial)
    gpu.assert_near_oracle(trial)


def test_each_engine_resumes_what_the_one_before_saved(trial_of):
    trial = trial_of("qwen2_moe", train__precision="fp32", train__steps=len(ENGINES))
    for step, engine in enumerate(ENGINES, 1):
        gpu.train(trial, layout__engine=engine, train__stop_at_step=step)
    assert len(trial.steps()) == len(ENGINES)
    gpu.assert_near_oracle(trial)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"layout__engine": "fsdp", "layout__offload": "all"}),
        (2, {"layout__expert_parallel": 2}),
        (1, {"layout__recompute": "selective"}),
        (1, LONG_ROWS),
        (2, LONG_ROWS | {"layout__context_parallel": 2, "layout__engine": "fsdp"}),
    ],
    ids=str,
)
def test_a_layout_gives_plain_pytorchs_steps(trial_of, ranks, keys):
    trial = trial_of("qwen2_moe", **keys)
    gpu.train(trial, ranks)
    gpu.assert_near_oracle(trial)


@pytest.mark.gpu(real="DeepSpeed builds its CPU Adam with nvcc, for minutes")
@pytest.mark.parametrize(("engine", "offload"), [("zero2", "optimizer"), ("zero3", "all")])
def test_deepspeed_offloads_and_resumes(trial_of, engine, offload):
    trial = trial_of("qwen2_moe", train__precision="fp32", layout__engine=engine, layout__offload=offload)
    gpu.train(trial, deadline=400, train__stop_at_step=1)
    gpu.train(trial)
    gpu.assert_near_oracle(trial)
