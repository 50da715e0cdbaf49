"""Where a record's images sit in its text.

From the moment that a message is read, its content is one string with a mark for each image. So all that compares,
joins or renders messages need not know of images.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from distrain.data.images.files import BadImage, encode
from distrain.data.read.fields import is_blank
from distrain.data.read.records import RowError

IMAGE = "\ufde0\ufde1"  # of code points that Unicode leaves to programs
NUMBERED_IMAGE = re.compile(f"(?:\ufde2([0-9]+))?{IMAGE}")  # a number is a place in `RecordImages.in_parts`
TEXT_MARK = "<image>"  # as LLaMA-Factory and LLaVA write it
# The forms of transformers, OpenAI, Anthropic, Gemini and Bedrock.
IMAGE_PARTS = ("image", "image_url", "input_image")
_GEMINI_PARTS = ("inlineData", "inline_data", "fileData", "file_data")
_ENCODED = ("bytes", "data", "base64")
_HOLDERS = ("image", "image_url", "source", "url", "path", "value", "fileUri", "file_uri", *_GEMINI_PARTS)


@dataclass
class RecordImages:
    """The images that one record's messages hold or point to, and the files that were read for it."""

    folder: str = ""  # of the record's file
    in_parts: list[Any] = field(default_factory=list)  # an image, or its place in the record's column
    has_marks: bool = False  # whether any message has a part that is an image
    has_parts: bool = False  # whether a user's content is a list of parts
    read: dict[str | bytes, Any] = field(default_factory=dict)  # so that none is decoded twice
    files: dict[str, str] = field(default_factory=dict)  # each path's digest; empty if it cannot be read

    def mark(self, part: dict[str, Any], place: str) -> str:
        """Takes what it reads out of `part`."""
        self.has_marks, index = True, part.pop("index", None)
        holders = {key: part.pop(key) for key in (*_ENCODED, *_HOLDERS) if key in part}
        image = image_in(holders, place) if not all(map(is_blank, holders.values())) else index
        if image is None:
            return IMAGE
        known = next((at for at, other in enumerate(self.in_parts) if other == image), None)
        if known is None:  # a pair's prompt is read once for each answer, and must come out the same
            self.in_parts.append(image)
        return f"\ufde2{len(self.in_parts) - 1 if known is None else known}{IMAGE}"


def is_image_part(kind: Any, part: dict[str, Any]) -> bool:
    if kind in _GEMINI_PARTS and isinstance(media := part.get(kind), dict):
        return str(media.get("mimeType", media.get("mime_type"))).startswith("image/")
    return kind in IMAGE_PARTS


def image_in(value: Any, place: str) -> Any:
    """The path, URI or bytes within the objects that providers, `datasets` and Pillow wrap it in."""
    if isinstance(value, Image.Image):
        try:
            return encode(value)
        except BadImage as error:
            raise RowError(f"the image in field {place!r} {error}. Correct it, or remove the row") from None
    if hasattr(value, "shape"):
        raise RowError(f"field {place!r} is an array, which may be laid out in several ways. Give a PIL image")
    if not isinstance(value, dict):
        return value
    key = next((key for key in (*_ENCODED, *_HOLDERS) if not is_blank(value.get(key))), None)
    if key is None:
        raise RowError(f"field {place!r} holds no path, data URI or bytes of an image. Correct it, or remove the row")
    is_base64 = key in _ENCODED and isinstance(value[key], str) and not value[key].startswith("data:")
    return f"data:;base64,{value[key]}" if is_base64 else image_in(value[key], place)


def as_parts(content: str) -> list[dict[str, str]]:
    """A content as the list of parts that a chat template takes."""
    first, *rest = content.split(IMAGE)
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""] if rest else parts


def as_shown(text: str) -> str:
    return NUMBERED_IMAGE.sub(TEXT_MARK, text)
