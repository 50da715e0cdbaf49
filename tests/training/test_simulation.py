"""The real engine as one rank of many, on fake tensors, holds what `plan` says."""

import json

import pytest

from benchmarks.shapes import QWEN3_0_6B, SHAPES
from benchmarks.simulate import METHODS, TOLERANCE, simulate
from tests.support.ranks import Ranks

SMALL = {"num_hidden_layers": 2, "vocab_size": 8192}
HSDP = ["layout.shard_ranks=16", "layout.expert_parallel=8", "layout.recompute=true"]
MORE_RANKS_THAN_EXPERTS = ["layout.shard_ranks=256", "layout.expert_parallel=1", "layout.micro_tokens=4096"]
MTP = ["objective.mtp_weight=0.3", "model.config_overrides.num_mtp_layers=1"]
DIVIDED_QLORA = ["model.lora.experts=true", "model.quantize=nf4", "layout.expert_parallel=8"]
LONG_ROW = [
    *("data.max_length=524288", "layout.context_parallel=4", "layout.engine=fsdp"),
    *("layout.tile_tokens=65536", "layout.offload_activations=true"),
]
CASES = {
    "HSDP and expert parallelism": ("Qwen3-30B-A3B", 1024, HSDP),
    "padded experts and MTP": ("Qwen3-30B-A3B", 1024, [*MORE_RANKS_THAN_EXPERTS, *MTP]),
    "the padded path": ("Gemma-2-9B", 1, [*METHODS["LoRA"], "layout.kernels.batches=false"]),
    "a long row": ("Qwen3-8B", 8, LONG_ROW),
    "QLoRA with divided experts": ("Qwen3-30B-A3B", 8, [*DIVIDED_QLORA, "layout.micro_tokens=4096"]),
    "sharded QLoRA with dropout": ("Qwen3-8B", 8, [*METHODS["QLoRA"], "layout.engine=fsdp"]),
}


def errors(folder):
    (folder / "config.json").write_text(json.dumps(SHAPES["Llama-70B"] | SMALL))
    distilling = ["objective.name=distill", f"objective.teacher={folder}", "data.max_length=65536"]
    return {
        name: simulate(SHAPES[shape] | {"num_hidden_layers": 3}, ranks, overrides).error
        for name, (shape, ranks, overrides) in CASES.items()
    } | {"a wide teacher": simulate(QWEN3_0_6B | SMALL, 1, distilling).error}


@pytest.mark.gpu
def test_a_rank_holds_what_is_planned(tmp_path):
    (found,) = Ranks(1, errors, tmp_path).results(300)
    assert found == pytest.approx(dict.fromkeys(found, 0), abs=TOLERANCE)
