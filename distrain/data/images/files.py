"""An image's file, and the one place where it is decoded."""

import base64
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from PIL import Image, ImageOps

MAX_PIXELS = 500_000_000
# Pillow has others, such as EPS, for which it would start a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")


class BadImage(Exception):
    """What is wrong with an image, worded to follow its name."""


@dataclass(frozen=True)
class ImageFile:
    """Where an image's encoded bytes are: in a file, in a part of one, or in memory."""

    digest: str  # of the bytes, as they were when the row was tokenized
    name: str = ""  # a path, as the row has it
    folder: str = ""  # of the row's file
    span: tuple[int, int] | None = None  # the offset and size, within the token cache's file of embedded images
    data: bytes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(digest_of(data), data=data)

    @property
    def is_embedded(self) -> bool:
        """Whether the row held the image itself, and not a path."""
        return self.data is not None or self.span is not None

    @property
    def path(self) -> Path:
        return find(self.name, self.folder)

    def read(self) -> bytes:
        data = read_bytes(self.path, self.span) if self.data is None else self.data
        if digest_of(data) != self.digest:
            raise BadImage("has changed since its row was read")
        return data

    def as_value(self) -> str:
        """As a row's `images` column would hold it."""
        return as_data_uri(self.read()) if self.is_embedded else str(self.path.absolute())


def find(name: str, folder: str) -> Path:
    """A relative path starts at the row's file; or else, if there is no such image, at the working directory."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path.expanduser` raises for a name such as ~a.png
    return Path(folder, path) if is_file(Path(folder, path)) else path


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises for a name that is too long


def read_bytes(path: Path, span: tuple[int, int] | None = None) -> bytes:
    offset, size = span or (0, -1)
    if not is_file(path):
        raise BadImage("does not exist, or is no file")
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise BadImage(f"cannot be read ({error.strerror})") from None


def as_data_uri(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def digest_of(data: bytes) -> str:
    """As `Cache.digests` gives it for a file."""
    return xxhash.xxh3_128_hexdigest(data)


def decode(data: bytes) -> Image.Image:
    """The picture as a person sees it: upright, in RGB, and on white where it is transparent.

    Of an animation it is the first frame, and its `info` then has `is_animated`.
    """
    with _reporting_damage():
        image = _opened(data)
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(f"has {image.width:,} x {image.height:,} pixels, more than the limit of {MAX_PIXELS:,}")
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)  # an MPO is a photo with previews
        image.load()
        image = _in_rgb(_turned_upright(image))
    image.info = {"is_animated": True} if is_animated else {}
    return image


def encode(image: Image.Image) -> bytes:
    """A PIL image as a file without loss."""
    buffer = io.BytesIO()
    with _reporting_damage():  # `Image.open` has read only the header
        _in_rgb(_turned_upright(image.copy())).save(buffer, "PNG", compress_level=1, icc_profile=None)
    return buffer.getvalue()


def size_within(size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
    width, height = size
    if max_pixels is None or width * height <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (width * height))
    return max(1, int(width * scale)), max(1, int(height * scale))


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise BadImage(f"is damaged ({' '.join(str(error).split())[:100] or type(error).__name__})") from None


def _turned_upright(image: Image.Image) -> Image.Image:
    """In place."""
    with suppress(Exception):  # the picture is whole even if its EXIF data is not
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _opened(data: bytes) -> Image.Image:
    """Reads only the header. `Image.open` has a process-wide limit on pixels, which a phone's photo can pass."""
    Image.init()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    raise BadImage(f"is not an image in one of the formats {', '.join(_FORMATS)}")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _in_eight_bits(image).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # a viewer passes over a broken profile too
            shown = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return shown or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip greyscale of 16 bits, and so turn nearly all of it white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    brightest = float(values.max())
    white = (
        65535
        if image.mode.startswith("I;16")
        else next((top for top in (1, 255, 65535) if brightest <= top), brightest)
    )
    return Image.fromarray((values.clip(min=0) * (255 / white)).round().astype(np.uint8))
