"""A view of a model for one call of the sampler: the same modules and weights, without what only training needs.

A decoding step has few tokens, so its time goes to what happens once for each module: an engine's hooks, a cast, a
dequantization, an adapter's Python. The view does that once a call. The model itself is left as it is.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from distrain.kernels import onednn
from distrain.modules.layers import linear_layers
from distrain.modules.moe import expert_matrices, is_fused, moe_blocks

_TRAINING_HOOKS = ("deepspeed.", "torch.distributed.", "distrain.engines.", "distrain.kernels.working_weights")

Linear = Callable[[torch.Tensor], torch.Tensor]


def inference_model(
    model: Any, dtype: torch.dtype, working_weights: Mapping[torch.Tensor, torch.Tensor], *, copies: bool
) -> Any:
    """The weights must be whole. With `copies`, it may hold another copy of each matrix, in `dtype`."""
    view = _view(model, {})
    linears = [*linear_layers(view).values(), view.get_output_embeddings()]
    matrices: list[tuple[Any, str]] = [(layer, "weight") for layer in linears if isinstance(layer, nn.Module)]
    matrices += [
        (b.experts, name) for b in moe_blocks(view) if is_fused(b.experts) for name in expert_matrices(b.experts)
    ]
    for module, name in matrices:
        if (master := module._parameters.get(name)) is not None:
            module._parameters[name] = working_weights.get(master, master)
    adapted = {module: base for module in view.modules() if (base := _base_of_plain_lora(module))}
    packs = copies and next(view.parameters()).is_cpu and onednn.has_dtype(dtype)
    packed = {layer for layer in linears if packs and onednn.suits(layer)}
    packed -= {factor for module in adapted for factor in _factors(module)}
    for module, name in matrices:
        if copies and module not in packed:
            _keep(module, name, dtype)
    for module, base in adapted.items():
        if base in packed and dtype == torch.float32:  # in half precision, merging would round a small update away
            vars(module)["forward"] = onednn.packed_linear(_merged(module), base.bias)
            packed.remove(base)
        else:
            vars(module)["forward"] = _with_low_rank(module, dtype)
    for layer in packed:
        vars(layer)["forward"] = onednn.packed_linear(layer.weight.to(dtype), layer.bias)
    return view


def _view(module: Any, views: dict[nn.Module, Any]) -> Any:
    """`copy.copy` would not do: the class of a module under FSDP constructs a new one."""
    if module is not None and module not in views:
        view = views[module] = object.__new__(type(module))
        vars(view).update(vars(module), _parameters=dict(module._parameters.items()), _buffers=dict(module._buffers))
        vars(view)["_modules"] = {name: _view(child, views) for name, child in module._modules.items()}
        for name, value in vars(module).items():
            if type(value) is list and value and all(isinstance(each, nn.Module) for each in value):
                vars(view)[name] = [_view(each, views) for each in value]
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, kind).items()
            vars(view)[kind] = OrderedDict((key, hook) for key, hook in hooks if not _is_for_training(hook))
    return views.get(module)


def _is_for_training(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").startswith(_TRAINING_HOOKS)


def _keep(module: Any, name: str, dtype: torch.dtype) -> None:
    """Dequantizes or casts a matrix once."""
    if name in getattr(module, "parametrizations", ()):
        module.parametrizations[name] = _Dequantized(getattr(module, name))
    elif module._parameters.get(name) is not None:
        module._parameters[name] = module._parameters[name].detach().to(dtype)


class _Dequantized(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self) -> torch.Tensor:
        return self.weight


def _base_of_plain_lora(module: Any) -> Any:
    """The linear layer of one of PEFT's LoRA layers, unless that is a variant such as DoRA."""
    is_plain = getattr(module, "lora_variant", None) == {} and not (module.disable_adapters or module.merged)
    if (
        is_plain
        and onednn.is_plain_linear(module.base_layer)
        and len(module.lora_B) == 1
        and _factors(module)[1].bias is None
    ):
        return module.base_layer
    return None


def _factors(module: Any) -> tuple[Any, Any]:
    return *module.lora_A.values(), *module.lora_B.values()


def _merged(module: Any) -> torch.Tensor:
    (down, up), (scale,) = _factors(module), module.scaling.values()
    return torch.addmm(module.base_layer.weight, up.weight, down.weight, alpha=scale)


def _with_low_rank(module: Any, dtype: torch.dtype) -> Linear:
    base, (scale,) = module.base_layer, module.scaling.values()
    down, up = (factor.weight.detach().to(dtype) for factor in _factors(module))
    up_rF = up.T

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        outputs = base.forward(inputs)
        narrow = F.linear(inputs, down).flatten(0, -2)
        outputs.view(len(narrow), -1).addmm_(narrow, up_rF, alpha=scale)
        return outputs

    return forward
