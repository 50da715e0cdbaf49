"""What the model's own processor makes of an image: the tokens that stand for it, and the tower's inputs.

No architecture is named here. The tokens are found by giving the processor a blank image of the same size.
"""

import copy
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from distrain.data.cache import key_of
from distrain.data.images import loading
from distrain.data.images.files import BadImage, ImageFile, decode, encode, size_within
from distrain.data.limits import ModelLimits
from distrain.data.row import IGNORE_INDEX, ImageInputs, Row, RowImage
from distrain.errors import RunError, UserError
from distrain.recipe import DataConfig

_BEFORE, _AFTER = "QzXbeforeXzQ", "QzXafterXzQ"
_TEXT_INPUTS = re.compile(r"input_ids|attention_mask|labels|\w*token_type_ids")
_QUICKEST = {"do_rescale": False, "do_normalize": False, "resample": 0}  # they change no shape
_REMEMBERED_SIZES = 1024
_TRIAL_SIZES = ((96, 64), (64, 128))


@dataclass(frozen=True)
class ImageSettings:
    """Where a model's processor is stored, and what the recipe changes in it."""

    folder: str
    max_pixels: int | None = None
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    token_id: int | None = None  # as in `ModelLimits`

    @classmethod
    def of(cls, limits: ModelLimits, data: DataConfig | None = None) -> Self | None:
        """None if the model takes no images. What `data` leaves unset is as in the run that made the model."""
        if limits.processor_source is None:
            return None
        earlier = (limits.notes.get("data") or {}).get("images") or {}
        max_pixels = (data and data.max_pixels) or earlier.get("max_pixels")
        changes = earlier.get("processor_kwargs", {}) | (data.processor_kwargs if data else {})
        return cls(limits.processor_source, max_pixels, changes, limits.trust_remote_code, limits.image_token_id)

    def as_notes(self) -> dict[str, Any]:
        """What a later run inherits, for `data` in distrain.json."""
        notes = {"max_pixels": self.max_pixels, "processor_kwargs": dict(self.processor_kwargs)}
        return {"images": notes} if any(notes.values()) else {}

    @property
    def cache_key(self) -> str:
        return key_of(loading.processor_files(self.folder), self.max_pixels, sorted(self.processor_kwargs.items()))


class Expansion(NamedTuple):
    """What the processor puts in the place of one image's placeholder token."""

    text: str
    ids: np.ndarray  # from its first special token to its last; text around those may merge with the row's
    pixels: int  # as in `RowImage`


class _Loaded(NamedTuple):
    processor: Any
    changes: dict[str, Any]  # to its stored settings
    max_pixels: int | None  # what the processor does not see to itself


