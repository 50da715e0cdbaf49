"""Gives a transformers model the images of a micro-batch.

The model merges image features into its hidden states in its own way. Only its `get_image_features` is stood in for:
the tower runs once for each image, on a few at a time, and the model gets the features of the tokens that it sees.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from distrain.data.micro_batch import MicroBatch, document_lengths, send
from distrain.data.row import ImageInputs, Row
from distrain.data.shared_prefixes import find_shared_prefixes
from distrain.kernels.base import Unsupported
from distrain.modules.in_place import extend
from distrain.modules.vision import vision_modules

# In one call of the tower, unless one image has more. A GPU needs many to be busy; a CPU's cache holds few.
TOWER_PIXELS = {"cpu": 1 << 18, "cuda": 1 << 22}
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 1 for a placeholder; M-RoPE and two-way attention go by them
_TEXT, _PADDING = -1, -1


class _Image(NamedTuple):
    """One occurrence of an image among the tokens of a micro-batch."""

    inputs: ImageInputs
    pixels: int
    placeholders: np.ndarray  # the tokens that get its features


@dataclass(frozen=True)
class _Tokens:
    """All the tokens of some rows, one after the other, on the host."""

    ids_T: np.ndarray
    bounds: list[int]  # where each document starts, then where the last one ends
    images: list[_Image]

    @functools.cached_property
    def types_T(self) -> np.ndarray:
        types_T = np.zeros_like(self.ids_T)
        for image in self.images:
            types_T[image.placeholders] = 1
        return types_T


class ImageForward:
    """The inputs that a model with a tower needs beside its token ids."""

    def __init__(self, model: Any) -> None:
        self.model, self.token_id = model, placeholder_id(model.config)
        self.pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        in_towers = vision_modules(model)
        self._own_modules = [module for module in model.modules() if module not in in_towers]
        accepted = inspect.signature(model.forward).parameters
        self._types_key = next((key for key in _TOKEN_TYPES if key in accepted), None)
        self._positioner, self._merger = self._innermost_with("get_rope_index"), None

    def _innermost_with(self, method: str) -> Any:
        return next((module for module in reversed(self._own_modules) if hasattr(type(module), method)), None)

    def run_tower_apart(self) -> None:
        self._merger = self._innermost_with("get_image_features")
        if self._merger is None:
            raise Unsupported("the model has no get_image_features")
        if not isinstance(self._merger, _TakesFeatures):
            extend(self._merger, _TakesFeatures)

    def stock_inputs(self, row: Row, device: torch.device, *, with_positions: bool = False) -> dict[str, torch.Tensor]:
        """For one document with decoded images, as its processor gives them. The ids are not among them."""
        tokens = self._tokens([row])
        inputs = _joined([image.inputs for image in tokens.images], device)
        by_token = self._by_token(tokens, np.arange(len(row))[None], device)
        return inputs | {key: value for key, value in by_token.items() if with_positions or key != "position_ids"}

    @contextmanager
    def inputs(self, batch: MicroBatch, *, packed: bool) -> Iterator[dict[str, torch.Tensor]]:
        """For one forward pass. They may replace the ids and the positions."""
        tokens, device = self._tokens(batch.host_rows), batch.input_ids_BL.device
        token_BL = _tokens_seen(batch, tokens, packed)
        inputs, is_placeholder_BL = self._by_token(tokens, token_BL, device), _at(tokens.types_T, token_BL) > 0
        with ExitStack() as stack:
            if is_placeholder_BL.any():
                inputs |= stack.enter_context(self._pixels(tokens, token_BL, device))
                inputs |= stack.enter_context(
                    self._hiding_strays(_at(tokens.ids_T, token_BL), is_placeholder_BL, device)
                )
            yield inputs

    def _tokens(self, rows: Sequence[Row]) -> _Tokens:
        ids_T, images = np.concatenate([row.input_ids for row in rows]).astype(np.int64), []
        for row, offset in zip(rows, itertools.accumulate(map(len, rows), initial=0), strict=False):
            for image in row.images:
                assert image.inputs is not None
                within = np.flatnonzero(row.input_ids[image.start : image.end] == self.token_id)
                if not len(within):
                    raise Unsupported("an image's tokens are not those that the model's config names")
                images.append(_Image(image.inputs, image.pixels, offset + image.start + within))
        lengths = (length for row in rows for length in document_lengths(row))
        return _Tokens(ids_T, [0, *itertools.accumulate(lengths)], images)

    def _by_token(self, tokens: _Tokens, token_BL: np.ndarray, device: torch.device) -> dict[str, torch.Tensor]:
        values = {self._types_key: tokens.types_T} if self._types_key else {}
        if self._positioner and tokens.images:
            values["position_ids"] = self._positions(tokens)
        return {key: send(_at(value, token_BL), device) for key, value in values.items()}

    def _positions(self, tokens: _Tokens) -> np.ndarray:
        """M-RoPE's, with a line for each axis. The model derives them only if it gets none, and for one document."""
        documents = []
        for start, end in itertools.pairwise(tokens.bounds):
            images = [image.inputs for image in tokens.images if start <= image.placeholders[0] < end]
            if not images:
                documents.append(np.arange(end - start))
                continue
            derive = self._positioner.get_rope_index
            ids, types = (torch.from_numpy(values[None, start:end]) for values in (tokens.ids_T, tokens.types_T))
            sizes = _joined([_accepted_by(derive, image) for image in images], torch.device("cpu"))
            text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | dict.fromkeys(_TOKEN_TYPES, types)
            documents.append(derive(**_accepted_by(derive, text), **sizes)[0][:, 0].numpy())
        axes = max(len(each) for each in documents if each.ndim == 2)
        return np.concatenate([np.broadcast_to(each, (axes, each.shape[-1])) for each in documents], axis=1)

    @contextmanager
    def _pixels(self, tokens: _Tokens, token_BL: np.ndarray, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
        if self._merger is None:
            yield _joined([image.inputs for image in tokens.images], device)
            return
        groups, feature_N = _plan_tower(tokens, token_BL, TOWER_PIXELS[device.type])
        calls = [_joined([image.inputs for image in group], device) for group in groups]
        count = sum(len(image.placeholders) for group in groups for image in group)
        vars(self._merger)["features"] = functools.partial(
            _run_tower, self._merger.get_image_features, calls, count, send(feature_N, device)
        )
        try:
            yield calls[0]  # given any pixels, the model asks for features
        finally:
            del vars(self._merger)["features"]

    @contextmanager
    def _hiding_strays(
        self, ids_BL: np.ndarray, is_placeholder_BL: np.ndarray, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        """A sampled answer may hold the placeholder's id. It is embedded as one is, but the model must not count it."""
        is_stray_BL = (ids_BL == self.token_id) & ~is_placeholder_BL
        if not is_stray_BL.any():
            yield {}
            return
        strays_BL, first = send(is_stray_BL, device), int(is_placeholder_BL.argmax())
        with self.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: torch.where(strays_BL, args[0].flatten()[first], args[0])
        ):
            yield {"input_ids": send(np.where(is_stray_BL, self.pad_id, ids_BL), device)}


class _TakesFeatures:
    """While the module has `features`, that function is its `get_image_features`."""

    @property
    def get_image_features(self) -> Any:
        features = vars(self).get("features")
        return (lambda *_, **__: features()) if features else super().get_image_features  # type: ignore[misc]


def placeholder_id(config: Any) -> int | None:
    """Of the token whose embedding an image's feature replaces."""
    found = (getattr(config, key, None) for key in ("image_token_id", "image_token_index"))
    return next((id_ for id_ in found if id_ is not None), None)


def _tokens_seen(batch: MicroBatch, tokens: _Tokens, packed: bool) -> np.ndarray:
    """Which token the model's layers have at each place, `_BL`."""
    count, width = len(tokens.ids_T), batch.input_ids_BL.shape[1]
    if not packed:
        bounds = np.array(tokens.bounds)[:, None]
        token_BL = bounds[:-1] + np.arange(width)
        return np.where(token_BL < bounds[1:], token_BL, _PADDING)
    if batch.shared_prefixes and (places := find_shared_prefixes(batch.host_rows)):
        return places[0][None]
    token_BL = (batch.context.rank * width if batch.context else 0) + np.arange(width)[None]
    return np.where(token_BL < count, token_BL, _PADDING)


def _at(values_XT: np.ndarray, token_BL: np.ndarray, padding: int = 0) -> np.ndarray:
    return np.ascontiguousarray(np.where(token_BL == _PADDING, padding, values_XT[..., token_BL]))


def _plan_tower(tokens: _Tokens, token_BL: np.ndarray, most_pixels: int) -> tuple[list[list[_Image]], np.ndarray]:
    """The images of each call of the tower, and the place among their features of each placeholder that is seen."""
    is_seen_T = np.zeros(len(tokens.ids_T), dtype=bool)
    is_seen_T[token_BL[token_BL != _PADDING]] = True
    seen = [image for image in tokens.images if is_seen_T[image.placeholders].any()]
    groups = _in_calls({id(image.inputs): image for image in seen}.values(), most_pixels)
    in_order = [image for group in groups for image in group]
    starts = itertools.accumulate((len(image.placeholders) for image in in_order), initial=0)
    start_of = dict(zip((id(image.inputs) for image in in_order), starts, strict=False))
    feature_T = np.full(len(tokens.ids_T), _TEXT)
    for image in seen:
        feature_T[image.placeholders] = start_of[id(image.inputs)] + np.arange(len(image.placeholders))
    feature_BL = _at(feature_T, token_BL, _TEXT)
    return groups, feature_BL[feature_BL != _TEXT]


def _in_calls(images: Iterable[_Image], most_pixels: int) -> list[list[_Image]]:
    """Images share a call of the tower only if their inputs can be joined without padding."""
    by_shape: dict[Any, list[list[_Image]]] = {}
    for image in images:
        calls = by_shape.setdefault(tuple(value.shape[1:] for value in image.inputs.values()), [])
        if not calls or sum(each.pixels for each in calls[-1]) + image.pixels > most_pixels:
            calls.append([])
        calls[-1].append(image)
    # Mistral 3 squeezes away the first axis of a lone feature and fails, so an image of one token is run twice.
    return [
        call * 2 if len(call) == len(call[0].placeholders) == 1 else call
        for calls in by_shape.values()
        for call in calls
    ]


def _run_tower(stock: Callable[..., Any], calls: list[ImageInputs], count: int, feature_N: torch.Tensor) -> Any:
    """What `stock`, the model's `get_image_features`, would return for an image that had just these features."""
    outputs = []
    for call in calls:
        output = stock(**_accepted_by(stock, call), return_dict=True)
        # Not its hidden states, which a frozen tower is then rid of. Deepstack's are added after the first few layers.
        outputs.append([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())])
    merged, *deeper = (_chosen(parts, count, feature_N) for parts in zip(*outputs, strict=True))
    return type(output)(
        pooler_output=merged, **{"deepstack_features": deeper} if hasattr(output, "deepstack_features") else {}
    )


