"""Checks `distrain plan` against the real engine, which takes a step as one rank of many on tensors without values.

    python -m benchmarks.simulate                                       every shape in full, with LoRA and with QLoRA
    python -m benchmarks.simulate Qwen3-30B-A3B full --ranks 1024       some of them; key=value changes the recipe

The process group and the tensors are PyTorch's fake ones, and the GPU may be the emulated one. It counts the bytes of
the GPU's live tensors in the largest micro-batch, and shares no code with the planner's own measurement. Routing is
taken to be even, and layers are not compiled. It fails if a plan is more than 10% off.
"""

import argparse
import json
import sys
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import SHAPES
from distrain import load_recipe
from distrain.checkpoint.format import Progress
from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.data.row import Row
from distrain.engines.layout import Layout
from distrain.kernels import registry
from distrain.kernels.base import KernelConfig
from distrain.runtime.gpus import known_gpu
from distrain.runtime.hardware import GIB
from distrain.runtime.parallel import ParallelDims
from distrain.runtime.world import World
from distrain.training.batch_loader import RankBatch
from distrain.training.setup import Job, Plan, build, plan_with
from distrain.training.train_module import TrainModule
from tests import emulator
from tests.support import fake

TOLERANCE = 0.1
_LORA = ["model.lora.rank=16", "model.lora.dropout=0.05"]
METHODS = {"full": [], "LoRA": _LORA, "QLoRA": [*_LORA, "model.quantize=nf4"]}
# H100s. The other cases have one.
RANKS = {(shape, "full"): 8 for shape in SHAPES} | {("Llama-70B", "full"): 64, ("Llama-70B", "LoRA"): 8}


@dataclass(frozen=True)
class Comparison:
    """The GiB of tensors at the peak, without what `plan` adds for the runtime."""

    layout: Layout
    planned: float
    counted: float
    at_rest: float  # of that, the weights, gradients and optimizer state

    @property
    def error(self) -> float:
        return self.planned / self.counted - 1


