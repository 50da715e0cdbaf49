"""Builds the real FSDP engine for a Qwen3-30B-A3B-shaped model as one rank of many, and takes a step without values.

    python -m benchmarks.simulate [--ranks 64 1024] [--layers 48]

The process group and the tensors are PyTorch's fake ones, so it needs no GPU and sends nothing. It counts the bytes of
live tensors and sets them beside `distrain plan`'s estimate. Routing is taken to be even, and layers are not compiled.
"""

import argparse
import time
import weakref
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distrain import load_recipe
from distrain.data.micro_batch import collate
from distrain.data.packing import balance_across_ranks
from distrain.data.row import Row
from distrain.engines import expert_parallel, memory
from distrain.engines.base import EngineContext
from distrain.engines.fsdp import FsdpEngine
from distrain.engines.planner import Machine, Workload, choose_layout, estimate
from distrain.kernels import attention, linear_cross_entropy
from distrain.kernels.compilation import wrap_layers
from distrain.models import loading
from distrain.models.lazy_model import LazyModel
from distrain.models.spec import ModelSpec
from distrain.models.stats import ModelStats
from distrain.objectives.causal_lm import Divisors, Objective
from distrain.objectives.moe_balance import Balancing
from distrain.runtime.hardware import GIB
from distrain.runtime.world import World
from tests.support import fake

QWEN3_30B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 40960},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
ROW, ROWS_A_STEP = 4096, 4096


class LiveBytes(TorchDispatchMode):
    """The most bytes in live storages, looked at after each large result. torch's MemTracker takes minutes here."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on the local tensors
        result = func(*args, **(kwargs or {}))
        storages = [tensor.untyped_storage() for tensor in tree_leaves(result) if isinstance(tensor, FakeTensor)]
        new = [storage for storage in storages if id(storage) not in self.storages]
        self.storages.update({id(storage): storage for storage in new})
        if any(storage.nbytes() > 1 << 27 for storage in new):
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))
        return result


def simulate(ranks: int, layers: int, overrides: list[str]) -> dict[str, object]:
    model = {"config": QWEN3_30B | {"num_hidden_layers": layers}, "tokenizer": "unused"}
    keys = {"model": model, "data": {"train": "unused"}, "train": {"global_batch_size": ROWS_A_STEP}}
    recipe = load_recipe(keys, ["layout.compile=false", *overrides])
    lazy_model = loading.draft(ModelSpec(recipe.model), seed=0)
    stats, paths, machine = ModelStats(lazy_model), fake.gpu_paths(True), Machine("cuda", ranks, 8, 80 * GIB)
    workload = Workload(recipe, stats, paths, "bf16", 10_000, ROW, ROW, False)
    layout = choose_layout(workload, machine)
    planned = estimate(workload, layout, machine)
    objective = Objective(lazy_model.model, paths, Balancing("loss", 0.01), torch.bfloat16, ROW).train()
    wrap_layers(lazy_model.model, recompute=layout.recompute, compile=False)
    work = EngineContext(recipe, layout, "bf16", lazy_model, stats, objective, World(torch.device("cpu"), 0, ranks, 8))
    return {
        "layout": layout,
        "planned": (sum(planned.values()) - planned["runtime"]) / GIB,
        "counted": peak_of_a_step(work) / GIB,
        "sent": memory.bytes_sent(layout, stats, "bf16", ranks, ROWS_A_STEP * ROW / ranks) / GIB,
    }


def peak_of_a_step(work: EngineContext) -> int:
    """An update without a pass creates the optimizer's state. The step then has two, so that gradients add up."""
    rows = [Row(np.ones(ROW, dtype=int), np.ones(ROW, dtype=int))] * max(1, work.layout.micro_tokens // ROW)
    even = [len(rows) * ROW * 8 // (work.layout.expert_parallel or 1)] * (work.layout.expert_parallel or 1)
    dist.init_process_group("fake", rank=0, world_size=work.world.size, store=FakeStore())
    work.lazy_model.base = fake.ValuelessWeights(work.lazy_model.shapes)
    with (
        mock.patch.object(attention, "_window_of", fake.window_on_the_host),
        mock.patch.object(expert_parallel, "message_sizes", lambda *_: [even, even]),
        mock.patch.object(LazyModel, "fill_buffers", lambda self, _: fake.make_buffers_fake(self.model)),
        mock.patch.object(FsdpEngine, "_mesh", fake.on_the_host(FsdpEngine._mesh)),
        mock.patch.object(dist.ProcessGroup, "set_timeout"),
        mock.patch("torch.utils.weakref", getweakrefs=lambda _: []),  # a fake tensor's own would forbid `set_value`
        mock.patch.dict(linear_cross_entropy.CHUNK_LOGITS, cpu=linear_cross_entropy.CHUNK_LOGITS["cuda"]),
        mock.patch.object(linear_cross_entropy, "_gap", lambda *_: 0),
        FakeTensorMode(allow_non_fake_inputs=True),
        LiveBytes() as live,
    ):
        engine, batch = FsdpEngine(work), collate(rows, flat=True, device=work.world.device)
        for passes in (0, 2):
            for index in range(passes):
                engine.accumulate(batch, Divisors(), 1.0, last=index == passes - 1)
            engine.gradient_norm()
            engine.optimizer.step()
            engine.clear_gradients()
    dist.destroy_process_group()
    return live.peak


def dealing(ranks: int) -> tuple[float, float]:
    """Seconds to deal a step of chats, and the busiest rank's work over the mean."""
    lengths = np.clip(np.random.default_rng(0).lognormal(6.5, 1, ROWS_A_STEP), 20, ROW).astype(int)
    attention_cost, times = 6.5e-5, []
    for _ in range(9):
        started = time.perf_counter()
        assignment = balance_across_ranks(lengths, ranks, attention_cost)
        times.append(time.perf_counter() - started)
    loads = [(lengths * (1 + attention_cost * lengths))[assigned].sum() for assigned in assignment]
    return float(np.median(times)), max(loads) / np.mean(loads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--layers", type=int, default=48)
    args = parser.parse_args()
    for ranks in args.ranks:
        found, (seconds, busiest) = simulate(ranks, args.layers, args.overrides), dealing(ranks)
        print(f"{ranks} ranks: {found['layout']}")
        print(
            f"  tensors at the peak: {found['counted']:.1f} GiB counted, {found['planned']:.1f} planned; "
            f"{found['sent']:.0f} GiB sent a step"
        )
        print(
            f"  dealing {ROWS_A_STEP:,} rows: {seconds * 1000:.1f} ms; the busiest rank has {busiest:.4f} "
            "of the mean work"
        )


if __name__ == "__main__":
    main()
