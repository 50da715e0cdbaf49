"""Opens a stored LoRA adapter as stock PEFT would, whoever trained it."""

from typing import Any

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

from distrain.errors import UserError
from distrain.models.lazy_model import LazyModel
from distrain.models.lora import ADAPTER
from distrain.models.source import ADAPTER_CONFIG, ModelSource
from distrain.models.weights import ALL_ROWS, StoredWeights, rows_of

_PREFIX = "base_model.model."
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "arrow_config")  # no merge gives the same model
_OTHER_VARIANTS = ("use_qalora", "use_bdlora", "kasa_config", "monteclora_config", "megatron_config")
_CHANGE_THE_BASE = ("loftq", "corda", "astra", "lora_ga")  # in ways that are not repeated here


class _InMemory:
    """Weights that are all in memory, as an adapter's can be."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors, self.names = tensors, tensors.keys()

    def read(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor:
        return rows_of(self._tensors[name], rows).clone()


def attach_adapter(lazy_model: LazyModel, source: ModelSource, stored: StoredWeights) -> None:
    config = peft_config(source)
    try:
        lazy_model.add_adapter(config)
    except ValueError as error:
        raise UserError(
            f"The adapter {source.path} does not fit {lazy_model.model_class.__name__}: {str(error)[:300]} "
            f"Check base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from error
    lazy_model.trained = stored
    if not source.notes:
        lazy_model.trained = _InMemory(_under_live_names(lazy_model, source, stored))
    if lacking := [name for name in lazy_model.trainable if not lazy_model.is_in(lazy_model.trained, name)]:
        raise _merge_it(source, f"lacks {lacking[0]}")


def _under_live_names(lazy_model: LazyModel, source: ModelSource, stored: StoredWeights) -> dict[str, torch.Tensor]:
    """The adapter may be from transformers 4, whose modules had other names, and may hold whole base weights."""
    tensors = {name: stored.read(name) for name in stored.names}
    assert lazy_model.adapter
    config = lazy_model.adapter.tuner.peft_config[ADAPTER]
    if any(not lazy_model.is_in(stored, name) for name in lazy_model.trainable):
        tensors = convert_peft_adapter_state_dict_for_transformers(lazy_model.model, config, tensors, ADAPTER)
    placed = {alias for aliases in lazy_model.aliases.values() for alias in aliases}
    renamed = {n: n if n in placed else n.removeprefix(_PREFIX).replace(".base_layer.", ".") for n in tensors}
    if extra := [name for name in tensors if renamed[name] not in placed]:
        name = lazy_model.model_class.__name__
        raise _merge_it(source, f"has {len(extra)} tensors that {name} has no place for, such as {extra[0]}")
    return {renamed[name]: tensor for name, tensor in tensors.items()}


def peft_config(source: ModelSource) -> Any:
    try:
        config = peft.PeftConfig.from_pretrained(source.folder)
    except (ValueError, TypeError, KeyError, ImportError) as error:
        raise UserError(f"PEFT cannot read the {ADAPTER_CONFIG} of {source.path}: {error}") from error
    reasons = [key for key in _NOT_A_SUM if getattr(config, key, None)]
    reasons += [f"the task {config.task_type}"] * (config.task_type not in (None, "CAUSAL_LM"))
    reasons += ["prompt tuning"] * config.is_prompt_learning
    if reasons:
        raise UserError(
            f"The adapter {source.path} uses {reasons[0]}, so it cannot be merged into a language model's weights. "
            f"Name its base, {config.base_model_name_or_path}, in its place."
        )
    if type(config) is not peft.LoraConfig:
        raise _merge_it(source, "is not a LoRA adapter")
    reasons = [key for key in _OTHER_VARIANTS if getattr(config, key, None)]
    if reasons or config.init_lora_weights in _CHANGE_THE_BASE:
        raise _merge_it(source, f"uses {reasons[0] if reasons else config.init_lora_weights}")
    return config


def _merge_it(source: ModelSource, problem: str) -> UserError:
    code = (
        f"peft.AutoPeftModelForCausalLM.from_pretrained({source.path!r}).merge_and_unload().save_pretrained('merged')"
    )
    return UserError(
        f"The adapter {source.path} {problem}. Merge it in Python with `import peft; {code}`, "
        "then name that folder, and the base as model.tokenizer."
    )
