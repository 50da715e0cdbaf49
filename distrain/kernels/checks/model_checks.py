"""Checks that a kernel suits an architecture: in fp32 it must give the stock model's logits.

No architecture is named here. Each check takes the kernels chosen so far, with the one to check as the last.
"""

from typing import Any

import torch
from torch import nn

from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.checks.trial import KernelTrial
from distrain.kernels.linear_cross_entropy import LogitTransform, intercepted


def check_logits(trial: KernelTrial, kernels: KernelConfig) -> None:
    trial.require_stock_logits(trial.logits(trial.rows[:1], kernels), rows=1)


def check_padding(trial: KernelTrial, kernels: KernelConfig) -> None:
    trial.require_stock_logits(trial.logits(trial.rows, kernels), rows=len(trial.rows))
    if trial.images:
        trial.images.check_rows(kernels)


def check_head(trial: KernelTrial, kernels: KernelConfig) -> None:
    layer = trial.model.get_output_embeddings()
    with intercepted(layer) as taken:
        trial.run(trial.rows[:1], kernels)
    (hidden_BLD,) = taken
    trial.require_stock_logits(kernels.setting("head").apply(layer(hidden_BLD))[0], rows=1)


def find_logit_transform(trial: KernelTrial, kernels: KernelConfig) -> LogitTransform:
    """Puts known logits in place of the head's. A tiny one shows the model's scale, and a huge one its soft-cap."""
    layer = trial.model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        raise Unsupported("its head is not a plain linear layer")
    if hasattr(trial.meta_model.get_output_embeddings(), "lora_A"):
        raise Unsupported("the head has an adapter")
    known = torch.tensor([2.0**-10, 2.0**24, -40.0, -3.0, 0.5, 7.0, 90.0], device=trial.device)

    def replace_logits(_: Any, __: Any, logits: torch.Tensor) -> torch.Tensor:
        return known[torch.arange(logits.shape[-1], device=trial.device) % len(known)].expand_as(logits).clone()

    with layer.register_forward_hook(replace_logits):
        seen = trial.logits(trial.rows[:1], kernels)[0, : len(known)]
    scale, huge = (seen[0] / known[0]).item(), seen[1].item()
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, huge if huge < scale * 2.0**23 else None)
    if not torch.allclose(transform.apply(known), seen, rtol=1e-4):
        raise Unsupported("it does more to its logits than to scale and soft-cap them")
    return transform


def short_rope_range(trial: KernelTrial) -> int | None:
    """The length up to which a row's rotary frequencies do not depend on the longest row beside it.

    None if no row of the run can be longer.
    """
    rope = getattr(trial.model.config.get_text_config(), "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings", 0)
    is_passed = trial.may_get_longer_rows or short < trial.max_length
    return short if rope.get("rope_type") == "longrope" and is_passed else None
