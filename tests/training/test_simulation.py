"""The real engine as one rank of many, on fake tensors, holds what `plan` says."""

import pytest

from benchmarks.shapes import SHAPES
from benchmarks.simulate import METHODS, TOLERANCE, simulate
from tests.support.ranks import Ranks

HSDP = ["layout.shard_ranks=16", "layout.expert_parallel=8", "layout.recompute=true"]
MORE_RANKS_THAN_EXPERTS = ["layout.shard_ranks=256", "layout.expert_parallel=1", "layout.micro_tokens=4096"]
LONG_ROW = [
    *("data.max_length=524288", "layout.context_parallel=4", "layout.engine=fsdp"),
    *("layout.tile_tokens=65536", "layout.offload_activations=true"),
]
CASES = {
    "HSDP and expert parallelism": ("Qwen3-30B-A3B", 1024, HSDP),
    "padded experts": ("Qwen3-30B-A3B", 1024, MORE_RANKS_THAN_EXPERTS),
    "the padded path": ("Gemma-2-9B", 1, [*METHODS["LoRA"], "layout.kernels.batches=false"]),
    "a long row": ("Qwen3-8B", 8, LONG_ROW),
    "sharded QLoRA with dropout": ("Qwen3-8B", 8, [*METHODS["QLoRA"], "layout.engine=fsdp"]),
}


def errors():
    return {
        name: simulate(SHAPES[shape] | {"num_hidden_layers": 3}, ranks, overrides).error
        for name, (shape, ranks, overrides) in CASES.items()
    }


@pytest.mark.slow
def test_a_rank_holds_what_is_planned():
    (found,) = Ranks(1, errors, env={"CUDA_VISIBLE_DEVICES": ""}).results(300)
    assert found == pytest.approx(dict.fromkeys(CASES, 0), abs=TOLERANCE)
