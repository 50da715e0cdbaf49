"""Matches a record's images to the marks in its text, reads them, and puts their tokens in the marks' place."""

import base64
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np

from distrain.data.encode.findings import LOOSE_MARK
from distrain.data.encode.image_marks import IMAGE, NUMBERED_IMAGE, TEXT_MARK, RecordImages, image_in
from distrain.data.encode.messages import Chat
from distrain.data.encode.template import OTHER_TEMPLATE, ChatTemplate
from distrain.data.encode.values import Values, from_json_text, wrong_type
from distrain.data.images.files import BadImage, ImageFile, decode, digest_of, find, is_file, read_bytes
from distrain.data.images.processing import Expansion, ImageProcessing
from distrain.data.read.fields import IMAGE_FIELDS, is_blank
from distrain.data.read.records import RowError
from distrain.data.read.suspect_fields import holds_media
from distrain.data.row import RowImage
from distrain.runtime.secrets import redact

_ADDRESS = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
NO_PROCESSOR = "holds images, but the model has no image processor. Choose a vision-language model"
NO_TOWER = (
    "holds images, but the run's data has none, so the model was loaded without its vision tower. "
    "Give data.train, data.eval or log.samples a row with an image"
)
_SHOWN_CHARACTERS = 200


class ReadImage(NamedTuple):
    """An image that is known to decode, and the tokens that stand for it."""

    file: ImageFile
    expansion: Expansion


class ImageEncoder:
    """Puts images into chats, prompts and token ids. Without `processing`, an image gets the `refusal`."""

    def __init__(self, processing: ImageProcessing | None, refusal: str = NO_PROCESSOR) -> None:
        self._processing, self._refusal = processing, refusal

    @property
    def processing(self) -> ImageProcessing:
        assert self._processing
        return self._processing

    def in_chat(self, chat: Chat, values: Values) -> list[ReadImage]:
        """Leaves a plain `IMAGE` in the chat's messages for each of the images that it returns."""
        if not (self._processing or values.findings.images.has_marks or values.theirs.keys() & IMAGE_FIELDS):
            return []
        for at, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                self.require_only_text(message["content"], chat.places[at], values)
        asking = [message for message in chat.messages if message["role"] != "assistant"]
        opened = next((at for at, message in enumerate(asking) if message["role"] == "user"), None)
        texts, images = self._matched([message["content"] for message in asking], opened, values)
        for message, text in zip(asking, texts, strict=True) if images else ():
            message["content"] = text
        return images

    def require_only_text(self, answer: str, field: str, values: Values) -> None:
        """`<image>` is a mark beside a field of images, unless the row has parts for them."""
        has_parts = values.findings.images.has_marks
        if IMAGE in answer if has_parts else TEXT_MARK in answer and self._column(values):
            raise RowError(f"field {field!r} has an image in an answer, and a model writes only text")

    def in_prompt(self, prompt: str, values: Values) -> tuple[str, list[ReadImage]]:
        """For a prompt that no chat template makes. It comes back expanded."""
        (prompt,), images = self._matched([prompt], 0, values)
        if images and self._placeholders_in(prompt) != len(images):
            raise self._own_token_in_text()
        return self.expanded([prompt], images)[0][0], images

    def in_ids(self, ids: np.ndarray, values: Values) -> tuple[RowImage, ...]:
        """For a row of `input_ids`, which must have each image's tokens as the processor gives them."""
        images = self._read_all(self._column(values), values)
        placed = self.placed(ids, images)
        if len(placed) < len(images):
            raise RowError(
                f"field {values.theirs['input_ids']!r} lacks the tokens that the processor gives for image "
                f"{len(placed) + 1} of the row. Tokenize it with this model's processor, and its settings in this run"
            )
        return placed

    def require_rendered(self, chat: Chat, template: ChatTemplate) -> None:
        """The chat template must write one placeholder for each image."""
        if any(self.processing.placeholder in message["content"] for message in chat.messages):
            raise self._own_token_in_text()
        rendered = self._placeholders_in(template.render(chat.messages, chat.tools))
        if rendered != (given := sum(message["content"].count(IMAGE) for message in chat.messages)):
            raise RowError(
                f"the chat template renders {rendered} of the row's {given} image(s). Put them in a user's message, "
                f"or {OTHER_TEMPLATE}"
            )

    def expanded(self, texts: Sequence[str], images: Sequence[ReadImage]) -> tuple[list[str], Sequence[ReadImage]]:
        """A row's texts with the tokens of their images, and those images: the first so many of the record's."""
        if not images:
            return list(texts), images
        expanded, used = [], 0
        for text in texts:
            some = images[used : (used := used + self._placeholders_in(text))]
            text = text.replace(IMAGE, self.processing.marked_placeholder)
            expanded.append(self.processing.expanded(text, [image.expansion for image in some]))
        return expanded, images[:used]

    def placed(self, ids: np.ndarray, images: Sequence[ReadImage]) -> tuple[RowImage, ...]:
        spans = self.processing.spans(ids, [image.expansion for image in images]) if images else []
        return tuple(
            RowImage(*span, image.expansion.pixels, image.file) for span, image in zip(spans, images, strict=False)
        )

    def _placeholders_in(self, text: str) -> int:
        return text.count(IMAGE) + text.count(self.processing.placeholder)

    def _own_token_in_text(self) -> RowError:
        token = self.processing.placeholder
        return RowError(f"the text has {token}, which is this model's token for an image, where it has none. Remove it")

    def _matched(self, texts: list[str], opened: int | None, values: Values) -> tuple[list[str], list[ReadImage]]:
        """Images without any mark open the text at the place `opened`, as in TRL."""
        found, column = values.findings.images, self._column(values)
        marks = [number for text in texts for number in NUMBERED_IMAGE.findall(text)] if found.has_marks else []
        if not marks and not column:
            self._check_loose_marks(texts, values)
            return texts, []
        if self._processing is None:
            raise RowError(f"a message {self._refusal}")
        if marks.count("") < len(column):
            texts = [
                text.replace(self.processing.marked_placeholder, IMAGE).replace(TEXT_MARK, IMAGE) for text in texts
            ]
        if opened is not None and not found.has_parts and not any(IMAGE in text for text in texts):
            texts[opened] = IMAGE * len(column) + texts[opened]
        marks = [number for text in texts for number in NUMBERED_IMAGE.findall(text)]
        wanted, unmarked = _in_order(marks, column, found)
        images = self._read_all([*wanted, *unmarked], values)
        images, others = images[: len(wanted)], images[len(wanted) :]
        if {image.file.digest for image in others} - {image.file.digest for image in images}:  # else they are copies
            raise _mismatch(len(column) - len(unmarked), len(column))
        return [NUMBERED_IMAGE.sub(IMAGE, text) for text in texts], images

    def _check_loose_marks(self, texts: list[str], values: Values) -> None:
        """In a source without images, `<image>` is text."""
        if self._processing and (marks := sum(text.count(TEXT_MARK) for text in texts)):
            if values.theirs.keys() & IMAGE_FIELDS:
                raise _mismatch(marks, 0)
            values.findings.add(LOOSE_MARK, "", str(_mismatch(marks, 0)))

    def _column(self, values: Values) -> list[Any]:
        name = next((name for name in IMAGE_FIELDS if not is_blank(values.values.get(name))), None)
        if name is None or name in values.names.format_fields or not holds_media(values.values[name]):
            return []
        field = values.theirs[name]
        if self._processing is None:
            values.findings.refuse(field, self._refusal)
        given = from_json_text(values.take(name))
        if not isinstance(given, list | tuple) and getattr(given, "ndim", None) != 1:  # as pandas holds a list
            return [image_in(given, field)]
        return [image_in(item, f"{field}[{at}]") for at, item in enumerate(given)]

    def _read_all(self, given: list[Any], values: Values) -> list[ReadImage]:
        if given:
            self.processing.require_usable()
        if len(given) > 1 and not self.processing.takes_several_images:
            raise RowError(
                "this model's processor changes an image's tokens beside another, so a row may have only one"
            )
        return [self._read(image, values) for image in given]

    def _read(self, image: Any, values: Values) -> ReadImage:
        found, image = values.findings.images, _as_bytes_or_path(image)
        if image not in found.read:
            found.read[image] = self._decoded(image, values)
        return found.read[image]

    def _decoded(self, image: bytes | str, values: Values) -> ReadImage:
        found = values.findings.images
        try:
            file, data = (ImageFile.of(image), image) if isinstance(image, bytes) else _from_disk(image, found)
            picture = decode(data)
            if picture.info.get("is_animated"):
                values.findings.warn("have an image of several frames or pages, of which only the first is used")
            return ReadImage(file, self.processing.expansion(*picture.size))
        except BadImage as error:
            name = "an image in the row" if isinstance(image, bytes) else f"the image {image[:_SHOWN_CHARACTERS]!r}"
            raise RowError(f"{name} {error}. Correct it, or remove the row") from None


