"""A row: what the data layer hands to training."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from distrain.data.images.files import ImageFile

IGNORE_INDEX = -100
LOSS_WEIGHT = "loss_weight"  # the field that multiplies a row's loss; 1 where it is absent

Fields = Mapping[str, float | np.ndarray]
ImageInputs = dict[str, Any]  # the tensors that the model's processor gives for one image, on the host


@dataclass(frozen=True)
class RowImage:
    """An image in a row. It is only a reference until its micro-batch is near."""

    start: int  # its tokens in the row's `input_ids`, with any markers around them
    end: int
    pixels: int  # that the tower gets, after the processor's resizing and tiling: a measure of its work
    file: ImageFile
    inputs: ImageInputs | None = field(default=None, repr=False, compare=False)

    def moved(self, tokens: int) -> Self:
        return replace(self, start=self.start + tokens, end=self.end + tokens)


@dataclass(frozen=True)
class Row:
    """One example, one window of running text, or a preference pair: two documents, the chosen answer's first."""

    input_ids: np.ndarray
    # Aligned to input_ids. A document's first token has nothing before it, so it is always IGNORE_INDEX.
    labels: np.ndarray
    # Where each document in the row begins; the first is 0. Documents do not see each other.
    starts: np.ndarray = field(default_factory=lambda: np.zeros(1, dtype=np.int64))
    # Numbers by name, for the loss: one for the whole row, or an array that is aligned as `labels` are.
    fields: Fields = field(default_factory=dict)
    source: str | None = None  # the name of its source in `data.train`, if that has one
    images: tuple[RowImage, ...] = ()  # in the order of their tokens; a pair has its prompt's in both documents

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def learned(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORE_INDEX))

    def end_within(self, tokens: int) -> int:
        """Where to truncate the row to so many tokens at most, without cutting through an image."""
        return next((image.start for image in self.images if image.start < tokens < image.end), tokens)

    def with_inputs(self, inputs: Mapping[ImageFile, ImageInputs]) -> Self:
        """With those of its images decoded that `inputs` has."""
        images = tuple(replace(image, inputs=inputs.get(image.file, image.inputs)) for image in self.images)
        return replace(self, images=images) if images else self

    def learned_values(self, name: str, default: float) -> np.ndarray:
        """A field's value at each learned token."""
        return np.broadcast_to(self.fields.get(name, default), len(self))[self.labels != IGNORE_INDEX]
