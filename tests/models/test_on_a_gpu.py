"""What only a GPU can show: its kernels, alone and under each engine, against plain PyTorch on the CPU."""

import pytest
import torch

from distrain import load_recipe
from distrain.checkpoint.format import Progress
from distrain.runtime.world import join
from distrain.training import setup as start_up
from distrain.training.loop import training_steps
from tests.support import oracle, tiny
from tests.support.micro_batches import batch_of, objective_of
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

pytestmark = pytest.mark.gpu

KINDS = ["llama", "mistral", "qwen2_moe", "deepseek_v3"]
SHARDED = ["fsdp", "zero1", "zero2", "zero3"]
OFFLOADED = [("fsdp", "all"), ("zero2", "optimizer"), ("zero3", "all")]


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=4e-2)


def assert_took_the_kernels(trial, compile=False):
    setup = trial.status()["setup"]
    assert ([note for note in setup["notes"] if "without" in note], setup["compile"]) == ([], compile)
    assert "variable-length" in setup["kernels"]["attention"]
    assert (setup["kernels"].get("experts", "grouped kernel") == "grouped kernel") or setup["precision"] == "fp16"


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        *[("qwen2_moe", {"layout__compile": True, "layout__engine": engine}) for engine in ("ddp", "fsdp", "zero2")],
        ("deepseek_v3", {"layout__compile": True, "layout__recompute": True}),
        *[(kind, {}) for kind in KINDS],
        *[("qwen2_moe", {"layout__engine": engine}) for engine in SHARDED],
        *[("qwen2_moe", {"layout__engine": engine, "train__precision": "fp16"}) for engine in ("ddp", *SHARDED)],
    ],
    ids=str,
)
def test_the_kernels_are_taken_and_give_plain_pytorchs_steps(tmp_path, model_of, kind, keys):
    trial = Trial(tmp_path, model_of(kind), train__precision="bf16", moe__balance="none", optim__lr=1e-3)
    assert_took_the_kernels(trial.train(layout__micro_tokens=100, **keys), keys.get("layout__compile", False))
    assert_near(trial.steps(), oracle.train(oracle.load(trial.model), trial.batches(), [1e-3] * 3, eps=EPS))


@pytest.mark.parametrize(("engine", "offload"), [*OFFLOADED, *[(engine, "none") for engine in SHARDED]])
def test_each_engine_stopped_and_resumed_equals_plain_pytorch(tmp_path, model_of, engine, offload):
    trial = Trial(tmp_path, model_of("qwen2_moe"), moe__balance="none", layout__micro_tokens=100)
    trial.keys |= {"layout__engine": engine, "layout__offload": offload}
    trial.start(1, train__stop_at_step=1).results(400)  # DeepSpeed may first build its CPU Adam
    model = oracle.load(trial.model)
    assert_like_oracle(trial.train(), model, oracle.train(model, trial.batches(), [RATE] * 3, eps=EPS))


@pytest.mark.parametrize(
    "keys",
    [
        {"layout__compile": True},
        {"layout__compile": True, "model__quantize": "nf4"},
        *[{"layout__engine": engine, "model__quantize": "nf4"} for engine in ("ddp", "fsdp", "zero2")],
        {"model__quantize": "int8"},
    ],
    ids=str,
)
def test_lora_in_bf16_stays_near_fp32(tmp_path, model_of, keys):
    common = {"model__lora": {"rank": 4, "experts": True}, "model__quantize": keys.get("model__quantize")}
    exact = Trial(tmp_path / "exact", model_of("qwen2_moe"), **common).train()
    trial = Trial(tmp_path / "bf16", model_of("qwen2_moe"), **common).train(train__precision="bf16", **keys)
    assert_took_the_kernels(trial, keys.get("layout__compile", False))
    assert_near(trial.steps(), exact.steps())


def test_a_run_moves_from_a_gpu_to_a_cpu_and_back(tmp_path, model_of):
    whole = Trial(tmp_path / "whole", model_of("deepseek_v3")).train()
    moved = Trial(tmp_path / "moved", model_of("deepseek_v3")).train(train__stop_at_step=1)
    moved.train(env={"ACCELERATE_USE_CPU": "true"}, train__stop_at_step=2)
    assert moved.status()["setup"]["device"] == "CPU"
    assert_same_run(moved.train(), whole, exactly=False)


@pytest.mark.parametrize("kind", KINDS)
def test_no_pass_waits_for_the_device(kind):
    objective, batch = objective_of(kind, "cuda"), batch_of([19, 3, 30], "cuda")
    objective(batch)  # the first probes the masks
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = objective(batch)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("compile", [False, True])
def test_equal_rows_take_cudnn_or_a_newer_flash_kernel(tmp_path, model_of, compile):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs Hopper or later")
    model, rows = model_of("llama", head_dim=64), tiny.make_rows([200] * 4)
    trial = Trial(tmp_path, model, rows, train__precision="bf16", optim__lr=1e-3).train(layout__compile=compile)
    assert_took_the_kernels(trial, compile)
    assert trial.status()["setup"]["kernels"]["attention"] != "variable-length flash kernel"
    assert_near(trial.steps(), oracle.train(oracle.load(model), trial.batches(), [1e-3] * 3, eps=EPS))


def test_llama_4_is_packed_as_on_a_cpu(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama4_text", attention_chunk_size=256), train__steps=1).train()
    assert trial.status()["setup"]["kernels"]["batches"] == "flat"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_never_drains_the_queue(tmp_path, model_of, optimizer):
    """Its one wait is for an event, which the debug mode lets pass."""
    file, *overrides = Trial(tmp_path, model_of("deepseek_v3"), train__precision="bf16", optim__name=optimizer).words()
    job = start_up.prepare(load_recipe(file, overrides), world := join(1))
    steps = training_steps(job, *start_up.build(job, start_up.plan(job, world), world), Progress())
    first = next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert list(steps)[-1].metrics["loss"] < first.metrics["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
