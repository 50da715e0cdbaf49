"""Makes the recipe's optimizer, and lists its state."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distrain.errors import UserError
from distrain.modules import patterns
from distrain.optim.muon import Muon, MuonMatrices
from distrain.recipe import OptimConfig

# Bytes of state for each trained weight.
STATE_BYTES = {"adamw": 8, "adamw_8bit": 2.1, "paged_adamw_32bit": 8, "muon": 4, "sgd": 0}


def is_decayed(name: str, shape: torch.Size) -> bool:
    return len(shape) >= 2 and not name.endswith("bias") and "norm" not in name.split(".")[-2:][0].lower()


@dataclass(frozen=True)
class Group:
    """Trained tensors with one learning rate and one weight decay."""

    match: tuple[str, ...]  # empty for those in none of `optim.groups`
    names: list[str]
    lr_scale: float
    weight_decay: float


def assign_groups(
    optim: OptimConfig, aliases: Mapping[str, Sequence[str]], shapes: Mapping[str, torch.Size]
) -> list[Group]:
    """`aliases` has each trained tensor's names. A tensor goes to the first of `optim.groups` that matches it."""
    groups, left = [], list(aliases)
    for index, wanted in enumerate([*optim.groups, None]):
        matched = patterns.select_tensors(wanted.match, aliases, f"optim.groups.{index}.match") if wanted else aliases
        names, left = [name for name in left if name in matched], [name for name in left if name not in matched]
        if wanted and not names:
            raise UserError(f"optim.groups.{index} matches only weights of an earlier group. Move it up, or remove it.")
        match, scale = (wanted.match, wanted.lr_scale) if wanted else ((), 1.0)
        if wanted and wanted.weight_decay is not None:
            groups.append(Group(match, names, scale, wanted.weight_decay))
            continue
        for decays, decay in ((True, optim.weight_decay), (False, 0.0)):
            groups.append(Group(match, [n for n in names if is_decayed(n, shapes[n]) == decays], scale, decay))
    return [group for group in groups if group.names]


def parameter_groups(groups: Sequence[Group], tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
    """As a torch optimizer takes them."""
    return [
        {"params": [tensors[name] for name in each.names], "weight_decay": each.weight_decay, "lr_scale": each.lr_scale}
        for each in groups
    ]


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def build_optimizer(
    optim: OptimConfig, groups: list[dict[str, Any]], matrices: MuonMatrices | None = None
) -> torch.optim.Optimizer:
    if optim.name == "sgd":
        return torch.optim.SGD(groups, lr=optim.lr)
    adam: dict[str, Any] = {"lr": optim.lr, "betas": optim.betas, "eps": optim.eps}
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, **adam, fused=True)
    if optim.name == "muon":
        assert matrices
        return Muon(groups, matrices, **adam)
    from bitsandbytes import optim as bnb

    warnings.filterwarnings("ignore", "Paged optimizers are not supported")  # the summary says so, once

    return (bnb.AdamW8bit if optim.name == "adamw_8bit" else bnb.PagedAdamW32bit)(groups, **adam)


def state_tensors(state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """One parameter's state, but for its count of updates, which is the same for all and is stored once."""
    return ((key, value) for key, value in state.items() if key != "step" and isinstance(value, torch.Tensor))


def set_update_count(optimizer: torch.optim.Optimizer, updates: int) -> None:
    for state in optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"].fill_(updates)
        elif "step" in state:
            state["step"] = updates
