"""The `model` section from another trainer's keys."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from distrain.commands.convert.arguments import Arguments, Keys, given
from distrain.errors import UserError
from distrain.recipe import ModelConfig
from distrain.recipe.section import Fraction, PositiveAmount, PositiveCount, Texts
from distrain.runtime.files import json_object_in

_LORA_KEYS = "lora_rank lora_alpha lora_dropout lora_target_modules"
# As Axolotl's files for multimodal models name the attention and MLP projections of all of the text model's layers.
_IN_EVERY_LAYER = re.compile(
    r"[\w.]+\.layers\.\[\\d\]\+\.(\(\w+\.\)\?)?\(mlp\|[\w|]*self_attn\)\.\((?P<names>[\w|]+)\)_proj"
)


def model_keys(theirs: Arguments) -> Keys:
    mode = theirs.take("train_mode", Literal["full", "freeze", "lora", "qlora"])
    path = theirs.take("model_name_or_path", str) or theirs.fill_in("model.path", "./path/to/model")
    lora = _lora(theirs, mode, path)
    quantize = _quantize(theirs, mode) if lora or theirs.trainer == "Trainer" else None
    if theirs.given.get("lora_rank") and mode is None and quantize is None:
        theirs.notes.append('The base model is not quantized. For QLoRA, as Firefly runs it, add quantize="nf4".')
    adapter, *others = theirs.take_names("adapter_name_or_path") or [""]
    if others:
        raise UserError(f"{theirs.path} names several adapters. Merge all but the last into the model, and name that.")
    if adapter and theirs.take("create_new_adapter", bool):
        path, adapter = adapter, ""
    elif adapter:
        lora = None
        theirs.leave(_LORA_KEYS, "the adapter that goes on training has its own settings")
    return given(
        **{"config" if theirs.take("train_from_scratch", bool) else "path": path},
        adapter=adapter or None,
        revision=theirs.take("model_revision", str),
        config_overrides=theirs.take("overrides_of_model_config", dict[str, Any]),
        tokenizer=theirs.take("tokenizer_name", str),
        special_tokens=_special_tokens(theirs),
        new_tokens=[*_tokens(theirs, "tokens"), *_tokens(theirs, "additional_special_tokens")] or None,
        trust_remote_code=theirs.take("trust_remote_code", bool) or None,
        quantize=quantize,
        lora=lora,
        freeze=_freeze(theirs, mode, path),
        train_vision=_train_vision(theirs, path, has_adapters=bool(lora or adapter)),
    )


def _lora(theirs: Arguments, mode: str | None, path: str) -> Keys | None:
    if not ("lora" in mode if mode else theirs.take("use_peft", bool, bool(theirs.spelled(*_LORA_KEYS.split())))):
        theirs.leave(_LORA_KEYS, "the file does not turn LoRA on")
        return None
    rank, alpha = (
        (16, 32) if theirs.is_trl or theirs.given.keys() & {"use_peft", "lora_r"} else (64, 16)
    )  # TRL's, and Firefly's
    rank = theirs.take("lora_rank", PositiveCount, rank)
    return given(
        rank=rank,
        alpha=theirs.take("lora_alpha", PositiveAmount, 2 * rank if theirs.trainer == "LLaMA-Factory" else alpha),
        dropout=theirs.take("lora_dropout", Fraction, 0.05),
        targets=_lora_targets(theirs, path),
        experts=bool(theirs.take_names("lora_target_parameters")) or None,
        also_train=[name for text in theirs.take_names("lora_modules_to_save") for name in text.split()] or None,
        rslora=theirs.take("use_rslora", bool) or None,
        dora=theirs.take("use_dora", bool) or None,
    )


def _lora_targets(theirs: Arguments, path: str) -> list[str] | None:
    """None for all linear layers."""
    targets = theirs.take_names("lora_target_modules")
    if not targets and theirs.is_trl:
        return _pefts_default_targets(theirs, _local_config(path).get("model_type"))
    if len(targets) == 1 and (match := _IN_EVERY_LAYER.fullmatch(targets[0])):
        targets = [f"{name}_proj" for name in match["names"].split("|")]
    elif any(re.search(r"[\\(|+^$]|\.\*", target) for target in targets):
        cause = "the file has a regular expression, and this key takes patterns such as q_proj or layers.1?.mlp"
        targets = [theirs.fill_in("model.lora.targets", "modules_to_adapt", cause)]
    is_all = theirs.take("lora_target_linear", bool) or targets in ([], ["all"], ["all-linear"])
    return None if is_all else [name for target in targets for name in target.split()]


def _pefts_default_targets(theirs: Arguments, model_type: str | None) -> list[str]:
    """TRL leaves the choice to PEFT, which has a list for each architecture."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type or "llama")
    if not targets:
        return [theirs.fill_in("model.lora.targets", "modules_to_adapt", f"PEFT has no default for {model_type}")]
    targets = re.findall(r"\w+_proj", targets) if isinstance(targets, str) else list(targets)  # a regular expression
    which = model_type or "Llama, Mistral, Qwen and Gemma. The model is not on this machine, so check that they suit it"
    theirs.notes.append(f"model.lora.targets is {', '.join(targets)}: PEFT's default for {which}.")
    return targets


