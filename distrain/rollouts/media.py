"""Gives the sampler's requests the images of their prompts."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distrain.data.images.processing import ImageProcessing
from distrain.data.prompt_rows import Prompt
from distrain.data.row import Row
from distrain.kernels.images import ImageForward
from distrain.rollouts.requests import Request


def with_images(
    requests: list[Request], prompts: Sequence[Prompt], model: Any, processing: ImageProcessing | None
) -> list[Request]:
    """An image is decoded only when its prompt is prefilled, and only on that rank."""
    if not (processing and any(prompt.images for prompt in prompts)):
        return requests
    inputs = functools.partial(_inputs, ImageForward(model), processing)
    return [
        replace(request, media=functools.partial(inputs, prompt)) if prompt.images else request
        for request, prompt in zip(requests, prompts, strict=True)
    ]


def _inputs(forward: ImageForward, processing: ImageProcessing, prompt: Prompt, ids: Sequence[int]) -> dict[str, Any]:
    """In a later turn `ids` go on past the prompt. A placeholder's id that was sampled there must not count as one."""
    ids_L = np.array(ids, dtype=np.int64)
    later = ids_L[len(prompt.ids) :]
    later[later == forward.token_id] = forward.pad_id
    row = processing.decoded(Row(ids_L, ids_L, images=prompt.images))
    inputs = forward.stock_inputs(row, torch.device("cpu"), with_positions=True)
    return inputs | {"input_ids": torch.from_numpy(ids_L[None])}
