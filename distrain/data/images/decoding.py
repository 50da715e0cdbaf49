"""Decodes a step's images in threads, ahead of the micro-batch that needs them.

Pillow and numpy release the GIL, and threads need no copy of the pixels and no fork of a process that holds a GPU.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from distrain.data.images.files import ImageFile
from distrain.data.images.processing import ImageProcessing
from distrain.data.row import ImageInputs, Row

Decoded = Mapping[ImageFile, ImageInputs]
_Started = dict[ImageFile, Future[ImageInputs]]
_PIXELS_AHEAD = 20_000_000  # 240 MB in fp32; the next micro-batch is decoded ahead whatever its size


class ImageDecoder:
    """A pool of threads that decode images for one processor. They start when needed, and end with the pool."""

    def __init__(self, processing: ImageProcessing, threads: int) -> None:
        self.processing, self._pool = processing, ThreadPoolExecutor(threads, "images")
        weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)

    def ahead(self, groups: Sequence[Sequence[Row]]) -> Iterable[Decoded]:
        """Each group's images. Decoding starts now, and stays a few groups ahead of the one that is taken."""
        return _LookAhead(groups, self)

    def decoded(self, rows: Sequence[Row], ready: Decoded) -> list[Row]:
        """The rows with their images' inputs. Those that are not `ready` are decoded now."""
        rows = [row.with_inputs(ready) for row in rows]
        others = _results(self.start(rows))
        return [row.with_inputs(others) for row in rows] if others else rows

    def start(self, rows: Sequence[Row]) -> _Started:
        files = dict.fromkeys(image.file for row in rows for image in row.images if image.inputs is None)
        if files:
            self.processing.require_usable()  # so that the processor is loaded once, and in this thread
        return {file: self._pool.submit(self.processing.inputs, file) for file in files}


class _LookAhead:
    """The images of a step's micro-batches. It may be gone through again, as after an fp16 overflow."""

    def __init__(self, groups: Sequence[Sequence[Row]], decoder: ImageDecoder) -> None:
        self._groups, self._decoder = groups, decoder
        self._pixels = [sum(image.pixels for row in rows for image in row.images) for rows in groups]
        self._started: dict[int, _Started] = {}
        self._start_from(0)

    def __iter__(self) -> Iterator[Decoded]:
        return map(self._take, range(len(self._groups)))

    def _take(self, index: int) -> Decoded:
        self._start_from(index)
        self._start_from(index + 1)
        return _results(self._started.pop(index))

    def _start_from(self, first: int) -> None:
        pixels = 0
        for index in range(first, len(self._groups)):
            pixels += self._pixels[index]
            if index > first and pixels > _PIXELS_AHEAD:
                return
            if index not in self._started:
                self._started[index] = self._decoder.start(self._groups[index])


def _results(started: _Started) -> Decoded:
    return {file: future.result() for file, future in started.items()}
