"""Builds the real FSDP engine for a Qwen3-30B-A3B-shaped model as one rank of many, and takes a step without values.

    python -m benchmarks.simulate [--ranks 64 1024] [--layers 48]

The process group and the tensors are PyTorch's fake ones, so it needs no GPU and sends nothing. It counts the bytes of
live tensors and sets them beside `distrain plan`'s estimate. Routing is taken to be even, and layers are not compiled.
"""

import argparse
import json
import tempfile
import time
import weakref
from pathlib import Path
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
from distrain.data.packing import balance_across_ranks
from distrain.data.row import Row
from distrain.engines import expert_parallel, memory
from distrain.engines.fsdp import FsdpEngine
from distrain.engines.planner import Machine
from distrain.kernels import attention, linear_cross_entropy
from distrain.models.lazy_model import LazyModel
from distrain.runtime.hardware import GIB
from distrain.runtime.parallel import ParallelDims
from distrain.runtime.world import World
from distrain.training.setup import Job, Plan, build, plan_with, prepare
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
    world, machine = World(torch.device("cpu"), 0, ranks, 8), Machine("cuda", ranks, 8, 80 * GIB, "bf16")
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(_recipe(Path(folder), layers), ["layout.compile=false", *overrides])
        job = prepare(recipe, World(world.device), machine=machine)
    plan = plan_with(job, fake.gpu_kernels(has_experts=True))
    return {
        "layout": plan.layout,
        "planned": (sum(plan.memory.values()) - plan.memory["runtime"]) / GIB,
        "counted": peak_of_a_step(job, plan, world) / GIB,
        "sent": memory.bytes_sent(plan.layout, job.stats, "bf16", ranks, ROWS_A_STEP * ROW / ranks) / GIB,
    }


def _recipe(folder: Path, layers: int) -> dict[str, Any]:
    (folder / "config.json").write_text(json.dumps(QWEN3_30B | {"num_hidden_layers": layers}))
    (folder / "row.jsonl").write_text(json.dumps({"input_ids": [1] * ROW}))
    return {
        "model": {"config": folder},
        "data": {"train": folder / "row.jsonl", "max_length": ROW, "cache_dir": folder / "cache"},
        "train": {"global_batch_size": ROWS_A_STEP, "steps": 10_000},
    }


def peak_of_a_step(job: Job, plan: Plan, world: World) -> int:
    """A first update creates the optimizer state. The step then has two micro-batches, so that gradients accumulate."""
    rows = [Row(np.ones(ROW, dtype=int), np.ones(ROW, dtype=int))] * max(1, plan.layout.micro_tokens // ROW)
    expert_ranks = plan.layout.expert_parallel or 1
    even = [len(rows) * ROW * job.stats.experts_chosen // expert_ranks] * expert_ranks
    dist.init_process_group("fake", rank=0, world_size=world.size, store=FakeStore())
    job.lazy_model.base = fake.ValuelessWeights(job.lazy_model.shapes)
    with (
        mock.patch.object(attention, "_window_of", fake.window_on_the_host),
        mock.patch.object(expert_parallel, "message_sizes", lambda *_: [even, even]),
        mock.patch.object(LazyModel, "fill_buffers", lambda self, _: fake.make_buffers_fake(self.model)),
        mock.patch.object(ParallelDims, "mesh", fake.on_the_host(ParallelDims.mesh)),
        mock.patch.object(FsdpEngine, "start"),  # its dummy step reads the gradient norm
        mock.patch.object(dist.ProcessGroup, "set_timeout"),
        mock.patch("torch.utils.weakref", getweakrefs=lambda _: []),  # a fake tensor's own would forbid `set_value`
        mock.patch.dict(linear_cross_entropy.CHUNK_LOGITS, cpu=linear_cross_entropy.CHUNK_LOGITS["cuda"]),
        mock.patch.object(linear_cross_entropy, "_gap", lambda *_: 0),
        FakeTensorMode(allow_non_fake_inputs=True),
        LiveBytes() as live,
    ):
        engine, loader = build(job, plan, world)
        batch = loader.collate(rows)
        for micro_batches in (0, 2):
            for index in range(micro_batches):
                engine.accumulate(batch, None, 1.0, last=index == micro_batches - 1)
            engine.gradient_norm()
            engine.optimizer.step()
            engine.clear_gradients()
    dist.destroy_process_group()
    return live.peak


def balancing(ranks: int) -> tuple[float, float]:
    """Seconds to balance a step of chats across the ranks, and the busiest rank's work over the mean."""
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
        found, (seconds, busiest) = simulate(ranks, args.layers, args.overrides), balancing(ranks)
        print(f"{ranks} ranks: {found['layout']}")
        print(
            f"  tensors at the peak: {found['counted']:.1f} GiB counted, {found['planned']:.1f} planned; "
            f"{found['sent']:.0f} GiB sent a step"
        )
        print(
            f"  balancing {ROWS_A_STEP:,} rows: {seconds * 1000:.1f} ms; the busiest rank has {busiest:.4f} "
            "of the mean work"
        )


if __name__ == "__main__":
    main()
