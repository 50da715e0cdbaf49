"""A model's sizes, counted on the meta device: for the start-up summary, the memory estimate and the FLOP count."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from distrain.models.lazy_model import LazyModel
from distrain.models.quantize import BLOCK, BYTES_PER_WEIGHT
from distrain.modules.layers import decoder_layers, parameters_outside_layers, tower_layers
from distrain.modules.moe import MoeBlock, experts_chosen, fused_experts, is_fused, moe_blocks
from distrain.modules.mtp import mtp_layers
from distrain.modules.vision import patch_pixels, vision_parameters

# For the rough count of the values that a layer saves for each token.
_NORM_ACTIVATIONS = {False: 4, True: 6}  # times the hidden size: two norms' inputs and outputs; more if they train
_ACTIVATIONS_PER_MATMUL_WIDTH = 1.25  # the MLP's activation function adds to the matmuls' own


@dataclass(frozen=True)
class ParameterCounts:
    """How many of some parameters are trainable, frozen and quantized."""

    trainable: int = 0
    frozen: int = 0  # and not quantized
    quantized: int = 0
    quantized_bytes: float = 0

    @property
    def count(self) -> int:
        return self.trainable + self.frozen + self.quantized

    def stored_bytes(self, trainable_itemsize: int, frozen_itemsize: int) -> float:
        return self.trainable * trainable_itemsize + self.frozen * frozen_itemsize + self.quantized_bytes


class ModelStats:
    """A model's parameter counts, FLOPs and activation sizes.

    Create it before the weights are loaded: sharding and quantization change the live shapes.
    """

    def __init__(self, lazy_model: LazyModel) -> None:
        self._lazy_model = lazy_model
        model = lazy_model.model
        layers, blocks = list(decoder_layers(model).values()), moe_blocks(model)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self.all = self._count(model.parameters())
        self.stock = sum(lazy_model.shapes[name].numel() for name in lazy_model.parameter_names)
        self.outside_layers = self._count(parameters_outside_layers(model))
        self.largest_layer = max(
            (self._count(layer.parameters()) for layer in layers), key=lambda w: w.count, default=ParameterCounts()
        )
        self.routed = self._count(
            p for block in blocks if block.experts for p in block.block.get_submodule("experts").parameters()
        )
        stacked = {lazy_model.name_of(p): p for experts in fused_experts(model) for p in experts.parameters()}
        self.stacked = self._count(stacked.values())  # what expert parallelism divides: `routed` without its adapters
        self.shared = self._count(p for block in blocks for module in block.shared for p in module.parameters()).count
        self.layers, self.moe_layers = len(layers), len(blocks)
        self.mtp_layers = len(mtp_layers(model))  # among `layers`. Each has its own pass through the head
        self.fused_experts = bool(blocks) and all(is_fused(block.experts) for block in blocks)
        self.experts = _expert_count(blocks[0]) if blocks else 0
        self.experts_chosen = experts_chosen(lazy_model.config) or 1
        self.has_router_bias = bool(blocks) and all(block.bias is not None for block in blocks)
        self.routers_train = any(p.requires_grad for block in blocks for p in block.router.parameters())
        self.vocabulary, self.hidden = embedding.weight.shape
        self.head_trains = head is None or any(parameter.requires_grad for parameter in head.parameters())
        self.tied = head is not None and bool(set(head.parameters()) & set(embedding.parameters()))
        self.attention_width = _attention_width(layers, self.hidden)
        self.vision = self._count(vision_parameters(model))
        self.patch_pixels = patch_pixels(model)
        tower = list(tower_layers(model).values())
        self.tower, self.tower_layers = self._count(p for layer in tower for p in layer.parameters()), len(tower)
        self.tower_width = _width(tower[0]) if tower else 1
        sizes = {name: shape.numel() for name, shape in lazy_model.shapes.items()}
        self.largest_tensor = max(sizes.values())
        self.quantization = lazy_model.quantization
        self._quantized_experts = {sizes[name] for name in lazy_model.quantized if name in stacked}
        self._other_quantized = {sizes[name] for name in lazy_model.quantized if name not in stacked}

    def largest_quantized(self, expert_ranks: int) -> int:
        """The elements of the largest tensor that a rank dequantizes at once."""
        return max([0, *self._other_quantized, *(size // expert_ranks for size in self._quantized_experts)])

    def can_divide_experts(self, ranks: int) -> bool:
        """Whether each of so many ranks would get whole experts, and whole blocks of 4-bit weights."""
        in_blocks = () if self.quantization == "int8" else self._quantized_experts
        return self.experts % ranks == 0 and all(size % (ranks * BLOCK) == 0 for size in in_blocks)

    def _count(self, parameters: Iterable[torch.Tensor]) -> ParameterCounts:
        counts = [0, 0, 0]
        for parameter in parameters:
            is_quantized = self._lazy_model.name_of(parameter) in self._lazy_model.quantized
            counts[2 if is_quantized else 0 if parameter.requires_grad else 1] += parameter.numel()
        return ParameterCounts(*counts, counts[2] * BYTES_PER_WEIGHT.get(self._lazy_model.quantization or "", 0))  # type: ignore[call-arg]

    @property
    def _idle_fraction(self) -> float:
        return 1 - self.experts_chosen / self.experts if self.experts else 0

    @property
    def active(self) -> int:
        """The parameters that one token passes through, with any tower's."""
        return self.all.count - round(self.routed.count * self._idle_fraction)

    @property
    def flops_per_token(self) -> float:
        """Of the layers' matmuls, forward and backward. A frozen weight needs no gradient of its own."""
        multiplied = self.active - self.outside_layers.count
        trained = self.all.trainable - self.outside_layers.trainable - self.routed.trainable * self._idle_fraction
        return 4 * multiplied + 2 * trained

    @property
    def flops_per_token_pair(self) -> float:
        """Of causal attention: a document of L tokens costs this times L squared."""
        return 6 * self.layers * self.attention_width

    @property
    def flops_per_target(self) -> float:
        return (6 if self.head_trains else 4) * (1 + self.mtp_layers) * self.vocabulary * self.hidden

    @property
    def relative_attention_cost(self) -> float:
        """What a token pays for each token in its row, relative to all else that it costs."""
        return self.flops_per_token_pair / (self.flops_per_token + self.flops_per_target)

    @property
    def flops_per_pixel(self) -> float:
        """Of the matmuls in the tower's layers. A frozen tower has no backward."""
        return ((4 if self.tower.trainable else 2) * self.tower.count + 2 * self.tower.trainable) / self.patch_pixels

    @property
    def relative_pixel_cost(self) -> float:
        """What one of an image's pixels costs in the tower, relative to a token."""
        return self.flops_per_pixel / (self.flops_per_token + self.flops_per_target)

    def forward_flops_per_token(self, row_length: float) -> float:
        """Of a pass without gradients, as a teacher or a reference model runs."""
        weights = self.active - self.outside_layers.count + self.vocabulary * self.hidden
        return 2 * weights + row_length * self.flops_per_token_pair / 3

    def flops(self, tokens: int, targets: int, squared_lengths: int, pixels: float = 0) -> float:
        return (
            tokens * self.flops_per_token
            + targets * self.flops_per_target
            + squared_lengths * self.flops_per_token_pair
            + pixels * self.flops_per_pixel
        )

    @property
    def rough_activations(self) -> float:
        """About how many values the layers save for each token. `engines.activations` measures it."""
        weights = self.active - (self.outside_layers.count if self.layers else 0)
        norms = _NORM_ACTIVATIONS[self.all.trainable == self.all.count] * self.layers
        routed_inputs = self.experts_chosen * self.moe_layers
        return _ACTIVATIONS_PER_MATMUL_WIDTH * weights / self.hidden + (norms + routed_inputs) * self.hidden

    @property
    def rough_tower_activations(self) -> float:
        """About how many values one of the tower's layers saves for each pixel."""
        weights = self.tower.count / max(self.tower_layers, 1)
        of_matmuls = _ACTIVATIONS_PER_MATMUL_WIDTH * weights / self.tower_width
        return (of_matmuls + _NORM_ACTIVATIONS[True] * self.tower_width) / self.patch_pixels


def _attention_width(layers: list[nn.Module], hidden: int) -> float:
    """The mean width of all query heads together. It is read from the layers, which need not be alike."""
    widths = [
        module.out_features
        for layer in layers
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and re.search(r"\bq_(b_)?proj(\.base_layer)?$", name)
    ]
    return sum(widths) / len(layers) if widths else hidden


def _width(layer: nn.Module) -> int:
    """Of a layer's hidden states: the narrow side of its matrices."""
    return max((min(parameter.shape) for parameter in layer.parameters() if parameter.ndim == 2), default=1)


def _expert_count(block: MoeBlock) -> int:
    if is_fused(block.experts):
        return len(block.experts.down_proj)  # type: ignore[union-attr, arg-type]
    return next((len(parameter) for parameter in block.router.parameters() if parameter.ndim == 2), 0)
