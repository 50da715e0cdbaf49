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
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from bitsandbytes import functional as bnb
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import SHAPES
from distrain import load_recipe
from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.data.row import Row
from distrain.engines import ddp, expert_parallel
from distrain.engines.base import Engine
from distrain.engines.layout import Layout
from distrain.kernels import linear_cross_entropy, registry, tiling
from distrain.kernels.base import KernelConfig
from distrain.kernels.experts import TokenPermutation
from distrain.models.lazy_model import LazyModel
from distrain.runtime.gpus import known_gpu
from distrain.runtime.hardware import GIB
from distrain.runtime.parallel import ParallelDims
from distrain.runtime.world import World
from distrain.training.batch_loader import BatchLoader
from distrain.training.setup import Job, Plan, build, plan_with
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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operations on the local tensors
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # most calls only ask for that
            return args[0].fake_device
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.is_cuda:
                self._count(tensor.untyped_storage())
        return result

    def seeing_resizes(self) -> Any:
        """FSDP frees and refills a layer's storage in place, which is no operation."""
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._count(storage)

        return mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count)

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        change, self.sizes[key] = storage.nbytes() - self.sizes.get(key, 0), storage.nbytes()
        self.now += change
        self.peak = max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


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
    length = job.corpus.max_length
    row = Row(np.ones(length, dtype=int), np.ones(length, dtype=int))
    rows = [row] * max(1, split * plan.layout.micro_tokens // length)
    for model in (each.lazy_model for each in (job, job.teacher) if each):
        model.base = fake.ValuelessWeights({name: model.shapes[name] for name in model.stock_names})
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with _without_values(), FakeTensorMode(allow_non_fake_inputs=True), LiveBytes() as live, live.seeing_resizes():
        built = build(job, plan, World(torch.device("cuda", 0), 0, ranks, min(ranks, 8)))
        engine, loader = built.engine, built.loader
        _update(engine)
        for parameter in job.lazy_model.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        at_rest, batch = live.now, loader.collate(rows)
        live.peak = at_rest
        engine.accumulate(batch, None, 1.0, last=True)
        _update(engine)
    dist.destroy_process_group()
    return live.peak, at_rest


def _update(engine: Any) -> None:
    """Without reading the gradient norm."""
    engine.gradient_norm()
    engine.optimizer.step()
    engine.clear_gradients()


def _without_values() -> ExitStack:
    """Keeps from the fake tensors and the fake process group what needs values."""
    stack = ExitStack()
    for patch in (
        mock.patch.object(linear_cross_entropy, "_gap", lambda *_: 0),
        mock.patch.object(LazyModel, "fill_buffers", fake.fill_buffers),
        mock.patch.object(ParallelDims, "mesh", fake.on_the_host(ParallelDims.mesh)),
        mock.patch.object(BatchLoader, "collate", fake.on_the_host(BatchLoader.collate)),
        mock.patch.object(tiling, "most_among", lambda _, count, __: count),
        mock.patch.object(Engine, "start"),  # its dummy step reads the gradient norm
        mock.patch.object(ddp, "DistributedDataParallel", lambda *_, **__: None),  # its buckets are the gradients
        _even_routing(),
        mock.patch.object(dist.ProcessGroup, "set_timeout"),
        mock.patch("torch.utils.weakref", getweakrefs=lambda _: []),  # a fake tensor's own would forbid `set_value`
        mock.patch.dict(bnb.name2qmap, dynamic=bnb.create_dynamic_map()),  # making it reads values
    ):
        stack.enter_context(patch)  # type: ignore[arg-type]
    return stack


def _even_routing() -> Any:
    choices = []

    def permutation(chosen_TK: torch.Tensor) -> TokenPermutation:
        choices.append(chosen_TK.numel())
        return TokenPermutation(chosen_TK)

    def sizes(_: Any, __: Any, ranks: int) -> list[list[int]]:
        return [[(choices[-1] + rank) // ranks for rank in range(ranks)]] * 2

    return mock.patch.multiple(expert_parallel, TokenPermutation=permutation, message_sizes=sizes)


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
