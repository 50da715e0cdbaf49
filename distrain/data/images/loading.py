"""Loads a model's processor without its parts for video and audio, which would need torchvision."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.runtime.files import json_object_in

PROCESSOR_FILE, IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"


def processor_files(folder: str | Path) -> list[dict[str, Any]]:
    """The stored settings of the processor, and of the image processor where that has a file of its own."""
    return [json_object_in(Path(folder, name)) for name in (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE)]


def has_processor(folder: str | Path) -> bool:
    """Whether there is one for images. An audio model's feature extractor has a file of the same name."""
    whole, of_images = processor_files(folder)
    return (
        "image_processor" in whole
        or (bool(of_images) and "sampling_rate" not in of_images)
        or "image_processor_type" in of_images
    )


def load_processor(folder: str, tokenizer: Any, trust_remote_code: bool, changes: Mapping[str, Any]) -> Any:
    """`changes` are to the settings of the processor and of its image processor."""
    try:
        return _load(folder, copy.deepcopy(tokenizer), changes, trust_remote_code)  # some add tokens to it
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        if "torchvision" in cause.lower():
            raise UserError(
                "This model's image processor cannot do without torchvision. Install the build of it that goes with "
                "your torch: pip install torchvision"
            ) from None
        raise UserError(f"Cannot load the model's processor from {folder}, which images need: {cause}.") from error


def is_image_setting(image_processor: Any, name: str) -> bool:
    return name in getattr(getattr(image_processor, "valid_kwargs", None), "__annotations__", ())


def changed_files(folder: str, processor: Any, changes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """What the files in `folder` would hold with these changes, by their names."""
    whole, of_images = processor_files(folder)
    for name, value in changes.items():
        if not is_image_setting(processor.image_processor, name):
            whole[name] = value
            continue
        for settings in filter(None, (whole.get("image_processor"), of_images)):
            settings[name] = value
    files = {PROCESSOR_FILE: whole, IMAGE_PROCESSOR_FILE: of_images}
    return {name: settings for name, settings in files.items() if settings}


def _load(folder: str, tokenizer: Any, changes: Mapping[str, Any], trust_remote_code: bool) -> Any:
    from transformers import AutoImageProcessor, AutoProcessor, ProcessorMixin

    native = _native_class(folder)
    if native is None:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code, **changes)
    image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    of_images = {name: value for name, value in changes.items() if is_image_setting(image_processor, name)}
    if of_images:
        image_processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code, **of_images)
    accepted = inspect.signature(native.__init__).parameters.keys() - {"self", "kwargs"}
    for name in changes.keys() - of_images.keys() - accepted:
        raise UserError(f"data.processor_kwargs.{name} is no setting of {native.__name__} or its image processor.")
    settings = ProcessorMixin.get_processor_dict(folder)[0] | dict(changes)
    parts = dict.fromkeys(native.get_attributes()) | {"tokenizer": tokenizer, "image_processor": image_processor}
    processor = object.__new__(_with_optional_parts(native))
    try:
        processor.__init__(**{name: settings[name] for name in accepted & settings.keys()} | parts)
    except ImportError as error:
        if "num2words" not in str(
            error
        ):  # SmolVLM 2's last act is to ask for that, by which it counts a video's frames
            raise
        ProcessorMixin.__init__(processor, **parts, chat_template=settings.get("chat_template"))
    return processor


def _native_class(folder: str) -> Any:
    """None if transformers has none, as for a model that brings its own code."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    stored = [*processor_files(folder), *(json_object_in(Path(folder, f"{n}config.json")) for n in ("tokenizer_", ""))]
    named = next(filter(None, (settings.get("processor_class") for settings in stored)), None)
    name = named or PROCESSOR_MAPPING_NAMES.get(stored[-1].get("model_type", ""))
    found = processor_class_from_name(name) if name else None
    if name == "PixtralProcessor" and getattr(found, "is_dummy", False):
        from distrain.data.images.pixtral import PixtralProcessor

        return PixtralProcessor
    return found


def _with_optional_parts(native: Any) -> Any:
    class ForImages(native):
        def check_argument_for_proper_class(self, name: str, part: Any) -> None:
            """transformers would refuse the parts that are None."""

        def validate_inputs(self, *arguments: Any, **keywords: Any) -> None:
            """Rows are checked as they are read, and some processors would ask for tokens that only audio needs."""

    ForImages.__name__ = native.__name__
    return ForImages
