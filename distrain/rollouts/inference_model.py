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
_LEAST_TOKENS_TO_CAST = 4  # or to dequantize, once for a call
_LEAST_TOKENS_TO_PACK = 64  # on a CPU. For fewer, a second copy of all weights saves too little time

Linear = Callable[[torch.Tensor], torch.Tensor]


def inference_model(
    model: Any,
    dtype: torch.dtype,
    working_weights: Mapping[torch.Tensor, torch.Tensor],
    *,
    has_room: bool,
    new_tokens: int,
) -> Any:
    """The weights must be whole. If it `has_room`, and `new_tokens` repay that, it holds copies of the matrices."""
    view = _view(model, {})
    linears = [layer for layer in (*linear_layers(view).values(), view.get_output_embeddings()) if layer is not None]
    experts: list[Any] = [block.experts for block in moe_blocks(view) if is_fused(block.experts)]
    matrices = [(layer, "weight") for layer in linears] + [
        (each, name) for each in experts for name in expert_matrices(each)
    ]
    for module, name in matrices:
        if (master := module._parameters.get(name)) is not None:
            module._parameters[name] = working_weights.get(master, master)
    adapted = [module for module in view.modules() if _is_plain_lora(module)]
    factors = {factor for module in adapted for factor in _factors(module)}
    on_cpu = next(view.parameters()).is_cpu and onednn.has_dtype(dtype)
    large = {layer for layer in linears if on_cpu and onednn.suits(layer) and layer not in factors}
    packed = large if has_room and new_tokens >= _LEAST_TOKENS_TO_PACK else set()
    for module, name in matrices if has_room and new_tokens >= _LEAST_TOKENS_TO_CAST else ():
        if module not in packed:
            _keep(module, name, dtype)
    for layer in large - packed if dtype == torch.float32 and onednn.is_faster_in_fp32() else ():
        if "weight" in layer._parameters:  # else it is quantized
            vars(layer)["forward"] = functools.partial(onednn.linear, weight=layer.weight, bias=layer.bias)
    for module in adapted:
        if module.base_layer in packed and dtype == torch.float32:  # in half precision, merging loses a small update
            vars(module)["forward"] = onednn.packed_linear(_merged(module), module.base_layer.bias)
            packed.remove(module.base_layer)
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


def _is_plain_lora(module: Any) -> bool:
    """Whether it is one of PEFT's LoRA layers on a linear layer, and no variant such as DoRA."""
    if getattr(module, "lora_variant", None) != {} or module.disable_adapters or module.merged:
        return False
    return onednn.is_plain_linear(module.base_layer) and len(module.lora_B) == 1 and _factors(module)[1].bias is None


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
