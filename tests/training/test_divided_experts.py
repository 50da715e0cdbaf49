"""Expert parallelism with LoRA and with quantized experts."""

import peft
import pytest
import torch
import torch.distributed as dist
from bitsandbytes.functional import quantize_4bit

from distrain import load_recipe
from distrain.models import quantize
from distrain.runtime.world import join
from distrain.training import setup
from tests.support import four_bit, gpu, oracle
from tests.support.ranks import Ranks
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle, assert_same_run

pytestmark = pytest.mark.slow
LORA = {"rank": 4, "alpha": 8, "experts": True}
DIVIDED = {"layout__expert_parallel": 2, "layout__micro_tokens": 40}


def in_nf4(model):
    for name, weight in model.named_parameters():
        if name.endswith(("_proj", "_proj.weight")):
            weight.data = four_bit.dequantized(weight.flatten(0, -2), "nf4").view_as(weight)
    return model


@pytest.mark.parametrize(("kind", "quantization"), [("qwen2_moe", None), ("qwen3_moe", "nf4")])
def test_it_equals_plain_pytorch_across_a_resume_on_another_layout(tmp_path, model_of, kind, quantization):
    keys = {"model__lora": LORA, "model__quantize": quantization, "train__steps": 4}
    start = Trial(tmp_path / "start", model_of(kind), **keys).train(train__steps=1, optim__lr=0)
    trial = Trial(tmp_path, model_of(kind), **keys).train(2, train__stop_at_step=2, **DIVIDED)
    trial.train(train__stop_at_step=3).train(2, layout__recompute=True, layout__tile_tokens=16, **DIVIDED)
    base = in_nf4(oracle.load(trial.model)) if quantization else oracle.load(trial.model)
    model = peft.PeftModel.from_pretrained(base, str(start.out / "final"), is_trainable=True)
    assert_like_oracle(trial, model, oracle.train(model, trial.batches(steps=4), [RATE] * 4, eps=EPS), tolerance=5e-4)
    torch.testing.assert_close(trial.weights(), peft.get_peft_model_state_dict(model), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "ranks", "keys"),
    [
        ("gpt_oss", 4, {"model__quantize": "int8", "model__lora": LORA, "optim__name": "muon"}),
        ("mixtral", 2, {"model__lora": {"rank": 4, "also_train": ["experts"]}}),
    ],
    ids=["int8, sharded further", "experts that train in full"],
)
def test_it_is_the_run_of_one_rank(tmp_path, model_of, kind, ranks, keys):
    alone = Trial(tmp_path / "alone", model_of(kind), **keys).train()
    assert_same_run(Trial(tmp_path, model_of(kind), **keys).train(ranks, **DIVIDED), alone, exactly=False)


@pytest.mark.gpu
def test_in_bf16_on_gpus_it_waits_only_for_the_sizes_of_its_messages(tmp_path, model_of):
    keys = {"model__lora": LORA, "model__quantize": "nf4", "train__precision": "bf16", "optim__lr": 1e-3}
    alone, trial = (Trial(tmp_path / name, model_of("qwen3_moe"), **keys) for name in ("alone", "divided"))
    assert gpu.train(trial, 2, layout__expert_parallel=2)["engines/expert_parallel.py"] == 2
    gpu.assert_near(trial.steps(), alone.train().steps())


def own_experts(words):
    """This rank's first quantized experts as a run loads them, and one tensor's as they are packed or stored."""
    world = join(1)
    job = setup.prepare(load_recipe(words[0], words[1:]), world)
    engine = setup.build(job, setup.plan(job, world), world).engine
    with engine.gathered():
        loaded = job.lazy_model.model.model.layers[0].mlp.experts.get_base_layer().down_proj.cpu()
    whole = torch.randn(4, 192, 128, generator=torch.Generator().manual_seed(0)).to(world.device)
    quantize.MOST_ELEMENTS = 384 * 128 - 1  # three chunks, of which the second lies on both ranks
    packed, dequantize = quantize.pack(whole.chunk(2)[world.rank], "nf4", False, torch.float32, dist.group.WORLD)
    target = quantize.Quantizable(torch.nn.Module(), "weight")
    target.module.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    stored = quantize_4bit(whole, blocksize=128, compress_statistics=True, quant_type="nf4")
    expected = [quantize.round_trip(whole, "nf4", target, world.device), four_bit.unpacked(*stored).cpu()]
    quantize.install_stored(*stored, target, torch.float32, dist.group.WORLD)
    return loaded, [dequantize(packed).cpu(), target.module.weight.cpu()], expected


def test_a_rank_holds_only_its_experts_with_the_values_of_the_whole(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("qwen3_moe"), model__lora=LORA, model__quantize="nf4", **DIVIDED)
    whole = in_nf4(oracle.load(trial.model)).model.layers[0].mlp.experts.down_proj
    for rank, (loaded, found, expected) in enumerate(Ranks(2, own_experts, trial.words()).results()):
        torch.testing.assert_close(loaded, whole.chunk(2)[rank], atol=1e-6, rtol=0)
        torch.testing.assert_close(found, [each.chunk(2)[rank] for each in expected], atol=1e-6, rtol=0)


def test_blocks_that_would_lie_on_two_ranks_are_refused(tmp_path, model_of):
    model = model_of("qwen3_moe", hidden_size=36, moe_intermediate_size=10)
    ranks = Trial(tmp_path, model, model__quantize="nf4").start(2, **DIVIDED)
    assert ranks.wait() == [2, 2] and "model.quantize=int8" in ranks.output
