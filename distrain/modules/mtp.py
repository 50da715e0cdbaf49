"""Multi-token prediction (MTP) layers, which the causal LM classes of transformers leave out.

They are built as its `MtpModel` builds them for speculative decoding, and become the model's `mtp`. There they count
among its decoder layers, so engines and kernels treat them as any other. The model's own `forward` never calls them.
"""

import re
from typing import Any

import torch
from torch import nn

from distrain.errors import UserError

MTP = "mtp"
_TENSOR = re.compile(rf"(base_model\.model\.)?{MTP}\.\d+\.")


class MtpLayer(nn.Module):
    """One depth of MTP: it joins a position's hidden state with a later token, to predict the token after that."""

    def __init__(self, config: Any, block_class: type, norm_class: type, index: int) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.enorm = norm_class(width, eps=config.rms_norm_eps)
        self.hnorm = norm_class(width, eps=config.rms_norm_eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.mtp_block = block_class(config, index)
        self.post_norm = norm_class(width, eps=config.rms_norm_eps)

    def forward(self, hidden_BLD: torch.Tensor, embedded_BLD: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        """`kwargs` are a decoder layer's: its mask and positions."""
        joined_BLD = self.eh_proj(torch.cat([self.enorm(embedded_BLD), self.hnorm(hidden_BLD)], dim=-1))
        return self.post_norm(self.mtp_block(joined_BLD.to(embedded_BLD.dtype), **kwargs))


class _MtpLayers(nn.ModuleList):
    """The layers by depth. Its class tells it from a module of the same name in a user's model."""


def add_mtp_layers(model: Any) -> None:
    """As many as the model's config declares. A class with an `mtp` of its own keeps that."""
    if hasattr(model, MTP):
        return
    try:
        decoder, config = model.get_decoder(), model.config.get_mtp_config()
        classes = type(decoder.layers[-1]), type(decoder.norm)
        layers = [MtpLayer(config, *classes, index) for index in range(config.num_hidden_layers)]
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise unsupported(type(model), str(error)) from error
    model.add_module(MTP, _MtpLayers(layers).float())


def unsupported(model_class: type, reason: str) -> UserError:
    return UserError(
        f"objective.mtp_weight needs multi-token prediction layers in the form of DeepSeek-V3's, and "
        f"{model_class.__name__} cannot have those: {reason.rstrip('.')}. Remove it."
    )


def mtp_layers(model: nn.Module) -> list[Any]:
    layers = getattr(model, MTP, None)
    return list(layers) if isinstance(layers, _MtpLayers) else []


def is_mtp(name: str) -> bool:
    """Whether a tensor, by its name in the model or in an adapter, lies in an MTP layer."""
    return bool(_TENSOR.match(name))
