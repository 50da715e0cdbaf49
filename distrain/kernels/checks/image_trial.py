"""Rows with images on a dummy model, and the stock model's results for each alone.

No architecture is named here. Hidden states are compared, since the head does not know of images.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from distrain.data.images.processing import ImageProcessing
from distrain.data.micro_batch import collate
from distrain.data.row import Row
from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.checks.same_logits import require_same_logits
from distrain.kernels.forward import ModelForward
from distrain.kernels.images import ImageForward, placeholder_id
from distrain.kernels.linear_cross_entropy import intercepted
from distrain.modules.distinct_layers import copy_with_distinct_layers
from distrain.modules.vision import vision_modules

_WIDE, _TALL = (224, 64), (64, 160)  # long and thin, so that a processor that cuts tiles makes few
_TEXT_TOKENS = 4  # before and after an image


@dataclass
class ImageTrial:
    """A model with its tower and random weights, and the run's processor."""

    whole_model: Any
    processing: ImageProcessing
    device: torch.device
    max_length: int

    @functools.cached_property
    def rows(self) -> list[Row]:
        """Two images have the same shape, and so may share a call of the tower."""
        first, second, third = (self.processing.sample(*size, seed) for seed, size in enumerate([_WIDE, _TALL, _WIDE]))
        second_row = [self._text(2), second, self._text(3), *([third] if self.processing.takes_several_images else [])]
        return [_chained([self._text(0), first, self._text(1)]), _chained([*second_row, self._text(4)])]

    def _text(self, seed: int) -> Row:
        config = self.whole_model.config
        special = [value for key, value in config.to_dict().items() if "token" in key and type(value) is int]
        plain = np.setdiff1d(np.arange(8, min(256, config.get_text_config().vocab_size)), special)
        ids = np.random.default_rng(seed).choice(plain, _TEXT_TOKENS + seed)
        return Row(ids, ids)

    @functools.cached_property
    def _reference(self) -> tuple[Any, list[torch.Tensor]]:
        """The model to try, and its stock results. An image costs much, so it has one layer of each kind if it can."""
        model = _taking_any_id(copy_with_distinct_layers(self.whole_model)[0])
        try:
            return model, [self._stock(model, row) for row in self.rows]
        except Exception:  # it takes features from certain of the tower's layers
            return self.whole_model, [self._stock(self.whole_model, row) for row in self.rows]

    @torch.no_grad()
    def _stock(self, model: Any, row: Row) -> torch.Tensor:
        ModelForward(model, KernelConfig(), torch.float32, self.max_length)  # puts the stock attention back
        inputs = ImageForward(model).stock_inputs(row, self.device)
        with intercepted(model.get_output_embeddings()) as taken:
            model(input_ids=torch.tensor(row.input_ids[None], device=self.device), **inputs)
        return taken[0][0].float()

    def require_stock_model_to_run(self) -> None:
        if placeholder_id(self.whole_model.config) is None:
            raise Unsupported("its config names no token that stands for an image")
        self._require_the_processors_inputs()
        if not all(hidden.isfinite().all() for hidden in self._reference[1]):
            raise Unsupported("it gives no finite result on random weights")

    def _require_the_processors_inputs(self) -> None:
        """Those that go with the tokens are made anew for each micro-batch, from the places of the placeholders."""
        ours = ImageForward(self.whole_model).stock_inputs(self.processing.sample(*_TALL), torch.device("cpu"))
        theirs, accepted = self.processing.stock_sample(*_TALL), inspect.signature(self.whole_model.forward).parameters
        for name in accepted.keys() & theirs.keys() - {"input_ids", "attention_mask"}:
            if name not in ours or not torch.equal(ours[name].float(), theirs[name].float()):
                raise Unsupported(f"its processor gives a {name} that distrain cannot make for a packed row")

    def check_one_row(self, kernels: KernelConfig) -> None:
        self._require(self.rows[1:], self._reference[1][1:], kernels)

    def check_rows(self, kernels: KernelConfig) -> None:
        self._require(self.rows, self._reference[1], kernels)

    def check_pair(self, kernels: KernelConfig) -> None:
        """The second document is the first without its last tokens, so a causal model's results are known."""
        whole, stock = self.rows[0], self._reference[1][0]
        shorter = replace(whole, input_ids=whole.input_ids[:-2], labels=whole.labels[:-2])
        pair = replace(_chained([whole, shorter]), starts=np.array([0, len(whole)]))
        self._require([pair], [stock, stock[:-2]], kernels)

    @torch.no_grad()
    def _require(self, rows: Sequence[Row], by_document: Sequence[torch.Tensor], kernels: KernelConfig) -> None:
        model = self._reference[0]
        batch = collate(rows, packed=kernels.packed, device=self.device, shares_prefixes=kernels.has("prefixes"))
        try:
            with intercepted(model.get_output_embeddings()) as taken:
                ModelForward(model, kernels, torch.float32, self.max_length)(batch)
            found = taken[0][batch.mask_BL].float().split(batch.document_lengths)
            for ours, stock in zip(found, by_document, strict=True):
                require_same_logits(ours, [stock])
        except Unsupported as error:
            raise Unsupported(f"with images, {error}") from error


def _chained(parts: Sequence[Row]) -> Row:
    offsets = np.cumsum([0, *map(len, parts)]).tolist()
    images = [image.moved(offset) for part, offset in zip(parts, offsets, strict=False) for image in part.images]
    ids = np.concatenate([part.input_ids for part in parts])
    return Row(ids, ids, images=tuple(images))


def _taking_any_id(model: nn.Module) -> nn.Module:
    """A plan narrows the dummy model's vocabulary, and an image's tokens are usually its last."""
    for module in set(model.modules()) - vision_modules(model):
        if isinstance(module, nn.Embedding) and type(module).__name__.count("Position") == 0:
            module.register_forward_pre_hook(lambda layer, args: (args[0] % layer.num_embeddings, *args[1:]))
    return model
