"""Finds the MoE blocks of any architecture: routers, and routed and shared experts."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")


@dataclass(frozen=True)
class MoeBlock:
    """One layer's mixture of experts: its router, routed experts and shared experts."""

    name: str
    block: nn.Module
    router: nn.Module
    experts: nn.Module | None
    shared: tuple[nn.Module, ...]

    @property
    def bias(self) -> Any:
        """The buffer that steers the choice of experts, where the architecture has one."""
        found = (buffer for name, buffer in self.block.named_buffers() if name.rpartition(".")[2] in ROUTER_BIASES)
        return next(found, None)


def moe_blocks(model: nn.Module) -> list[MoeBlock]:
    blocks: list[MoeBlock] = []
    for name, block in model.named_modules():
        children = dict(block.named_children())
        router = next((child for key, child in children.items() if _is_router(key, child, children)), None)
        if router is not None and not any(block in found.router.modules() for found in blocks[-1:]):
            shared = tuple(
                child for key, child in children.items() if key.startswith("shared") and any(child.children())
            )
            blocks.append(MoeBlock(name, block, router, _unwrapped(children.get("experts")), shared))
    return blocks


def _is_router(name: str, module: nn.Module, siblings: dict[str, nn.Module]) -> bool:
    named_so = name == "router" or (name == "gate" and "experts" in siblings)
    return named_so or (
        bool(re.search(r"Router$|TopKGating$", type(module).__name__)) and any(True for _ in module.parameters())
    )


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def is_fused(experts: nn.Module | None) -> bool:
    """Whether the experts are stacked tensors that run through the experts registry of transformers."""
    return hasattr(experts, "is_transposed") and hasattr(experts, "_apply_gate")


def fused_experts(model: nn.Module) -> list[Any]:
    """The modules that hold stacked experts, without the wrappers of any adapter."""
    return [module for module in model.modules() if "is_transposed" in vars(module) and is_fused(module)]


def expert_matrices(experts: Any) -> tuple[str, str]:
    return ("gate_up_proj" if experts.has_gate else "up_proj"), "down_proj"


def experts_chosen(config: Any) -> int | None:
    text = config.get_text_config()
    keys = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k", "top_k")
    found = (getattr(holder, key, None) for holder in (text, getattr(text, "ffn_config", None)) for key in keys)
    return next((count for count in found if isinstance(count, int)), None)