def _chosen(by_call: Sequence[Any], count: int, feature_N: torch.Tensor) -> Any:
    """Each call gave a tensor, or one for each image. The result has the same form."""
    parts = [part for each in by_call for part in ([each] if torch.is_tensor(each) else each)]
    features_FD = torch.cat([part.flatten(0, -2) for part in parts])
    if len(features_FD) != count:
        raise Unsupported("its tower does not give one feature for each of an image's tokens")
    chosen = features_FD.index_select(0, feature_N).view(*[1] * (parts[0].ndim - 2), len(feature_N), -1)
    return chosen if torch.is_tensor(by_call[0]) else (chosen,)


def _accepted_by(function: Callable[..., Any], values: ImageInputs) -> dict[str, Any]:
    accepted = inspect.signature(function).parameters
    return {name: value for name, value in values.items() if name in accepted}


def _joined(images: Sequence[ImageInputs], device: torch.device) -> dict[str, torch.Tensor]:
    """Several images' inputs as a processor gives them for a batch: one after the other, padded with zeros."""
    joined = {}
    for name in images[0] if images else ():
        parts = [image[name] for image in images]
        sizes = np.max([part.shape for part in parts], axis=0)
        pads = (
            [n for axis in range(part.ndim - 1, 0, -1) for n in (0, sizes[axis] - part.shape[axis])] for part in parts
        )
        padded = [F.pad(part, pad) if any(pad) else part for part, pad in zip(parts, pads, strict=True)]
        joined[name] = send((torch.cat(padded) if len(padded) > 1 else padded[0]).numpy(), device)
    return joined
