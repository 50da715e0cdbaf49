"""Runs a model's MTP layers on the hidden states of the forward pass that has just ended."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from distrain.data.micro_batch import MicroBatch, collate, collate_share, document_lengths
from distrain.data.row import IGNORE_INDEX, Row
from distrain.kernels.forward import ModelForward
from distrain.modules.mtp import mtp_layers

_OF_A_LAYER = ("attention_mask", "position_embeddings", "position_ids", "documents")
_NO_TOKEN = -1


class MtpForward:
    """One micro-batch's pass through the MTP layers.

    Each takes the mask and the positions that the model gave a decoder layer of its kind. So it keeps documents apart
    as that one does, packed or padded, and on any share of the tokens.
    """

    def __init__(self, forward: ModelForward) -> None:
        self._forward, self._layers = forward, mtp_layers(forward.model)
        self._arguments: dict[int, dict[str, Any]] = {}  # by the index of an MTP layer
        self._hidden_BLD: Any = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the model's own forward pass."""
        with ExitStack() as hooks:
            for index in range(len(self._layers)):
                note = functools.partial(self._note_arguments, index)
                hooks.enter_context(self._decoder_layer_like(index).register_forward_pre_hook(note, with_kwargs=True))
            if self._layers:
                hooks.enter_context(self._forward.model.get_decoder().register_forward_hook(self._note_output))
            yield

    def _decoder_layer_like(self, index: int) -> Any:
        decoder, kinds = self._forward.model.get_decoder(), getattr(self._layers[index].config, "layer_types", None)
        return decoder.layers[decoder.config.layer_types.index(kinds[index]) if kinds else 0]

    def _note_arguments(self, index: int, _: Any, __: Any, kwargs: dict[str, Any]) -> None:
        self._arguments[index] = {name: kwargs[name] for name in _OF_A_LAYER if name in kwargs}

    def _note_output(self, _: Any, __: Any, output: Any) -> None:
        self._hidden_BLD = output[0]

    def by_depth(self, batch: MicroBatch) -> Iterator[tuple[MicroBatch, torch.Tensor]]:
        """The micro-batch shifted by each depth, and the head's inputs for its learned tokens, `_ND`."""
        hidden_BLD, embedding = self._hidden_BLD, self._forward.model.get_input_embeddings()
        for index, layer in enumerate(self._layers):
            ahead = self._shifted(batch, index + 1)
            hidden_BLD = layer(hidden_BLD, embedding(ahead.input_ids_BL), **self._arguments[index])
            yield ahead, ahead.learned(hidden_BLD)

    def _shifted(self, batch: MicroBatch, depth: int) -> MicroBatch:
        """Laid out as `batch` is. A document's last `depth` positions have no token, and count as padding."""
        rows, device = [shifted(row, depth) for row in batch.host_rows], batch.input_ids_BL.device
        if batch.context:
            ahead = collate_share(rows, batch.context, device)
        else:
            ahead = collate(rows, packed=self._forward.packed, device=device)
        row_BL = ahead.row_BL.masked_fill(ahead.input_ids_BL == _NO_TOKEN, ahead.rows)
        return replace(ahead, input_ids_BL=ahead.input_ids_BL.clamp(min=0), row_BL=row_BL)


def shifted(row: Row, depth: int) -> Row:
    """Each position holds the token, label and fields that lie `depth` later in its own document."""
    lengths = document_lengths(row)
    later = np.arange(len(row)) + depth
    is_within = later < np.repeat(row.starts + lengths, lengths)

    def shift(values: np.ndarray, filler: int) -> np.ndarray:
        return np.where(is_within, values.take(later, mode="clip"), filler)

    labels = shift(row.labels.astype(np.int64), IGNORE_INDEX)
    labels[row.starts] = IGNORE_INDEX
    fields = {name: shift(each, 0) if isinstance(each, np.ndarray) else each for name, each in row.fields.items()}
    return Row(shift(row.input_ids.astype(np.int64), _NO_TOKEN), labels, row.starts, fields)
