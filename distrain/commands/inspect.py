"""Loads a recipe's model in one process and runs forward and backward once, to show what trains."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from distrain.commands.autograd_graph import write_graph
from distrain.engines.layout import for_one_process
from distrain.models.lazy_model import LazyModel
from distrain.recipe import Recipe
from distrain.recipe.stages import at_step
from distrain.runtime import hardware
from distrain.runtime.world import World
from distrain.training.setup import Job, build, plan, prepare
from distrain.training.summary import opening_lines, setup_of

_TRIAL_ROWS = 4


def inspect_recipe(recipe: Recipe, graph: Path | None) -> list[str]:
    world = World(hardware.default_device())
    job = prepare(for_one_process(recipe), world)
    planned = plan(job, world)
    built = build(job, planned, world)
    engine, loader = built.engine, built.loader
    lazy_model, rows = job.lazy_model, job.corpus.train
    batch = loader.load(rows, rows.pick(0, min(_TRIAL_ROWS, at_step(recipe.train.global_batch_size, 1))))
    for index, micro_batch in enumerate(loader.micro_batches(batch)):
        loss = engine.objective(micro_batch, batch.counts)
        if graph and index == 0:
            write_graph(loss, lazy_model.trainable, graph)
        loss.backward()
    return [
        *opening_lines(job, planned, setup_of(job, planned, engine)),
        "",
        *_by_dtype(lazy_model),
        f"{job.stats.all.trainable / job.stats.all.count:.2%} of the parameters are trainable",
        "",
        *_group_lines(job),
        "",
        *_gradient_lines(lazy_model.trainable),
        *([f"The autograd graph is in {graph}"] if graph else []),
    ]


def _by_dtype(lazy_model: LazyModel) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for name, tensor in lazy_model.tensors.items():
        if isinstance(tensor, torch.nn.Parameter):
            dtype = (
                lazy_model.quantization if name in lazy_model.quantized else str(tensor.dtype).removeprefix("torch.")
            )
            kind = (str(dtype), "trainable" if tensor.requires_grad else "frozen")
            counts[kind] += lazy_model.shapes[name].numel()
            sizes[kind] += tensor.nbytes
    rows = [
        f"{dtype:10}{role:10}{count:16,}{sizes[dtype, role] / 2**20:12,.1f}"
        for (dtype, role), count in counts.most_common()
    ]
    return [f"{'dtype':20}{'parameters':>16}{'MiB':>12}", *rows]


def _group_lines(job: Job) -> list[str]:
    lines = [f"{'parameter group':32}{'parameters':>16}{'peak lr':>10}{'weight decay':>14}"]
    for group in job.groups:
        label = ", ".join(group.match) or ("the rest" if job.recipe.optim.groups else "all")
        count, lr = (
            sum(job.lazy_model.shapes[name].numel() for name in group.names),
            group.lr_scale * job.recipe.optim.lr,
        )
        lines.append(f"{label:32}{count:16,}{lr:10.3g}{group.weight_decay:14g}  such as {group.names[0]}")
    return lines + [f"frozen: {name}" for name in _folded(sorted(job.lazy_model.frozen_by_recipe))]


def _gradient_lines(trainable: Mapping[str, torch.Tensor]) -> list[str]:
    missing = [name for name, tensor in trainable.items() if tensor.grad is None]
    zero = [name for name, tensor in trainable.items() if tensor.grad is not None and not tensor.grad.any()]
    waiting = [name for name in zero if ".lora_A." in name]
    reached = len(trainable) - len(missing)
    lines = [f"In one trial step, {reached} of {len(trainable)} trainable tensors got a gradient."]
    lines += [f"  no gradient: {name}" for name in _folded(missing)]
    lines += [f"  a gradient of zero: {name}" for name in _folded(name for name in zero if name not in waiting)]
    if waiting:
        lines.append(f"  {len(waiting)} lora_A tensors have a zero gradient, which is expected while lora_B is zero.")
    return lines


def _folded(names: Iterable[str]) -> list[str]:
    """Names that differ only in their numbers stand once."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
    return [group[0] + (f" and {len(group) - 1} more like it" if len(group) > 1 else "") for group in groups.values()]
