"""Makes the recipe's optimizer, and lists its state."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distrain.optim.muon import Muon, MuonMatrices
from distrain.recipe import OptimConfig

# Bytes of state for each trained weight.
STATE_BYTES = {"adamw": 8, "adamw_8bit": 2.1, "paged_adamw_32bit": 8, "muon": 4, "sgd": 0}


def is_decayed(name: str, shape: torch.Size) -> bool:
    return len(shape) >= 2 and not name.endswith("bias") and "norm" not in name.split(".")[-2:][0].lower()


def parameter_groups(
    optim: OptimConfig, tensors: Mapping[str, torch.Tensor], shapes: Mapping[str, torch.Size]
) -> list[dict[str, Any]]:
    decayed = [tensor for name, tensor in tensors.items() if is_decayed(name, shapes[name])]
    others = [tensor for name, tensor in tensors.items() if not is_decayed(name, shapes[name])]
    groups = [{"params": decayed, "weight_decay": optim.weight_decay}, {"params": others, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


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
