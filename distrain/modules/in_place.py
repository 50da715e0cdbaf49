"""Changes one parameter or module in place, so that names, ties and hooks stay as they are."""

import functools
from typing import Any

import torch
from torch import nn


def set_value(parameter: nn.Parameter, value: torch.Tensor) -> None:
    """Change a parameter's device, dtype or shape and keep its identity, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(value, requires_grad=parameter.requires_grad))


def extend(module: Any, mixin: type) -> None:
    """Make one module an instance of a subclass, as `fully_shard` does: parameter names and hooks stay as they are."""
    module.__class__ = _subclass(module.__class__, mixin)


@functools.cache
def _subclass(cls: type, mixin: type) -> type:
    return type(cls.__name__, (mixin, cls), {})
