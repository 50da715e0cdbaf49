"""An attention mask on a GPU whose values the host knows too, so that testing it costs no host sync.

transformers asks of a mask whether it is all ones, in each forward pass, to skip work where nothing is padded.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_READS = {"__bool__", "__int__", "item", "tolist"}
_STEPS_OF_A_TEST = {"to", "bool", "__getitem__", "__invert__", "eq", "__eq__", "ne", "__ne__", "sum", "all", "any"}


def with_host_values(on_device: torch.Tensor, on_host: torch.Tensor) -> torch.Tensor:
    """`on_device`, and the same values on the host."""
    if on_device.is_cpu or type(on_device) is not torch.Tensor:  # a fake tensor has no values to wait for
        return on_device
    tensor = on_device.as_subclass(_KnownOnHost)
    tensor.on_device, tensor.on_host = on_device, on_host
    return tensor


class _KnownOnHost(torch.Tensor):
    """The steps of a test run on both copies, and its answer comes from the host's. All else gives a plain tensor."""

    on_device: torch.Tensor
    on_host: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _READS:
            return func(args[0].on_host)
        plain_args, plain_kwargs = tree_map_only(cls, lambda tensor: tensor.on_device, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if name not in _STEPS_OF_A_TEST or not args or not isinstance(args[0], cls):
            return result
        if any(map(torch.is_tensor, tree_leaves((args[1:], kwargs)))):
            return result
        on_host = args[0].on_host.to(result.dtype) if name == "to" else func(args[0].on_host, *args[1:], **kwargs)
        return with_host_values(result, on_host)
