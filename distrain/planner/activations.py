"""The memory of a micro-batch's activations, measured on fake tensors, which have shapes but no values.

One layer of each kind runs forward and backward with the run's kernels and adapters, on the run's longest rows. The
tensors are a CPU's on any machine, so a plan made on a laptop is the one that the GPUs will make.
"""

import math
import weakref
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distrain.data.micro_batch import MicroBatch, collate
from distrain.data.row import Row
from distrain.engines.memory import FP32_BYTES
from distrain.kernels.activation_checkpointing import is_fused_attention
from distrain.kernels.base import KernelConfig
from distrain.kernels.experts import SHAPES_ONLY
from distrain.kernels.registry import GROUPED_QUERY_ATTENTION, PACKING
from distrain.kernels.tiling import tile_modules
from distrain.models.language_model import LanguageModel
from distrain.models.lazy_model import LazyModel
from distrain.models.mtp_forward import MtpForward
from distrain.models.spec import is_native
from distrain.models.stats import ModelStats
from distrain.modules.distinct_layers import copy_with_distinct_layers

_NOT_WORTH_MEASURING = 64 << 20  # bytes, by the rough count
_MEASURED_TOKENS = {"cpu": 512, "cuda": 4096}  # or one row. Rows do not see each other, so more need more in proportion
_MOST_OPERATIONS = 1000  # in one layer's forward; only a layer that loops over a row's tokens needs more
MOST_TILES = 8  # that are measured, and that `auto` cuts a row into: more save little more
_SHORT_ROW = 128  # for such a layer, which would take minutes on a long one
_ROUGH_BYTES_PER_VALUE = 4  # half-precision layers keep some of their values in fp32 as well
_ROUGH_BYTES_PER_SCORE, _ROUGH_HEAD_WIDTH = 8, 64  # of attention that keeps all its scores


@dataclass(frozen=True)
class Activations:
    """The bytes that one micro-batch needs in the decoder layers and around them."""

    saved: float  # for backward, by all the layers
    transient: float  # the most that a layer's forward or backward adds to what that layer saves
    layer_peak: float  # the most that one layer holds; with activation checkpointing, that replaces both
    outside: float  # saved by the rest of the model, without the head
    attention: float  # the results of all the layers' fused attention, which selective checkpointing keeps

    def times(self, factor: float) -> "Activations":
        return Activations(*(factor * size for size in astuple(self)))