def _in_order(marks: list[str], column: list[Any], found: RecordImages) -> tuple[list[Any], list[Any]]:
    """The image of each mark, and those of the column that have none."""
    following = iter(range(len(marks)))
    pointed = [found.in_parts[int(number)] if number else next(following) for number in marks]
    places = [place for place in pointed if isinstance(place, int)]
    if any(place not in range(len(column)) for place in places):
        raise _mismatch(len(places), len(column))
    unmarked = [image for place, image in enumerate(column) if place not in places]
    return [column[image] if isinstance(image, int) else image for image in pointed], unmarked


def _mismatch(marks: int, images: int) -> RowError:
    return RowError(
        f"the row has {marks} mark(s) for an image ({TEXT_MARK}, or a part of type image), but {images} image(s) in "
        "a field images or image. Give each image one mark"
    )


def _as_bytes_or_path(image: Any) -> bytes | str:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, str | os.PathLike):
        raise wrong_type("images", image, "a path, a data URI or bytes")
    text = os.fspath(image)
    if text[:5].lower() == "data:":
        return _from_data_uri(text)
    if text.startswith("file://"):
        return unquote(urlsplit(text).path)
    if _ADDRESS.match(text):
        address = redact(text).partition("?")[0][:_SHOWN_CHARACTERS]
        raise RowError(f"the image {address} is a web address, and none is fetched. Download it, and give its path")
    return text


def _from_data_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(";base64,")[2].replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise RowError("an image's data URI is not valid base64. Correct it, or remove the row") from None


def _from_disk(name: str, found: RecordImages) -> tuple[ImageFile, bytes]:
    found.files[name] = ""
    if not is_file(path := find(name, found.folder)):
        is_relative = not path.is_absolute()
        places = " or ".join(dict.fromkeys(filter(None, (found.folder, os.getcwd()))))  # noqa: PTH109
        raise BadImage(f"does not exist in {places}" if is_relative else "does not exist")
    data = read_bytes(path)
    found.files[name] = digest_of(data)
    return ImageFile(found.files[name], name, found.folder), data
