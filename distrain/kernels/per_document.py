"""Keeps the documents of a packed micro-batch apart in modules that would take them for one sequence.

Such a module runs on groups of documents of similar length, as it would on a padded batch, while the rest of its layer
stays packed. With no packed micro-batch in flight it is the stock module.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_structure, tree_unflatten

from distrain.kernels.base import Packing
from distrain.kernels.packed_sequences import PackedSequences
from distrain.modules.in_place import extend
from distrain.modules.layers import decoder_layers


def extend_layers(model: nn.Module, classes: Collection[str]) -> list[nn.Module]:
    """Prepares the modules of these classes, and returns the decoder layers that hold one."""
    layers = []
    for layer in decoder_layers(model).values():
        if modules := list(_outermost(layer, classes)):
            for module, mixin in [(layer, _PassesDocumentsOn), *((module, _RunsPerDocument) for module in modules)]:
                if not isinstance(module, mixin):
                    extend(module, mixin)
            vars(layer)["per_document"] = modules
            layers.append(layer)
    return layers


def _outermost(module: nn.Module, classes: Collection[str]) -> Iterator[nn.Module]:
    """One that lies in another gets its documents apart already."""
    for child in module.children():
        yield from [child] if type(child).__name__ in classes else _outermost(child, classes)


def position_embeddings(model: nn.Module) -> list[nn.Module]:
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return [module for module in embeddings if "position_ids" in inspect.signature(module.forward).parameters]


@contextmanager
def at_positions(embeddings: list[nn.Module], position_ids_BL: torch.Tensor) -> Iterator[None]:
    """Some models hand their position embeddings a count of all tokens, whatever positions they were given."""

    def replace(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        counted = kwargs.get("position_ids")
        return args, kwargs if counted is None else kwargs | {"position_ids": position_ids_BL.view_as(counted)}

    with ExitStack() as hooks:
        for module in embeddings:
            hooks.enter_context(module.register_forward_pre_hook(replace, with_kwargs=True))
        yield


class Documents:
    """One packed micro-batch's documents, and how the modules that must keep them apart are run."""

    def __init__(
        self,
        sequences: PackedSequences,
        packing: Packing,
        has_kernel: Collection[str],
        stock_attention: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.sequences, self.reasons, self.has_kernel = sequences, packing.per_document, has_kernel
        self.stock_attention, self.tokens = stock_attention, sum(sequences.lengths)

    @contextmanager
    def given_to(self, layers: list[nn.Module]) -> Iterator[None]:
        """As an argument, so that activation checkpointing runs a layer again on the same documents."""

        def add(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"documents": self}

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(add, prepend=True, with_kwargs=True))
            yield

    @functools.cached_property
    def _boundaries(self) -> dict[str, torch.Tensor]:
        """Under the names by which transformers hands them to the kernels of recurrent layers."""
        cu_seqlens = self.sequences.cu_seqlens
        places_BL = torch.arange(self.tokens, dtype=torch.int32, device=cu_seqlens.device)[None]
        numbers_BL = torch.bucketize(places_BL, cu_seqlens[1:], right=True, out_int32=True)
        return {"cu_seq_lens_q": cu_seqlens, "seq_idx": numbers_BL}

    @torch.compiler.disable  # or it would be compiled anew for each set of lengths
    def run(self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in self.has_kernel:
            return forward(*args, **kwargs | self._boundaries)
        inputs, structure = tree_flatten((args, kwargs))
        is_stock = self.reasons[name] == "own attention"
        dtype = next(value.dtype for value in inputs if isinstance(value, torch.Tensor))
        groups = zip(*(self._split(value, dtype if is_stock else None) for value in inputs), strict=True)
        with self.stock_attention() if is_stock else nullcontext():
            outputs = [forward(*args, **kwargs) for args, kwargs in (tree_unflatten(g, structure) for g in groups)]
        hidden, *others = zip(*map(tree_leaves, outputs), strict=True)
        kept = [_ByGroup(parts) if _are_indices(parts[0]) else None for parts in others]  # not attention weights
        return tree_unflatten([self.sequences.groups.join(hidden)[None], *kept], tree_structure(outputs[0]))

    def _split(self, value: Any, mask_dtype: torch.dtype | None) -> list[Any]:
        """An argument, for each group. With `mask_dtype`, attention gets a mask to add to its scores."""
        groups = self.sequences.groups
        if isinstance(value, _ByGroup):
            return list(value.parts)
        if isinstance(value, PackedSequences):
            if mask_dtype is None:
                return [value.of_lengths([length] * rows) for rows, length in groups.shapes]
            lowest = value.cu_seqlens.new_full((), torch.finfo(mask_dtype).min, dtype=mask_dtype)
            return [torch.where(value.as_tensor(n), 0, lowest).expand(rows, 1, n, n) for rows, n in groups.shapes]
        if isinstance(value, torch.Tensor) and value.shape[:2] == (1, self.tokens):
            return groups.split(value[0])
        if _are_indices(value) and value.shape == (1, self.tokens + 1):
            # The mask of sparse attention: a running count of tokens, from 0. Each document's is the start of it.
            return [value[:, : length + 1].repeat(rows, 1) for rows, length in groups.shapes]
        return [value] * len(groups.shapes)


class _ByGroup:
    """A result that a later layer takes up, such as the keys that an indexer chose. Its shape differs by group."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        self.parts = parts


def _are_indices(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


class _PassesDocumentsOn:
    per_document: list[Any]

    def forward(self, *args: Any, documents: Documents | None = None, **kwargs: Any) -> Any:
        for module in self.per_document:
            module.documents = documents
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class _RunsPerDocument:
    documents: Documents | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.documents is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self.documents.run(type(self).__name__, super().forward, args, kwargs)  # type: ignore[misc]