def _quantize(theirs: Arguments, mode: str | None) -> str | None:
    bits = theirs.take("quantization_bit", Literal[4, 8])
    if theirs.take("quantization_method", str, "bnb") not in ("bnb", "bitsandbytes"):
        theirs.leave("quantization_method", "weights are quantized with bitsandbytes")
    if theirs.take("load_in_4bit", bool) or mode == "qlora" or bits == 4:
        return theirs.take("bnb_4bit_quant_type", Literal["nf4", "fp4"], "nf4")
    return "int8" if theirs.take("load_in_8bit", bool) or bits else None


def _special_tokens(theirs: Arguments) -> Keys:
    tokens = theirs.take("special_tokens", dict[str, Any], {})
    tokens |= given(eos_token=theirs.take("eos_token", str), pad_token=theirs.take("pad_token", str))
    ours = given(**{role: tokens.pop(f"{role}_token", None) for role in ("eos", "bos", "pad")})
    theirs.reasons |= {f"special_tokens.{name}": "see model.new_tokens" for name in tokens}
    return ours


def _tokens(theirs: Arguments, setting: str) -> list[str]:
    """Only LLaMA-Factory's are joined by commas, which a token may hold elsewhere."""
    if theirs.trainer == "LLaMA-Factory":
        return theirs.take_names(setting)
    tokens = theirs.take(setting, dict[str, str] | Texts, ())
    return list(tokens.values() if isinstance(tokens, dict) else tokens)


def _freeze(theirs: Arguments, mode: str | None, path: str) -> list[str] | None:
    """The other trainers list what trains. The placeholder matches no weight, so a run refuses it."""
    if mode == "freeze" and (frozen := _all_but_some_layers(theirs, path)):
        return frozen
    trained = {name.strip("^.*$") for name in theirs.take("unfrozen_parameters", Texts, ())}
    if mode != "freeze" and (not trained or trained >= {"model.language_model", "lm_head"}):  # see `_train_vision`
        return None
    cause = "the file says what trains, and this key takes all but that, as in ['*', '!layers.2?', '!lm_head']"
    return [theirs.fill_in("model.freeze", "weights_to_freeze", cause)]


def _train_vision(theirs: Arguments, path: str, *, has_adapters: bool) -> bool | str | None:
    """LLaMA-Factory freezes the tower and the projector by default. The others train all that they load."""
    if theirs.trainer == "LLaMA-Factory":
        tower, projector = (
            not theirs.take(f"freeze_{part}", bool, True) for part in ("vision_tower", "multi_modal_projector")
        )
        if tower and not projector:
            theirs.notes.append(
                "model.train_vision=True trains the projector too. To keep it, name it in model.freeze."
            )
        return True if tower else "projector" if projector else None
    has_tower = theirs.given.get("processor_type") or "vision_config" in _local_config(path)
    if theirs.take("freeze_mm_modules", bool) or not has_tower or theirs.spelled("unfrozen_parameters"):
        return None
    if has_adapters:
        theirs.notes.append("Only the language model gets adapters. For the vision tower's too, add train_vision=True.")
    return None if has_adapters else True


def _all_but_some_layers(theirs: Arguments, path: str) -> list[str] | None:
    """LLaMA-Factory trains the last layers, or the first if their number is negative."""
    layers = _layer_names(config) if (config := _local_config(path)) else []
    if not layers or theirs.given.get("use_llama_pro"):
        return None
    count, modules = theirs.take("freeze_trainable_layers", int, 2), theirs.take_names("freeze_trainable_modules")
    trained = layers[-count:] if count > 0 else layers[:-count]
    if modules and "all" not in modules:
        trained = [f"{layer}.{module}" for layer in trained for module in modules]
    return ["*", *(f"!{name}" for name in [*trained, *theirs.take_names("freeze_extra_modules")])]


def _layer_names(config: Keys) -> list[str]:
    """As patterns, such as `layers.0` or `h.0`. Remote code is not run: a run refuses a name that it does not have."""
    from distrain.models.meta import build_meta_model
    from distrain.models.spec import ModelSpec
    from distrain.modules.layers import decoder_layers

    try:
        spec = ModelSpec(ModelConfig.model_construct(config=config))
        layers = decoder_layers(build_meta_model(spec.model_class, spec.config))
    except UserError:
        return [f"layers.{layer}" for layer in range(config.get("num_hidden_layers", 0))]
    return [".".join(name.split(".")[-2:]) for name in layers]


def _local_config(path: str) -> Keys:
    """Of a model that is on this machine, else empty. Converting downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    config = Path(path, "config.json").expanduser()
    with suppress(ValueError):  # it is no hub name
        if not config.is_file() and isinstance(cached := try_to_load_from_cache(path, config.name), str):
            config = Path(cached)
    return json_object_in(config)