class LiveBytes(TorchDispatchMode):
    """The bytes in the GPU's live storages, and their peak. torch's MemTracker takes minutes here."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # by a storage's id
        self.now = self.peak = 0
        # FSDP frees and refills the storage of a gathered weight in place, which is no operation.
        self._resizable: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on the local tensors
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # most calls only ask for that
            return args[0].fake_device
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((result, (kwargs or {}).get("out"))):
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                self._count(storage := tensor.untyped_storage())
                if func is torch.ops.aten.empty.memory_format:
                    self._resizable[id(storage)] = storage
        if self.now > self.peak:
            self.peak = max(self.peak, self.recount())
        return result

    def recount(self) -> int:
        for storage in list(self._resizable.values()):
            self._count(storage)
        return self.now

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        change, self.sizes[key] = storage.nbytes() - self.sizes.get(key, 0), storage.nbytes()
        self.now += change

    def _forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


class _OneOfMany(World):
    """A rank whose peers all do as it does."""

    def exchange(self, numbers: Sequence[int]) -> np.ndarray:
        return np.tile(numbers, (self.size, 1))

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        return [value] * self.size


class _FakeDims(ParallelDims):
    def _set_timeout(self, mesh: DeviceMesh, timeout: timedelta) -> None:
        """A fake process group has none."""


class _FakeLayout(Layout):
    def parallel_dims(self, ranks: int, rank: int = 0) -> ParallelDims:
        return _FakeDims(**vars(super().parallel_dims(ranks, rank)))

    def for_a_teacher(self) -> Layout:
        return _FakeLayout(**vars(super().for_a_teacher()))


def simulate(config: dict[str, Any], ranks: int, overrides: list[str]) -> Comparison:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        length = 1024 if config["model_type"] == "qwen3_5_text" else 4096  # its layers loop over a row, which is slow
        keys = {
            "model": {"path": folder},
            "data": {"train": "none.jsonl", "max_length": length},
            "train": {"global_batch_size": 16 * ranks, "steps": 1000},
            "layout": {"compile": False},
        }
        recipe = load_recipe(keys, overrides)
        job = assumed_job(recipe, machine_for(recipe, ranks, card=known_gpu("H100")))
    plan = plan_with(job, _kernels_on_a_gpu(job))
    if plan.layout.suits_working_weights:
        plan = replace(plan, kernels=plan.kernels.with_kernel(registry.WORKING_WEIGHTS))
    if job.teacher:
        plan = replace(plan, teacher_kernels=_kernels_on_a_gpu(job.teacher))
    planned = sum(plan.memory.values()) - plan.memory["runtime"]
    return Comparison(plan.layout, planned / GIB, *(size / GIB for size in bytes_of_a_step(job, plan)))


def _kernels_on_a_gpu(job: Job) -> KernelConfig:
    kernels = expected_kernels(job)
    return kernels.with_kernel(registry.GROUPED_MM) if kernels.has("experts") else kernels


def bytes_of_a_step(job: Job, plan: Plan) -> tuple[int, int]:
    """At the peak and before it, in a step that has already accumulated gradients and has an optimizer state."""
    ranks, split = job.machine.ranks, plan.layout.context_parallel or 1
    world = _OneOfMany(torch.device("cuda", 0), 0, ranks, min(ranks, 8))
    length, gpu = job.corpus.max_length, fake.ValuelessGpu()
    for each in filter(None, (job, job.teacher)):
        gpu.give_weights(each.lazy_model)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with gpu, LiveBytes() as live:
        module = build(job, replace(plan, layout=_FakeLayout(**vars(plan.layout))), world)
        if not module.engine.optimizer.state:  # a single process starts without a dummy step
            _step(module, 1, 2)
        for parameter in job.lazy_model.model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        live.peak = at_rest = live.recount()
        _step(module, max(1, split * plan.layout.micro_tokens // length), length)
    dist.destroy_process_group()
    return live.peak, at_rest


def _step(module: TrainModule, count: int, length: int) -> None:
    """With one micro-batch of `count` rows."""
    rows = [Row(np.ones(length, dtype=int), np.ones(length, dtype=int))] * count
    counts = {"tokens": count * length, **module.loader.count(rows)}
    module.step(RankBatch([rows], counts, flops=0), 1e-3, Progress())


def layout_words(layout: Layout) -> str:
    words = {
        layout.engine: True,
        f"HSDP {layout.shard_ranks}": layout.shard_ranks,
        f"EP {layout.expert_parallel}": layout.expert_parallel,
        f"CP {layout.context_parallel}": layout.context_parallel,
        f"{layout.micro_tokens:,} tokens": True,
        "selectively " * (layout.recompute == "selective") + "checkpointed": layout.recompute,
        "tiled": layout.tile_tokens,
        "inputs offloaded": layout.offload_activations,
    }
    return ", ".join(word for word, applies in words.items() if applies)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help=f"key=value, or one of {', '.join(SHAPES | METHODS)}")
    parser.add_argument("--ranks", type=int, help="default: enough for each case")
    parser.add_argument("--layers", type=int, help="fewer take less time")
    args = parser.parse_intermixed_args()
    emulator.restart_unless_on_a_gpu()
    overrides = [word for word in args.words if word not in SHAPES | METHODS]
    shapes, methods = ([name for name in names if name in args.words] or names for names in (SHAPES, METHODS))
    print("| shape | method | GPUs | layout | GiB planned | GiB counted | difference |\n" + "| --- " * 7 + "|")
    errors = []
    for shape in shapes:
        config = SHAPES[shape] | ({"num_hidden_layers": args.layers} if args.layers else {})
        for method in methods:
            ranks = args.ranks or RANKS.get((shape, method), 1)
            found = simulate(config, ranks, [*METHODS[method], *overrides])
            sizes = f"{found.planned:.1f} | {found.counted:.1f} | {found.error:+.1%}"
            print(f"| {shape} | {method} | {ranks} | {layout_words(found.layout)} | {sizes} |", flush=True)
            errors.append(abs(found.error))
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