class ImageProcessing:
    """A model's processor, for one tokenizer. It is loaded when the first image needs it."""

    def __init__(self, settings: ImageSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.expansion = lru_cache(_REMEMBERED_SIZES)(self._expansion)  # by an image's width and height

    @classmethod
    def of(cls, limits: ModelLimits, tokenizer: Any, data: DataConfig | None = None) -> Self | None:
        settings = ImageSettings.of(limits, data)
        return cls(settings, tokenizer) if settings else None

    @property
    def processor(self) -> Any:
        return self._loaded.processor

    @cached_property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return _placeholder(self.processor)

    @cached_property
    def markers(self) -> tuple[str, str]:
        """The special tokens that the chat template writes before and after the placeholder, if any."""
        parts = [{"type": "text", "text": _BEFORE}, {"type": "image"}, {"type": "text", "text": _AFTER}]
        for template in filter(None, (self.tokenizer.chat_template, getattr(self.processor, "chat_template", None))):
            try:
                chat = self.tokenizer.apply_chat_template(
                    [{"role": "user", "content": parts}], chat_template=template, tokenize=False
                )
            except Exception:  # a template for text alone
                continue
            before, is_written, after = _between_probes(chat).partition(self.placeholder)
            if is_written:
                added = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
                return next(filter(before.endswith, added), ""), next(filter(after.startswith, added), "")
        return "", ""

    @property
    def marked_placeholder(self) -> str:
        return self.placeholder.join(self.markers)

    def expanded(self, text: str, expansions: Sequence[Expansion]) -> str:
        first, *rest = text.split(self.placeholder)
        return first + "".join(expansion.text + after for expansion, after in zip(expansions, rest, strict=True))

    def spans(self, ids: np.ndarray, expansions: Sequence[Expansion]) -> list[tuple[int, int]]:
        """Where each image's tokens are in `ids`, with their markers. The list ends at the first that is not found."""
        opening, closing = self._marker_ids
        spans, end = [], 0
        for expansion in expansions:
            size = len(expansion.ids)
            candidates = (end + np.flatnonzero(ids[end:] == expansion.ids[0])).tolist()
            start = next((at for at in candidates if np.array_equal(ids[at : at + size], expansion.ids)), None)
            if start is None:
                break
            has_opening = start > end and ids[start - 1] == opening
            end = start + size + int(start + size < len(ids) and ids[start + size] == closing)
            spans.append((start - int(has_opening), end))
        return spans

    @cached_property
    def takes_several_images(self) -> bool:
        """Whether an image's tokens are the same beside others. Some processors number them, or join their markers."""
        return self._is_as_stock(f"{_BEFORE}\n{self.marked_placeholder * 2}\n{_AFTER}", _TRIAL_SIZES)

    @property
    def has_a_fixed_size(self) -> bool:
        """Whether an image that is scaled down before the processor still gets as many tokens as a large one."""
        if self._loaded.max_pixels is None:
            return False
        side = math.isqrt(self._loaded.max_pixels)
        return _probe(self.processor, (side, side)) == _probe(self.processor, (32, 32))

    def inputs(self, file: ImageFile) -> ImageInputs:
        """Decodes an image. Threads may call this at once."""
        try:
            image = decode(file.read())
        except BadImage as error:
            raise RunError(f"The image {file.path} {error}. Put it back as it was, and start again.") from None
        outputs = _process(self.processor, self.placeholder, [self._scaled(image)])
        return {name: value for name, value in outputs.items() if not _TEXT_INPUTS.fullmatch(name)}

    def decoded(self, row: Row) -> Row:
        files = {image.file for image in row.images if image.inputs is None}
        return row.with_inputs({file: self.inputs(file) for file in files})

    def sample(self, width: int, height: int, seed: int = 0) -> Row:
        """A row of only an image of noise, decoded, in which nothing is learned."""
        data, expansion = encode(_noise(width, height, seed)), self.expansion(width, height)
        ids = self._ids(self.expanded(self.marked_placeholder, [expansion]))
        image = RowImage(*self.spans(ids, [expansion])[0], expansion.pixels, ImageFile.of(data))
        return self.decoded(Row(ids, np.full_like(ids, IGNORE_INDEX), images=(image,)))

    def stock_sample(self, width: int, height: int, seed: int = 0) -> Mapping[str, Any]:
        """All that the processor gives for the same row as `sample`, the inputs for its text too."""
        return _process(self.processor, self.marked_placeholder, [self._scaled(_noise(width, height, seed))])

    def changed_files(self, *, or_unchanged: bool = False) -> dict[str, dict[str, Any]]:
        """The processor's files with the recipe's changes, by which a result is served as it was trained."""
        return self._files if self._loaded.changes or or_unchanged else {}

    @property
    def fingerprint(self) -> str:
        """The same whether a change is the recipe's, or already in the files, as it is in a checkpoint's."""
        return key_of(json.dumps(self._files, sort_keys=True), self._loaded.max_pixels)

    @property
    def _files(self) -> dict[str, dict[str, Any]]:
        return loading.changed_files(self.settings.folder, self.processor, self._loaded.changes)

    def require_usable(self) -> None:
        """Refuses a processor whose tokens for a row are not the template's with each placeholder expanded."""
        if not self._is_usable:
            raise UserError(
                f"{type(self.processor).__name__} changes a row's text in more ways than by expanding an image's "
                "placeholder token, so distrain cannot train this model on images. Choose another model."
            )

    @cached_property
    def _is_usable(self) -> bool:
        if self.placeholder not in self.tokenizer.get_added_vocab():
            raise UserError(
                f"The tokenizer has no token {self.placeholder}, which stands for an image. Use the model's own."
            )
        try:
            return self._is_as_stock(f"{_BEFORE}\n{self.marked_placeholder}\n{_AFTER}", _TRIAL_SIZES[:1])
        except BadImage as error:
            raise UserError(f"A blank image {error}. Check data.processor_kwargs and data.max_pixels.") from None

    def _is_as_stock(self, text: str, sizes: Sequence[tuple[int, int]]) -> bool:
        expansions = [self.expansion(*size) for size in sizes]
        ids = self._ids(self.expanded(text, expansions))
        blanks = [Image.new("RGB", size_within(size, self._loaded.max_pixels)) for size in sizes]
        if _process(self.processor, text, blanks)["input_ids"][0].tolist() != ids.tolist():
            return False
        return all(len(each.ids) for each in expansions) and len(self.spans(ids, expansions)) == len(sizes)

    def _expansion(self, width: int, height: int) -> Expansion:
        text, pixels = _probe(self.processor, size_within((width, height), self._loaded.max_pixels))
        ids = self._ids(text)
        special = np.flatnonzero(np.isin(ids, self._special_ids))
        return Expansion(text, ids[special[0] : special[-1] + 1] if len(special) else ids[:0], pixels)

    def _scaled(self, image: Image.Image) -> Image.Image:
        size = size_within(image.size, self._loaded.max_pixels)
        return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)

    def _ids(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int64)

    @cached_property
    def _special_ids(self) -> np.ndarray:
        return np.array([id for token, id in self.tokenizer.get_added_vocab().items() if token.strip()])

    @cached_property
    def _marker_ids(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(marker) if marker else -1 for marker in self.markers]

    @cached_property
    def _loaded(self) -> _Loaded:
        settings, changes = self.settings, dict(self.settings.processor_kwargs)
        if self.tokenizer is None:
            raise UserError("Rows with images need the model's tokenizer, and it has none. Set model.tokenizer.")
        load = partial(loading.load_processor, settings.folder, self.tokenizer, settings.trust_remote_code)
        processor = load(changes)
        limit = _own_limit(processor, settings.max_pixels) if settings.max_pixels else {}
        if limit is None:
            return _Loaded(processor, changes, settings.max_pixels)
        return _Loaded(load(changes | limit) if limit else processor, changes | limit, None)


