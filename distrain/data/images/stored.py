"""Images in the token cache: where their tokens are, and where their files are. No pixels.

image_starts.bin  each image's first token, counted through the part
images.bin        an `_IMAGE` for each
image_data.bin    their paths; and the encoded bytes of those that rows embed, as a table cannot be read by row
image_files.bin   an `ImageFileList`, until that is moved to its own place
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distrain.data.images.files import ImageFile
from distrain.data.read.records import DataFile
from distrain.data.row import RowImage

_IMAGE = np.dtype(
    [
        *((name, "<i8") for name in ("end", "pixels", "offset", "size")),  # the last two are within image_data.bin
        ("file", "<i4"),  # the row's; -1 for an embedded image
        ("digest", "S32"),
    ]
)
IMAGE_ARRAYS = {"image_starts": np.dtype("<i8"), "images": _IMAGE, "image_data": np.dtype("u1")}
Entry = tuple[int, str, str]  # of an `ImageFileList`: the row's file in its part, the path, and its digest or ""


def as_lines(entries: Iterable[Entry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


@dataclass(frozen=True)
class ImageTotals:
    """What the images of some rows come to. Pixels are those that the tower gets, as in `RowImage`."""

    images: int = 0
    tokens: int = 0
    most_pixels: int = 0  # of one image
    pixels_per_token: float = 0.0  # the most, of one image

    @classmethod
    def of(cls, image: RowImage) -> "ImageTotals":
        return cls(1, image.end - image.start, image.pixels, image.pixels / (image.end - image.start))

    def __add__(self, other: "ImageTotals") -> "ImageTotals":
        most = max(self.most_pixels, other.most_pixels), max(self.pixels_per_token, other.pixels_per_token)
        return ImageTotals(self.images + other.images, self.tokens + other.tokens, *most)


class ImageWriter:
    """Appends the images of examples to a part's files."""

    def __init__(self, append: Callable[[str, np.ndarray], None]) -> None:
        self.totals, self._append, self._written = ImageTotals(), append, 0
        self.has_files = False  # whether any row named one, even a row that was left out
        self._last: dict[ImageFile, tuple[int, int]] = {}  # a pair's two examples share their images

    def add(self, images: Sequence[RowImage], first_token: int, file_index: int) -> None:
        self._last = {image.file: self._last.get(image.file) or self._write(image.file) for image in images}
        for image in images:
            file = -1 if image.file.is_embedded else file_index
            entry = (first_token + image.end, image.pixels, *self._last[image.file], file, image.file.digest)
            self._append("images", np.array([entry], _IMAGE))
            self._append("image_starts", np.array([first_token + image.start], "<i8"))
            self.totals += ImageTotals.of(image)

    def add_files(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._append("image_files", np.frombuffer(as_lines(entries), np.uint8))
            self.has_files = True

    def _write(self, file: ImageFile) -> tuple[int, int]:
        data = os.fsencode(file.name) if file.data is None else file.data
        self._append("image_data", np.frombuffer(data, np.uint8))
        self._written += len(data)
        return self._written - len(data), len(data)


class StoredImages:
    """The images of one part. `array` maps one of its files, and `files` are those of its rows."""

    def __init__(self, array: Callable[[str], np.ndarray], folder: Path, files: Sequence[DataFile]) -> None:
        self._array, self._data_file, self._folders = (
            array,
            str(folder / "image_data.bin"),
            [file.folder for file in files],
        )

    def within(self, start: int, length: int) -> tuple[RowImage, ...]:
        starts = self._array("image_starts")
        chosen = slice(*np.searchsorted(starts, [start, start + length]))
        entries = zip(starts[chosen].tolist(), self._array("images")[chosen].tolist(), strict=True)
        return tuple(
            RowImage(first - start, end - start, pixels, self._file(*rest)) for first, (end, pixels, *rest) in entries
        )

    def between_images(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """The lengths of truncated examples, each shortened to before the image that it would end in."""
        firsts, cuts = self._array("image_starts"), starts + lengths
        last = np.maximum(np.searchsorted(firsts, cuts) - 1, 0)
        is_inside = (firsts[last] < cuts) & (cuts < self._array("images")["end"][last])
        return np.where(is_inside, firsts[last] - starts, lengths)

    def _file(self, offset: int, size: int, file_index: int, digest: bytes) -> ImageFile:
        if file_index < 0:
            return ImageFile(digest.decode(), self._data_file, span=(offset, size))
        name = os.fsdecode(self._array("image_data")[offset : offset + size].tobytes())
        return ImageFile(digest.decode(), name, self._folders[file_index])