class ActivationMeter:
    """Gives the activations of micro-batches of any size. A model that cannot be measured gets a rough count."""

    def __init__(
        self, lazy_model: LazyModel, stats: ModelStats, kernels: KernelConfig, dtype: torch.dtype, device: str, row: int
    ) -> None:
        """`row` is the longest row's tokens. Use the meter before the weights are loaded."""
        self.lazy_model, self.stats, self.kernels = lazy_model, stats, kernels
        self.dtype, self.device, self.row = dtype, device, row
        self.failure: str | None = None  # why the rough count had to do
        self._per_token: dict[tuple[torch.dtype, int, int], Activations] = {}

    def at(
        self, tokens: int, norms: torch.dtype, tile_tokens: int | None = None, row: int | None = None
    ) -> Activations:
        """`norms` is the dtype in which the engine holds the weights that are no matrices. No row is over `row`."""
        row = self._row_to_measure(row or self.row)
        rough = self._rough_count(tokens, row)
        if rough.saved < _NOT_WORTH_MEASURING or self.failure:
            return rough
        key = norms, min(math.ceil(tokens / (tile_tokens or tokens)), MOST_TILES), row
        try:
            if key not in self._per_token:
                self._per_token[key] = self._measure(*key)
        except Exception as error:  # whatever stops a model on fake tensors need not stop it on real ones
            self.failure = (str(error) or type(error).__name__).splitlines()[0][:120]
            return rough
        return self._per_token[key].times(tokens)

    def _row_to_measure(self, row: int) -> int:
        """Without the attention kernel a token may need more in a longer row. Rounding up keeps the lengths few."""
        return min(self.row, 1 << (row - 1).bit_length())

    def _measure(self, norms: torch.dtype, tiles: int, row: int) -> Activations:
        if not is_native(self.lazy_model.model_class):  # it might keep a fake tensor somewhere, and fail on it later
            raise NotImplementedError("the model runs its own code")
        try:
            return self._run(norms, tiles, row, _MOST_OPERATIONS * tiles)
        except _TooManyOperations:
            return self._run(norms, tiles, min(row, _SHORT_ROW), math.inf)

    def _run(self, norms: torch.dtype, tiles: int, row: int, most_operations: float) -> Activations:
        fake_mode, live = FakeTensorMode(allow_non_fake_inputs=True), _LiveBytes()

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            with fake_mode:
                if not isinstance(tensor, nn.Parameter):
                    return torch.empty(tensor.shape, dtype=tensor.dtype)
                value = torch.empty(tensor.shape, dtype=self.dtype if tensor.ndim > 1 else norms)
                return nn.Parameter(value, tensor.requires_grad)

        # A quantized weight saves what a frozen one does, nothing, so the copy needs no quantization.
        copied, counts = copy_with_distinct_layers(self.lazy_model.model, fake)
        model = self._with_kernels(copied, row)
        probes = {_LayerProbe(layer, live, most_operations): count for layer, count in counts.items()}
        rows = [Row(np.ones(row, dtype=int), np.ones(row, dtype=int))] * max(1, _MEASURED_TOKENS[self.device] // row)
        if tiles > 1:
            tile_modules(copied, self.kernels.tileable, math.ceil(len(rows) * row / tiles))
        with fake_mode, live, _CudaDropout() if self.device == "cuda" else nullcontext(), torch.enable_grad():
            batch = collate(rows, packed=self.kernels.packed, device=torch.device("cpu"))
            hidden = _inputs_of_the_head(model, batch)
        return Activations(
            saved=sum(probe.saved * count for probe, count in probes.items()),
            transient=max(probe.peak - probe.saved for probe in probes),
            layer_peak=max(probe.peak for probe in probes),
            outside=live.now + sum(map(torch.numel, hidden)) * FP32_BYTES,  # with the gradient that the head adds up
            attention=sum(probe.attention * count for probe, count in probes.items()),
        ).times(1 / (len(rows) * row))

    def _with_kernels(self, copied: nn.Module, row: int) -> LanguageModel:
        """In place of a device's kernel, one that saves the same tensors and runs on fake ones."""
        portable = {
            k: setting for k, setting in self.kernels.enabled.items() if k in (PACKING, GROUPED_QUERY_ATTENTION)
        }
        model = LanguageModel(copied, KernelConfig(portable), self.dtype, row).train()
        model.model_forward.varlen = self.kernels.has("attention")
        if self.kernels.has("experts"):
            model.model_forward.use_experts(SHAPES_ONLY)
        return model

    def _rough_count(self, tokens: int, row: int) -> Activations:
        stats, layers = self.stats, max(self.stats.layers, 1)
        per_token = _ROUGH_BYTES_PER_VALUE * stats.rough_activations / layers
        if not self.kernels.packed and self.lazy_model.model.config._attn_implementation == "eager":
            per_token += _ROUGH_BYTES_PER_SCORE * row * stats.attention_width / _ROUGH_HEAD_WIDTH
        layer, attention = tokens * per_token, tokens * layers * stats.attention_width * self.dtype.itemsize
        return Activations(layers * layer, transient=layer / 2, layer_peak=1.5 * layer, outside=0, attention=attention)


def _inputs_of_the_head(model: LanguageModel, batch: MicroBatch) -> list[torch.Tensor]:
    """The model's own, and those of each MTP layer."""
    mtp = MtpForward(model.model_forward)
    with mtp.recording():
        hidden_ND = model.hidden_states(batch)
    with model.autocast(batch.input_ids_BL.device):
        return [hidden_ND, *(of_depth for _, of_depth in mtp.by_depth(batch))]


class _TooManyOperations(Exception):
    """Ends a measurement that would take long."""


class _LiveBytes(TorchDispatchMode):
    """Counts the bytes of the storages that operations have made and that are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = self.attention = 0  # the last is the bytes of fused attention's results, alive or not
        self.operations_left = math.inf
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is torch.ops.aten._local_scalar_dense.default and hasattr(args[0], "fake_mode"):
            return False if args[0].dtype == torch.bool else func(*args)  # no shortcut is taken, no layer is dropped
        self.operations_left -= 1
        if self.operations_left < 0:
            self.operations_left = math.inf
            raise _TooManyOperations
        result = func(*args, **(kwargs or {}))
        self._seen.update(_storages((args, kwargs)))  # a view of a weight is nothing new
        self.attention += sum(storage.nbytes() for storage in _storages(result)) * is_fused_attention(func, args)
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _LayerProbe:
    """Runs a layer's backward right after its forward, and notes what the layer saved and the most that it held."""

    def __init__(self, layer: nn.Module, live: _LiveBytes, most_operations: float) -> None:
        self.live, self.most_operations, self.saved, self.peak, self.attention = live, most_operations, 0, 0, 0
        self._forward, layer.forward = layer.forward, self._forward_and_backward

    def _forward_and_backward(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        hidden, kept = hidden.detach().requires_grad_(), weakref.WeakSet[torch.UntypedStorage]()
        start = self.live.peak = self.live.now

        def note(tensor: torch.Tensor) -> torch.Tensor:
            kept.add(tensor.untyped_storage())
            return tensor.detach()

        self.live.operations_left, self.live.attention = self.most_operations, 0
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = self._forward(hidden, *args, **kwargs)
        self.live.operations_left, self.attention = math.inf, self.live.attention
        result = tree_leaves(output)[0]
        self.saved = self.live.now - start - result.nbytes + hidden.nbytes * (hidden.untyped_storage() in kept)
        with torch.autocast("cpu", enabled=False):  # by the input only: the weights' gradients are the engine's
            # Given tensors in place of edges, it would leave `_CudaDropout`, which a tile's second pass needs.
            torch.autograd.grad(get_gradient_edge(result), get_gradient_edge(hidden), torch.empty_like(result))
        self.peak = self.live.peak - start
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), output)


class _CudaDropout(TorchFunctionMode):
    """A GPU's dropout saves a byte for each value, where a CPU's saves a float."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)
