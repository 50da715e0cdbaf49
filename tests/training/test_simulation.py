"""The real engine as one rank of many, on fake tensors, holds what `plan` says."""

import pytest

from benchmarks.simulate import simulate
from tests.support.ranks import Ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ["shard_ranks=16", "expert_parallel=8", "micro_tokens=16384", "recompute=true"],
        ["shard_ranks=256", "expert_parallel=1", "micro_tokens=4096", "recompute=false"],  # more ranks than experts
    ],
    ids=" ".join,
)
def test_a_rank_of_1024_holds_what_is_planned(layout):
    overrides = [f"layout.{word}" for word in layout]
    (found,) = Ranks(1, simulate, 1024, 4, overrides, env={"CUDA_VISIBLE_DEVICES": ""}).results()
    assert found["counted"] == pytest.approx(found["planned"], rel=0.15)
