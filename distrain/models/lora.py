"""PEFT's LoRA adapters on a model without weights: their names, their initial values, and merging them."""

import copy
import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper, get_pattern_key
from torch import nn
from torch.nn import functional as F

from distrain.kernels.experts import EXPERT_PARALLEL, MATMULS
from distrain.models.meta import multimodal_class
from distrain.modules.in_place import extend, set_value
from distrain.runtime.seeds import seeded

ADAPTER = "default"
Value = Callable[[torch.Tensor], torch.Tensor]  # gives the values of a tensor on the meta device


class _FusedLinear:
    """Scales the narrow activations and adds inside the matmul: two sweeps fewer over the wide output."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x)  # type: ignore[misc]
        result = self.base_layer(x.reshape(-1, x.shape[-1]))
        narrow = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](x)) * self.scaling[ADAPTER]
        up = self.lora_B[ADAPTER].weight.to(result.dtype)
        return result.addmm_(narrow.flatten(0, -2).to(result.dtype), up.T).view(*x.shape[:-1], -1)


class _LowRankExperts:
    """Hands the factors to the grouped matmuls.

    PEFT would add each expert's full-size update to its weight, and on a quantized weight never take it off again.
    """

    def forward(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        experts = self.get_base_layer()
        if experts.config._experts_implementation not in (*MATMULS, EXPERT_PARALLEL) or self.disable_adapters:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        down_EDr = self.lora_A[ADAPTER].weight.unflatten(0, (self.num_experts, -1)).mT * self.scaling[ADAPTER]
        up_ErF = self.lora_B[ADAPTER].weight.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        extra = -down_EDr.shape[2] % 8  # the grouped kernel wants strides of 16 bytes
        factors = F.pad(down_EDr, (0, extra)).contiguous(), F.pad(up_ErF, (0, 0, 0, extra)).contiguous()
        return self.base_layer(*args, **kwargs, **{f"{self.parameter_name}_factors": factors})


class _LoraModel(peft.LoraModel):
    """Adapts plain layers only. PEFT would import bitsandbytes to look for others, which can call the hub."""

    @staticmethod
    def _create_new_module(lora_config: Any, adapter_name: str, target: nn.Module, **kwargs: Any) -> nn.Module:
        module = lora.layer.dispatch_default(target, adapter_name, config=lora_config, **kwargs)
        if module is None:
            raise ValueError(f"LoRA cannot adapt a {type(target).__name__}.")
        return module


class Adapter:
    """A LoRA adapter, added to a model in place. `config` is a `peft.LoraConfig`, or the arguments for one."""

    def __init__(self, model: Any, config: Any) -> None:
        self.config = peft.LoraConfig(**config) if isinstance(config, dict) else config
        config = copy.deepcopy(self.config)  # PEFT shortens the target names in the one that it is given
        config.inference_mode, config.init_lora_weights = False, True  # other initialisations need real weights
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            self.tuner = tuner = _LoraModel(model, {ADAPTER: config}, ADAPTER)
            saved = peft.get_peft_model_state_dict(tuner, tuner.state_dict(keep_vars=True), save_embedding_layers=False)
        if hasattr(model.config, "pretraining_tp"):
            model.config.pretraining_tp = 1  # as PeftModel does, since its slices would pass the adapters by
        # Under the names of adapter_model.safetensors.
        self.tensors: dict[str, torch.Tensor] = {f"base_model.{name}": tensor for name, tensor in saved.items()}
        self._wrapper_of: dict[int, Any] = {}  # by the id of a base tensor or of one of ours
        self._base_of: dict[int, torch.Tensor] = {}
        for module in model.modules():
            for base, own in _pairs(module):
                self._wrapper_of[id(base)] = self._wrapper_of[id(own)] = module
                self._base_of[id(own)] = base
            if isinstance(module, lora.ParamWrapper) and module.get_param().ndim == 3:
                extend(module, _LowRankExperts)
            elif type(module) is lora.Linear and not module.lora_variant and not config.lora_bias:
                extend(module, _FusedLinear)

    def initial(self, tensor: torch.Tensor, name: str, shape: torch.Size, seed: int, value: Value) -> torch.Tensor:
        """The value at which the adapted model equals the base."""
        wrapper, base = self._wrapper_of[id(tensor)], self._base_of[id(tensor)]
        if (copied := self.copied_from(tensor, value)) is not None:
            return copied
        if tensor is wrapper.lora_B[ADAPTER].weight:
            return torch.zeros(shape)
        if tensor is wrapper.lora_A[ADAPTER].weight:
            with seeded(seed, "weights", name):
                return nn.init.kaiming_uniform_(torch.empty(shape), a=math.sqrt(5))
        return value(base).norm(dim=0 if wrapper.fan_in_fan_out else 1)  # DoRA's magnitude

    def copied_from(self, tensor: torch.Tensor | None, value: Value) -> torch.Tensor | None:
        """For a module that trains in full, or for token rows: the base's values that the tensor stands in for."""
        wrapper = self._wrapper_of.get(id(tensor))
        if isinstance(wrapper, ModulesToSaveWrapper):
            return value(self._base_of[id(tensor)])
        if isinstance(wrapper, TrainableTokensWrapper):
            return value(self._base_of[id(tensor)])[wrapper.token_adapter.token_indices[ADAPTER]]
        return None

    @property
    def adjusts_base(self) -> bool:
        """PiSSA and OLoRA moved a part of each base weight into the adapter's first values."""
        return str(self.config.init_lora_weights).lower().startswith(("pissa", "olora"))

    @torch.no_grad()
    def beneath(self, base: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """A base weight as the adapter expects it."""
        method, wrapper = str(self.config.init_lora_weights).lower(), self._wrapper_of.get(id(base))
        if not self.adjusts_base or not isinstance(wrapper, lora.LoraLayer) or value.ndim < 2:
            return value
        twin = copy.deepcopy(wrapper).to_empty(device="cpu")
        twin.get_base_layer().weight.data = value
        with seeded(0, "pissa"):
            twin.olora_init(ADAPTER) if method == "olora" else twin.pissa_init(ADAPTER, method)
        return twin.get_base_layer().weight.data

    def changes(self, base: torch.Tensor) -> bool:
        """Whether it changes a weight in one module only, which would untie it from any other."""
        wrapper = self._wrapper_of.get(id(base))
        return isinstance(wrapper, lora.LoraLayer | ModulesToSaveWrapper) and not self.config.ensure_weight_tying

    @torch.no_grad()
    def merged(self, base: torch.Tensor, value: Value) -> torch.Tensor:
        wrapper = self._wrapper_of.get(id(base))
        if wrapper is None:
            return value(base)
        if isinstance(wrapper, ModulesToSaveWrapper):
            return value(next(own for original, own in _pairs(wrapper) if original is base))
        if isinstance(wrapper, TrainableTokensWrapper):
            rows = torch.tensor(wrapper.token_adapter.token_indices[ADAPTER])
            return value(base).index_copy(0, rows, value(wrapper.token_adapter.trainable_tokens_delta[ADAPTER]))
        filled = copy.deepcopy(wrapper)
        for tensor, twin in zip(wrapper.parameters(), filled.parameters(), strict=True):
            set_value(twin, value(tensor))
        filled.merge()
        twins = zip(wrapper.get_base_layer().parameters(), filled.get_base_layer().parameters(), strict=True)
        return next(twin.data for tensor, twin in twins if tensor is base)

    def config_files(self, base_model: str, revision: str | None) -> dict[str, bytes]:
        keys = self.config.to_dict() | {"base_model_name_or_path": base_model, "revision": revision}
        keys |= {"inference_mode": True} | self._as_plain_lora() | self._class_to_load()
        return {"adapter_config.json": json.dumps(keys, indent=2, sort_keys=True, default=sorted).encode()}

    def _as_plain_lora(self) -> dict[str, Any]:
        """rsLoRA is plain LoRA with a larger alpha. SGLang and llama.cpp ignore `use_rslora`."""
        config = self.config
        if not config.use_rslora:
            return {}
        ranks, alphas, common = config.rank_pattern, config.alpha_pattern, config.lora_alpha * math.sqrt(config.r)
        own = {
            name: alphas.get(get_pattern_key(alphas, name), config.lora_alpha)
            * math.sqrt(ranks.get(get_pattern_key(ranks, name), config.r))
            for name in [*self.tuner.targeted_module_names, *self.tuner.targeted_parameter_names]
        }
        return {
            "use_rslora": False,
            "lora_alpha": int(common) if common.is_integer() else common,
            "alpha_pattern": {name: alpha for name, alpha in own.items() if alpha != common},
        }

    def _class_to_load(self) -> dict[str, Any]:
        """For a task, PEFT loads the class of `AutoModelForCausalLM`. A multimodal model may have none, or another."""
        model = self.tuner.model
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
        multimodal = multimodal_class(type(model.config))
        if not multimodal or multimodal is causal or not isinstance(model, multimodal):
            return {}
        mapping = {"base_model_class": multimodal.__name__, "parent_library": multimodal.__module__}
        return {"task_type": None, "auto_mapping": mapping}


def _pairs(module: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For one of PEFT's wrappers: each of its own tensors, after the base tensor that it changes."""
    if isinstance(module, ModulesToSaveWrapper):
        return list(zip(module.original_module.parameters(), module.modules_to_save[ADAPTER].parameters(), strict=True))
    if isinstance(module, TrainableTokensWrapper):
        return [(module.token_adapter.base_layer.weight, module.token_adapter.trainable_tokens_delta[ADAPTER])]
    if isinstance(module, lora.LoraLayer):
        base = getattr(module.get_base_layer(), getattr(module, "parameter_name", "weight"))
        own = {name: tensor for name, tensor in module.named_parameters() if not name.startswith("base_layer.")}
        bias = getattr(module.get_base_layer(), "bias", None)
        return [(bias if name.endswith(".bias") and bias is not None else base, t) for name, t in own.items()]
    return []
