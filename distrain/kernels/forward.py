"""Runs a transformers model on a micro-batch, with kernels applied to it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from distrain.data.micro_batch import MicroBatch
from distrain.data.shared_prefixes import SharedPrefixes
from distrain.kernels import attention, onednn, per_document
from distrain.kernels.base import KernelConfig, Packing
from distrain.kernels.compilation import compile_layers, compiled
from distrain.kernels.host_values import with_host_values
from distrain.kernels.images import ImageForward
from distrain.kernels.linear_cross_entropy import LinearCrossEntropy, LogitTransform
from distrain.kernels.packed_sequences import PACKED, PackedSequences, attending_within
from distrain.kernels.working_weights import WorkingWeights
from distrain.modules.layers import decoder_layers
from distrain.modules.mtp import MtpLayer
from distrain.modules.vision import vision_modules


class ModelForward:
    """A model's forward pass. It starts as the stock one, and each kernel's `apply` changes a part of it."""

    def __init__(self, model: Any, kernels: KernelConfig, dtype: torch.dtype, max_length: int) -> None:
        self.model, self.dtype, self.max_length = model, dtype, max_length
        self.packed = self.varlen = self.grouped_query = self.casts_once = False
        self.dense_lengths: Collection[int] = ()
        self._working_weights: WorkingWeights | None = None
        self.too_wide: tuple[int, ...] = ()
        self.softcap_kernel: Callable[..., torch.Tensor] | None = None
        self.fa4_kernel: Callable[..., Any] | None = None
        self.recurrent_kernels: Collection[str] = ()
        self._patterns: dict[int, list[dict[str, int]]] = {}  # of the model's masks, by `max_seqlen`
        self.head: LinearCrossEntropy | None = None
        self.attention_calls: set[attention.AttentionCall] | None = None  # set it to record them
        self.images = ImageForward(model) if kernels.has_images else None
        in_towers = vision_modules(model)
        self._configs = _configs_of(module for module in model.modules() if module not in in_towers)
        own = set(map(id, self._configs))
        self._of_towers = [(c, c._attn_implementation) for c in _configs_of(in_towers) if id(c) not in own]
        for config in self._configs:
            config._attn_implementation, config.use_cache = _stock_attention(config), False
        self._keep_towers_stock()
        self.use_experts("eager")
        for kernel, setting in kernels.enabled.items():
            kernel.apply(self, setting)

    def use_packing(self, packing: Packing) -> None:
        self.packed, self.packing = True, packing
        self._per_document_layers = per_document.extend_layers(self.model, packing.per_document)
        self._position_embeddings = per_document.position_embeddings(self.model)
        for config in self._configs:
            config._attn_implementation = PACKED
        self._keep_towers_stock()

    def _keep_towers_stock(self) -> None:
        """A config hands its attention on to the configs within it."""
        for config, implementation in self._of_towers:
            config._attn_implementation = implementation

    @contextmanager
    def stock_attention(self) -> Iterator[None]:
        """Within it, attention is the model's own and takes its own masks."""
        before = [config._attn_implementation for config in self._configs]
        for config in self._configs:
            config._attn_implementation = _stock_attention(config)
        self._keep_towers_stock()
        try:
            yield
        finally:
            for config, implementation in zip(self._configs, before, strict=True):
                config._attn_implementation = implementation
            self._keep_towers_stock()

    def use_varlen_attention(self, too_wide: Collection[int]) -> None:
        """For all layers but those with these head widths."""
        self.varlen, self.too_wide = True, tuple(too_wide)
        attention.use_flash_implementation(None)

    def use_softcap_kernel(self, kernel: Callable[..., torch.Tensor]) -> None:
        self.softcap_kernel = kernel

    def use_flash_attention_4(self, kernel: Callable[..., Any]) -> None:
        self.fa4_kernel = kernel

    def use_recurrent_kernels(self, classes: Collection[str]) -> None:
        """Modules of these classes get the whole micro-batch, and the boundaries at which their kernels reset."""
        self.recurrent_kernels = classes

    def use_grouped_query_attention(self) -> None:
        self.grouped_query = True

    def use_cudnn_attention(self, lengths: Collection[int]) -> None:
        """For the micro-batches whose documents all have the same one of these lengths."""
        self.dense_lengths = lengths

    def use_experts(self, implementation: str) -> None:
        """`implementation` is a name in the experts registry of transformers."""
        self.experts = implementation
        for config in self._configs:
            config._experts_implementation = implementation

    def use_chunked_head(self, transform: LogitTransform) -> None:
        self.head = LinearCrossEntropy(transform, self.dtype)

    def use_onednn(self) -> None:
        onednn.use_in_linear_layers(self.model)
        if self.head:
            self.head.mm = onednn.mm

    def use_working_weights(self) -> None:
        self.casts_once = True

    def refresh_working_weights(self) -> None:
        """For the engine to call once the weights are loaded, and after each change to them."""
        if self._working_weights:
            self._working_weights.refresh()
        elif self.casts_once:
            head = self.model.get_output_embeddings()
            weight = head.weight if self.head and type(head) is nn.Linear else None
            self._working_weights = WorkingWeights(self.model, self.dtype, weight)
            if self.head:
                self.head.working_weights = self._working_weights.copies

    @property
    def working_weights(self) -> Mapping[torch.Tensor, torch.Tensor]:
        """By master weight."""
        return self._working_weights.copies if self._working_weights else {}

    def pause_working_weights(self, is_paused: bool) -> None:
        """For a micro-batch whose layers run again in backward, outside the hooks that put the copies in place."""
        if self._working_weights:
            self._working_weights.is_paused = is_paused

    def use_compilation(self) -> None:
        compile_layers(self.model)
        if self.head:
            self.head.kernel = compiled(self.head.kernel)

    def pause_compilation(self, is_paused: bool) -> None:
        """For a micro-batch with tiles among others without: its graph breaks would stay in their compiled code."""
        for layer in decoder_layers(self.model).values():
            vars(layer)["is_compilation_paused"] = is_paused

    def sequences(self, batch: MicroBatch) -> PackedSequences:
        lengths = batch.document_lengths
        doublings = ((max(lengths) - 1) // self.max_length).bit_length()  # so that long rows share a few bounds
        return PackedSequences(
            batch.cu_seqlens,
            lengths,
            max_seqlen=self.max_length << doublings,
            use_kernel=self.varlen,
            repeats_kv=not self.grouped_query,
            is_dense=lengths[0] in self.dense_lengths and len(set(lengths)) == 1,
            too_wide=self.too_wide,
            softcap_kernel=self.softcap_kernel,
            fa4_kernel=self.fa4_kernel,
            context=batch.context,
            shared_prefixes=batch.shared_prefixes,
            calls=self.attention_calls,
        )

    def documents(self, sequences: PackedSequences) -> per_document.Documents:
        return per_document.Documents(sequences, self.packing, self.recurrent_kernels, self.stock_attention)

    def __call__(self, batch: MicroBatch, **extras: Any) -> Any:
        if self.images is None:
            return self._run(batch, extras)
        with self.images.inputs(batch, packed=self.packed) as of_images:
            return self._run(batch, of_images | extras)

    def _run(self, batch: MicroBatch, extras: dict[str, Any]) -> Any:
        if not self.packed:
            is_token_BL = torch.arange(batch.input_ids_BL.shape[1]) < torch.tensor(batch.document_lengths)[:, None]
            mask_BL = with_host_values(batch.mask_BL.long(), is_token_BL.long())
            return self.model(**{"input_ids": batch.input_ids_BL, "attention_mask": mask_BL} | extras)
        ids_BL, positions_BL, shared = batch.input_ids_BL, batch.position_ids_BL, batch.shared_prefixes
        if shared:
            ids_BL, positions_BL = shared.once(ids_BL, dim=1), shared.once(positions_BL, dim=1)
        # Given no mask, transformers would search the positions for documents, and wait for the GPU to do so.
        ones_BL = torch.ones_like(ids_BL, dtype=torch.bool)
        mask_BL = with_host_values(ones_BL, torch.ones_like(ones_BL, device="cpu"))
        sequences = self.sequences(batch)
        patterns = self._patterns.setdefault(sequences.max_seqlen, [])
        with (
            attending_within(sequences, patterns),
            self.documents(sequences).given_to(self._per_document_layers),
            per_document.at_positions(self._position_embeddings, positions_BL),
            _repeating_for_the_head(self.model, shared) if shared else nullcontext(),
        ):
            return self.model(**{"input_ids": ids_BL, "position_ids": positions_BL, "attention_mask": mask_BL} | extras)


def _configs_of(modules: Iterable[nn.Module]) -> list[Any]:
    return list({id(m.config): m.config for m in modules if isinstance(m, PreTrainedModel | MtpLayer)}.values())


def _repeating_for_the_head(model: Any, shared: SharedPrefixes) -> RemovableHandle:
    """The head gets a hidden state for each token of the micro-batch, so no loss knows of shared prefixes."""
    return model.get_output_embeddings().register_forward_pre_hook(lambda _, args: shared.repeated(args[0], dim=1))


def cast_residual_stream(model: Any, dtype: torch.dtype) -> RemovableHandle:
    """In a bf16 run it is in bf16 under every engine, as it is in inference. fp16 lacks the range."""
    hook = (lambda _, __, embedded: embedded.to(dtype)) if dtype == torch.bfloat16 else lambda *_: None
    return model.get_input_embeddings().register_forward_hook(hook)


def _stock_attention(config: Any) -> str:
    stock = config.__dict__.setdefault("_stock_attention", config._attn_implementation)
    # SDPA has no soft-cap, and some releases of transformers leave it out in silence. They also leave out a causal mask
    # where no row is padded, and attention that can look both ways then sees the tokens that it is to predict.
    is_two_way = getattr(config, "use_bidirectional_attention", None) is True
    return "eager" if is_two_way or getattr(config, "attn_logit_softcapping", None) else stock