def _own_limit(processor: Any, max_pixels: int) -> dict[str, Any] | None:
    """The changes by which the processor keeps to `max_pixels` itself; None if images must be scaled before it."""
    image_processor, side = processor.image_processor, math.isqrt(max_pixels)
    size = {name: value for name, value in dict(getattr(image_processor, "size", None) or {}).items() if value}
    if loading.is_image_setting(image_processor, "max_pixels"):
        is_too_high = (
            loading.is_image_setting(image_processor, "min_pixels") and size.get("shortest_edge", 0) > max_pixels
        )
        return {"max_pixels": max_pixels} | ({"min_pixels": max_pixels} if is_too_high else {})
    if size.keys() != {"longest_edge"}:
        return None
    if side >= (longest := size["longest_edge"]):
        return {}
    scales_up_again = _probe(processor, (side, side)) == _probe(processor, (longest, longest))
    return {"size": {"longest_edge": side}} if scales_up_again else None


def _placeholder(processor: Any) -> str:
    token = getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", None)
    if token is None or not hasattr(processor, "image_processor"):
        raise UserError(
            f"{type(processor).__name__} has no token that stands for an image in a text, so distrain cannot train "
            "this model on images. Choose another model."
        )
    return str(token)


class _RecordingTokenizer:
    """Keeps the last text that a processor has it tokenize."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], *arguments: Any, **keywords: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, *arguments, **keywords)


def _probe(processor: Any, size: tuple[int, int]) -> tuple[str, int]:
    """The text that stands for an image of this size, and the pixels that the tower gets."""
    recording = copy.copy(processor)
    recording.tokenizer = _RecordingTokenizer(processor.tokenizer)
    quick = {
        name: value for name, value in _QUICKEST.items() if loading.is_image_setting(processor.image_processor, name)
    }
    text = _BEFORE + _placeholder(processor) + _AFTER
    try:
        outputs = _process(recording, text, [Image.new("RGB", size)], **quick)
    except Exception as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise BadImage(f"of {size[0]:,} x {size[1]:,} pixels is refused by the model's processor ({cause})") from None
    values = max((value.numel() for value in outputs.values() if hasattr(value, "numel")), default=0)
    values = outputs["pixel_values"].numel() if hasattr(outputs.get("pixel_values"), "numel") else values
    return _between_probes(recording.tokenizer.text), values // 3


def _process(processor: Any, text: str, images: list[Image.Image], **settings: Any) -> Mapping[str, Any]:
    call = partial(processor, text=[text], add_special_tokens=False, return_tensors="pt", **settings)
    try:
        return call(images=[images])
    except ValueError:  # a few take no list of lists
        return call(images=images)


def _noise(width: int, height: int, seed: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def _between_probes(text: str) -> str:
    return text.partition(_BEFORE)[2].partition(_AFTER)[0]
