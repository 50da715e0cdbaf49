"""Gives a tiny model of any image-text type a tokenizer and a processor that fit it, with stock code only.

No published processor is fetched: its class's defaults are used, with the sizes from the model's config.
"""

import collections
import inspect
import itertools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import image_processing_auto, processing_auto

from benchmarks.architectures import shrink
from distrain.data.images.pixtral import PixtralProcessor
from tests.support.vision_models import TEMPLATE, picture

# For the types that name no processor or image processor of their own: the type whose classes their models come with.
_LIKE = {
    **dict.fromkeys(("glm4v_moe", "glm_ocr", "glmga"), "glm4v"),
    **dict.fromkeys(("qwen3_vl_moe", "cosmos3_omni"), "qwen3_vl"),
    **{"fast_vlm": "llava", "diffusion_gemma": "gemma4"},
    **{"qwen2_5_omni_thinker": "qwen2_5_omni", "qwen3_omni_moe_thinker": "qwen3_omni_moe"},
}
_ROLE = re.compile(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""")
_LITERAL = re.compile(r"""["'](<[^"'\s{}<>]+>|\[[A-Z_]+\]|\|[A-Z]+\|)["']""")
_PLAIN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


class NeedsTorchvision(Exception):
    """The type's processor cannot be made without it."""


def processor_classes(model_type: str) -> tuple[Any, Any]:
    types = [model_type, _LIKE.get(model_type, "")]
    name = next(filter(None, map(processing_auto.PROCESSOR_MAPPING_NAMES.get, types)), None)
    backends = next(filter(None, map(image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get, types)), None)
    if not (name and backends):
        raise LookupError("transformers names no image processor for it")
    processor = processing_auto.processor_class_from_name(name)
    if name == "PixtralProcessor" and getattr(processor, "is_dummy", False):
        processor = PixtralProcessor  # distrain's, as the stock class cannot even be imported without torchvision
    of_images = getattr(transformers, backends.get("pil") or backends["torchvision"])
    if any(getattr(each, "is_dummy", False) for each in (processor, of_images)):
        raise NeedsTorchvision
    return processor, of_images


def _tokenizer(processor_class: Any) -> Any:
    """A token a byte, and each special token that the processor's code names or asks its tokenizer for."""
    source = inspect.getsource(inspect.getmodule(processor_class))
    roles = {
        role: f"<|{role}|>"
        for role in sorted(set(_ROLE.findall(source)) - _PLAIN_ROLES.keys() - {"add_bos_token", "add_eos_token"})
    }
    reserved = [*_PLAIN_ROLES.values(), *(f"<unused{id_}>" for id_ in range(3, shrink.FIRST_PLAIN_TOKEN))]
    backend = Tokenizer(
        models.BPE(
            {symbol: id_ for id_, symbol in enumerate([*reserved, *sorted(pre_tokenizers.ByteLevel.alphabet())])}, []
        )
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=roles, **_PLAIN_ROLES
    )
    tokenizer.add_tokens(sorted(set(_LITERAL.findall(source))), special_tokens=True)
    return tokenizer


def _settings_to_try(model: Any, classes: tuple[Any, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Those of the processor and of its image processor, the likeliest first."""
    keys = model.config.to_dict()
    vision = keys.get("vision_config") or {}
    own = {name: value for name, value in (vision | keys).items() if value is not None and "token" not in name}
    own |= {"img_size": vision.get("image_size"), "num_query_tokens": keys.get("num_query_tokens")}
    patches = {name: vision.get(name) for name in ("patch_size", "temporal_patch_size")}
    patches |= {
        "merge_size": vision.get("spatial_merge_size"),
        "image_grid_pinpoints": keys.get("image_grid_pinpoints"),
    }
    side = vision.get("image_size")
    side = side[0] if isinstance(side, list | tuple) else side
    if side and isinstance(patch := vision.get("patch_size"), int):
        own |= {"num_image_tokens": (side // patch) ** 2}
    square = {"height": side, "width": side}
    sizes = [{"size": square, "crop_size": square}, {"size": {"shortest_edge": side}, "crop_size": square}]
    if "max_image_size" in classes[1].valid_kwargs.__annotations__:
        sizes = [{"size": {"longest_edge": 2 * (side or 0)}, "max_image_size": {"longest_edge": side}}]
        sizes += [{"max_image_size": side}]
    found = []
    for of_images in [*(size | patches for size in sizes if side), patches, patches | {"temporal_patch_size": 1}, {}]:
        for class_tokens in (0, 1):
            settings = own | {"num_additional_image_tokens": class_tokens}
            known = classes[1].valid_kwargs.__annotations__
            pair = _among(settings, inspect.signature(classes[0].__init__).parameters), _among(of_images, known)
            found += [] if pair in found else [pair]
    return found


def _among(settings: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in names and value is not None}


def _build(classes: tuple[Any, Any], own: dict[str, Any], of_images: dict[str, Any]) -> Any:
    processor_class, image_class = classes

    class WithoutVideo(processor_class):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, *_: Any) -> None:
            """Its parts for video and audio are None."""

    parts = dict.fromkeys(processor_class.get_attributes())
    parts |= {"tokenizer": _tokenizer(processor_class), "image_processor": image_class(**of_images)}
    if getattr(parts["image_processor"], "image_seq_length", 0) is None:  # PaliGemma's has no default
        parts["image_processor"].image_seq_length = 256
    try:
        return WithoutVideo(**parts | own)
    except AttributeError as error:
        if "video_processor" in parts and "NoneType" in str(error):
            raise NeedsTorchvision from error
        raise


def mark_of(processor: Any) -> str:
    """What a chat template writes for an image."""
    return str(getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", ""))


def inputs_of(processor: Any, text: str, images: list[Any]) -> dict[str, Any]:
    if not images:
        return dict(processor.tokenizer([text], return_tensors="pt"))
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if "mm_token_type_ids" in getattr(processor, "model_input_names", ()):
        options["return_mm_token_type_ids"] = True
    try:
        return dict(processor(text=[text], images=[images], **options))
    except ValueError:  # it takes no list of lists
        return dict(processor(text=[text], images=images, **options))


def _give_token_ids(config: Any, processor: Any, ids: list[int]) -> None:
    """The placeholder is the special token of which an image has most."""
    special = set(processor.tokenizer.get_added_vocab().values())
    for key in [key for key in config.to_dict() if re.search("_token_(id|index)$", key)]:
        role = re.sub("_(id|index)$", "", key)
        token = getattr(processor, role, None) or getattr(processor.tokenizer, role, None)
        if role == "image_token":
            setattr(config, key, collections.Counter(id_ for id_ in ids if id_ in special).most_common(1)[0][0])
        elif token and role not in _PLAIN_ROLES:
            setattr(config, key, processor.tokenizer.convert_tokens_to_ids(str(token)))


def _lengths_to_try(model: Any, inputs: dict[str, Any]) -> dict[str, int]:
    """For a processor that is told how many tokens a tile has: as many as the model makes features."""
    stock = model.base_model.get_image_features
    accepted = inspect.signature(stock).parameters
    features = stock(**{name: inputs[name] for name in inputs if name in accepted}, return_dict=True).pooler_output
    count, tiles = sum(part[..., 0].numel() for part in features), inputs["pixel_values"].shape[:-3].numel()
    names = ("image_seq_len", "image_seq_length", "num_image_tokens")
    return dict.fromkeys(names, count // tiles)


@torch.no_grad()
def save_with_processor(model_type: str, folder: Path) -> Any:
    """Saves a tiny model and its processor, and returns that. If no settings fit, it raises with each one's error."""
    classes, model, errors = processor_classes(model_type), shrink.tiny_model(model_type, for_images=True), []
    for (own, of_images), is_counted in itertools.product(_settings_to_try(model, classes), (False, True)):
        try:
            processor = _build(classes, own, of_images)
            if is_counted:
                lengths = _lengths_to_try(model, inputs_of(processor, mark_of(processor), [picture(90, 60)]))
                own = own | _among(lengths, inspect.signature(classes[0].__init__).parameters)
                processor = _build(classes, own, of_images)
            if mark_of(processor):  # else there is nothing to fit, and distrain must refuse it
                inputs = inputs_of(processor, f"a{mark_of(processor)}b", [picture(90, 60)])
                _give_token_ids(model.config, processor, inputs["input_ids"][0].tolist())
                type(model)._from_config(model.config)(**inputs, use_cache=False)
        except NeedsTorchvision:
            raise
        except Exception as error:
            errors.append(f"{type(error).__name__}: {str(error)[:100]}")
            continue
        model.save_pretrained(folder)
        _save(processor, classes[0].__name__, own, folder)
        return processor
    raise ValueError("; ".join(dict.fromkeys(errors)))


def _save(processor: Any, class_name: str, settings: dict[str, Any], folder: Path) -> None:
    processor.tokenizer.chat_template = TEMPLATE.replace("MARK", mark_of(processor))
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings | {"processor_class": class_name}))
