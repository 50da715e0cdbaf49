"""The two calls of a stock model that sampling takes: a prefill of prompts, and one more token for each row."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from distrain.data.micro_batch import send
from distrain.kernels.base import Unsupported
from distrain.kernels.host_values import with_host_values
from distrain.rollouts import caches
from distrain.rollouts.requests import Request

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # transformers has renamed the last two to the first


def prompt_inputs(request: Request, device: torch.device) -> dict[str, Any]:
    """The model's inputs for one prompt."""
    ids_BL = send(np.array([request.ids], np.int64), device)
    media = (
        tree_map_only(torch.Tensor, lambda each: each.to(device), request.media(request.ids)) if request.media else {}
    )
    return {"input_ids": ids_BL, "attention_mask": torch.ones_like(ids_BL)} | media


class ModelCalls:
    """Calls a model with those of the usual inputs that it takes."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self._parameters = inspect.signature(model.forward).parameters

    @functools.cached_property
    def _cache_name(self) -> str:
        for name in _CACHE_NAMES:
            if name in self._parameters:
                return name
        raise Unsupported("it takes no cache")

    def prefill(self, requests: Sequence[Request]) -> tuple[torch.Tensor, Any, list[int]]:
        """The last logits and the cache of prompts that are padded on the left, and each one's next position."""
        lengths = [len(request.ids) for request in requests]
        padding = [max(lengths) - length for length in lengths]
        rows = [[each.ids[0]] * count + list(each.ids) for each, count in zip(requests, padding, strict=True)]
        positions_BL = (np.arange(max(lengths)) - np.array(padding)[:, None]).clip(min=0)
        inputs = self._inputs(np.array(rows, np.int64), positions_BL, padding, max(lengths))
        if requests[0].media:  # such a prompt comes alone
            media = prompt_inputs(requests[0], self.device)
            lengths = [int(media["position_ids"].max()) + 1] if "position_ids" in media else lengths
            inputs |= media
        output = self.model(**inputs)
        if (cache := output.get(self._cache_name)) is None:
            raise Unsupported("it returns no cache")
        return output.logits[:, -1], cache, lengths

    def decode(
        self, cache: Any, tokens: list[int], positions: list[int], padding: list[int], width: int
    ) -> torch.Tensor:
        """The logits after one more token for each row of a cache that is `width` tokens wide."""
        ids_BL, positions_BL = (np.array(each, np.int64)[:, None] for each in (tokens, positions))
        inputs = self._inputs(ids_BL, positions_BL, padding if caches.has_keys(cache) else [], width + 1)
        return self.model(**inputs, **{self._cache_name: cache}).logits[:, -1]

    def _inputs(self, ids_BL: np.ndarray, positions_BL: np.ndarray, padding: list[int], width: int) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": send(ids_BL, self.device), "use_cache": True, "return_dict": True}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = send(positions_BL, self.device)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        if any(padding):
            mask_BL = (np.arange(width) >= np.array(padding)[:, None]).astype(np.int64)
            inputs["attention_mask"] = with_host_values(send(mask_BL, self.device), torch.from_numpy(mask_BL))
        return inputs
