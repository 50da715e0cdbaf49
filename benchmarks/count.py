"""Counts what one training step does on a GPU, which may be the emulated one: bytes moved and graph breaks.

    python -m benchmarks.count [CASE ...] [key=value ...]

It runs the real loop, in one process and in bf16, on PyTorch's fake tensors. Bytes are those that each operation
other than a matmul or attention reads and writes, uncompiled. The compiler fuses most of the activations' share.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.jobs import GPU_JOBS
from distrain import load_recipe
from distrain.checkpoint.format import Progress
from distrain.data import micro_batch
from distrain.kernels import compilation
from distrain.planner.peak_memory import Machine
from distrain.runtime.hardware import GIB
from distrain.runtime.world import World
from distrain.training.loop import training_steps
from distrain.training.setup import build, plan_with, prepare
from distrain.training.sources import CorpusSource
from tests import emulator
from tests.support import fake

ROW = 2048
_DENSE, _MOE = GPU_JOBS["dense-1b"].model, GPU_JOBS["moe-3b"].model
CASES: dict[str, tuple[Any, list[str]]] = {
    "dense": (_DENSE, ["train.global_batch_size=8"]),
    "dense-64k": (_DENSE, ["train.global_batch_size=32"]),
    "moe-64k": (_MOE, ["train.global_batch_size=32", "layout.micro_tokens=8192"]),
    "lora": (_DENSE, ["train.global_batch_size=8", "model.lora.rank=16"]),
    "qlora": (_DENSE, ["train.global_batch_size=8", "model.lora.rank=16", "model.quantize=nf4"]),
}

_NOT_COUNTED = ("mm", "attn", "attention", "empty", "_unsafe_view", "device")
_READS_NOTHING = ("zeros", "ones", "full", "zero_", "fill_")
_READS_WHAT_IT_WRITES = ("embedding", "index_select", "index", "gather")


class BytesMoved(TorchDispatchMode):
    """The bytes that operations read and write, by operation and by whether it works on tensors of a weight's shape."""

    def __init__(self, weight_shapes: set[Any]) -> None:
        super().__init__()
        self.weight_shapes, self.bytes = weight_shapes, Counter[tuple[str, str]]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if func.is_view or any(part in name for part in _NOT_COUNTED):
            return result
        read, written = _tensors((args, kwargs)), _tensors(args[0] if result is None else result)
        if name == "_fused_adamw_":  # the gradients are written back only if it has scaled them
            written += _tensors([args[2:4], args[1] if kwargs.get("grad_scale") is not None else []])
        elif name.endswith("copy_"):
            read = _tensors(args[1])
        elif name in _READS_WHAT_IT_WRITES:
            read = written
        elif any(part in name for part in _READS_NOTHING):
            read = []
        on_weights = any(_is_weight(tensor, self.weight_shapes) for tensor in read + written)
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in read + written)
        self.bytes["weights" if on_weights else "activations", name] += moved
        return result

    def total(self, kind: str) -> int:
        return sum(moved for (of_kind, _), moved in self.bytes.items() if of_kind == kind)


def _tensors(values: Any) -> list[torch.Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}.values())


def _is_weight(tensor: torch.Tensor, shapes: set[Any]) -> bool:
    return tuple(sorted(tensor.shape)) in shapes or (tensor.ndim == 1 and len(tensor) in shapes)


@contextmanager
def fake_run(config: dict[str, Any], overrides: list[str], row: int = ROW) -> Iterator[tuple[Any, Any, Any]]:
    """The job and the train module of a run whose weights are fake tensors, and the mode in which it takes steps."""
    world, gpu = World(torch.device("cuda", 0)), fake.ValuelessGpu()
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(_recipe(Path(folder), config, row), overrides)
        job = prepare(recipe, world, machine=Machine("cuda", 1, 1, 80 * GIB, "bf16"), with_weights=False)
        gpu.give_weights(job.lazy_model)
        plan = plan_with(job, fake.gpu_kernels(has_experts=job.stats.moe_layers > 0))
        with gpu:
            module = build(job, plan, world)
        yield job, module, gpu


def _recipe(folder: Path, config: dict[str, Any], row: int) -> dict[str, Any]:
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "row.jsonl").write_text(json.dumps({"input_ids": [1] * row}))
    return {
        "model": {"path": folder},
        "data": {"train": folder / "row.jsonl", "max_length": row, "cache_dir": folder / "cache"},
        "train": {"steps": 10},
        "layout": {"compile": False, "recompute": False},
    }


def count_step(job: Any, module: Any, gpu: fake.ValuelessGpu) -> BytesMoved:
    """Of the second step, as the first creates the optimizer's state."""
    shapes = [shape for shape in job.lazy_model.shapes.values() if len(shape) > 1]
    steps = training_steps(module, CorpusSource(job), job.schedule, Progress())
    with gpu:
        next(steps)
    in_any_view = {tuple(sorted(shape)) for shape in shapes} | {shape.numel() for shape in shapes}
    with gpu, BytesMoved(in_any_view) as moved:
        next(steps)
    return moved


def count_graphs(job: Any, engine: Any) -> tuple[int, int]:
    """The graphs that the compiler makes of all the layers, and its graph breaks."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compilation._compiled_forward.cache_clear()
    compilation.compile_layers(job.lazy_model.model)
    rows = [job.corpus.train.row(0)] * 3
    engine.objective(micro_batch.collate(rows, packed=True, device=engine.world.device))
    compilation._compiled_forward.cache_clear()
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="CASE or key=value", help=f"the cases are {', '.join(CASES)}")
    parser.add_argument("--operations", action="store_true", help="also list the operations on weights")
    args = parser.parse_args()
    emulator.restart_unless_on_a_gpu()
    overrides = [word for word in args.words if "=" in word]
    if any(word.startswith(("layout.kernels", "layout.engine", "layout.compile")) for word in overrides):
        parser.error("the engine and the kernels are fixed: DDP, with the variable-length and grouped kernels")
    print("| case | weights, gradients and optimizer, GB | activations, GB | graphs | graph breaks |")
    print("| --- " * 5 + "|")
    for case in [word for word in args.words if "=" not in word] or CASES:
        config, keys = CASES[case]
        with fake_run(config, [*keys, *overrides]) as (job, module, gpu):
            moved, (graphs, breaks) = count_step(job, module, gpu), count_graphs(job, module.engine)
        sizes = " | ".join(f"{moved.total(kind) / 1e9:.1f}" for kind in ("weights", "activations"))
        print(f"| `{case}` | {sizes} | {graphs} | {breaks} |", flush=True)
        for (kind, name), size in moved.bytes.most_common() if args.operations else ():
            if kind == "weights":
                print(f"    {name}: {size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
