"""What a vision tower adds to a rank's memory, by a rough count from its shapes."""

from dataclasses import dataclass

from distrain.engines.memory import FP32_BYTES
from distrain.kernels.images import TOWER_PIXELS
from distrain.models.stats import ModelStats

_COLOURS = 3
_ALIVE_FRACTION = 0.6  # of what a layer would save, the most that exists at once without a gradient
_PROJECTOR_COPIES = 4  # of the tower's output, which a projector that trains saves


@dataclass(frozen=True)
class ImageLoad:
    """How many pixels a run's tower gets, after the processor's resizing and tiling."""

    per_row: float  # on average
    per_token: float  # in the image that has most for its tokens
    largest: int  # of one image


def tower_memory(
    images: ImageLoad, stats: ModelStats, tokens: int, device: str, itemsize: int, *, recomputes: bool
) -> tuple[float, float]:
    """The bytes that stay until backward, and those that one call of the tower needs besides.

    At worst all of the micro-batch's tokens are those of images.
    """
    pixels = max(images.largest, tokens * images.per_token)
    in_a_call = min(pixels, max(images.largest, TOWER_PIXELS[device]))
    layer, hidden = itemsize * stats.rough_tower_activations, itemsize * stats.tower_width / stats.patch_pixels
    kept = _COLOURS * FP32_BYTES + (_PROJECTOR_COPIES * hidden if stats.vision.trainable else 0)
    if not stats.tower.trainable:
        return pixels * kept, in_a_call * _ALIVE_FRACTION * layer
    return pixels * (kept + stats.tower_layers * (hidden if recomputes else layer)), in_a_call * layer
