"""Routed experts as grouped matmuls: permute the tokens by expert, run one matmul for each, and unpermute.

It goes in through the experts registry of transformers. Unlike the stock grouped path it multiplies in the run's
precision whatever the weights' dtype, and its backward adds in a fixed order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from distrain.modules.moe import expert_matrices

LOOPED, GROUPED, SHAPES_ONLY = "distrain_looped", "distrain_grouped", "distrain_shapes_only"
EXPERT_PARALLEL = "distrain_expert_parallel"  # which engines/expert_parallel.py registers

# (inputs_SD, weight_EDF, ends_E) -> outputs_SF, where ends_E says where each expert's run of inputs ends.
GroupedMatmul = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def grouped_matmul(inputs_SD: torch.Tensor, weight_EDF: torch.Tensor, ends_E: torch.Tensor) -> torch.Tensor:
    return F.grouped_mm(inputs_SD, weight_EDF, offs=ends_E)


@torch.compiler.disable
def looped_matmul(inputs_SD: torch.Tensor, weight_EDF: torch.Tensor, ends_E: torch.Tensor) -> torch.Tensor:
    """For CPUs, where reading the ends is free, and for the dtypes and GPUs that have no grouped kernel."""
    return _Loop.apply(inputs_SD, weight_EDF, torch.diff(ends_E, prepend=ends_E.new_zeros(1)).tolist())


MATMULS: dict[str, GroupedMatmul] = {LOOPED: looped_matmul, GROUPED: grouped_matmul}
# For measuring memory on fake tensors of any dtype: it saves what the other two save.
MATMULS[SHAPES_ONLY] = lambda inputs_SD, weight_EDF, _: inputs_SD @ weight_EDF[0]


class _Loop(torch.autograd.Function):
    """Writes each matmul's result straight into its place, where autograd would join the pieces with a copy."""

    @staticmethod
    def forward(ctx: Any, inputs_SD: torch.Tensor, weight_EDF: torch.Tensor, counts: list[int]) -> torch.Tensor:
        ctx.save_for_backward(inputs_SD if ctx.needs_input_grad[1] else None, weight_EDF)
        ctx.counts = counts
        return _multiply_runs(inputs_SD, weight_EDF, counts)

    @staticmethod
    def backward(ctx: Any, gradient_SF: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        inputs_SD, weight_EDF = ctx.saved_tensors
        weight_gradient = None
        if inputs_SD is not None:
            weight_gradient = torch.empty_like(weight_EDF)
            runs = zip(inputs_SD.split(ctx.counts), gradient_SF.split(ctx.counts), weight_gradient, strict=True)
            for inputs, gradient, place in runs:
                torch.mm(inputs.T, gradient, out=place)
        return _multiply_runs(gradient_SF, weight_EDF.mT, ctx.counts), weight_gradient, None


def _multiply_runs(inputs_SD: torch.Tensor, weight_EDF: torch.Tensor, counts: list[int]) -> torch.Tensor:
    outputs_SF = inputs_SD.new_empty(len(inputs_SD), weight_EDF.shape[2])
    for inputs, weight, place in zip(inputs_SD.split(counts), weight_EDF, outputs_SF.split(counts), strict=True):
        torch.mm(inputs, weight, out=place)
    return outputs_SF


class TokenPermutation:
    """The order that sorts all tokens' expert choices by expert, and the way back."""

    def __init__(self, chosen_TK: torch.Tensor) -> None:
        self.expert_S, self.order_S = chosen_TK.flatten().sort(stable=True)
        steps_S = torch.arange(len(self.order_S), device=chosen_TK.device)
        self.token_S = self.order_S // chosen_TK.shape[1]
        self.place_TK = torch.empty_like(steps_S).scatter(0, self.order_S, steps_S).view_as(chosen_TK)

    def ends(self, experts: int) -> torch.Tensor:
        ids_E = torch.arange(experts, device=self.expert_S.device)
        return torch.searchsorted(self.expert_S, ids_E, right=True, out_int32=True)

    def permute(self, hidden_TD: torch.Tensor) -> torch.Tensor:
        return _Permute.apply(hidden_TD, self.token_S, self.place_TK)

    def unpermute(self, outputs_SD: torch.Tensor) -> torch.Tensor:
        return _Unpermute.apply(outputs_SD, self.token_S, self.place_TK)


def _sum_by_token(values_SD: torch.Tensor, place_TK: torch.Tensor) -> torch.Tensor:
    if values_SD.device.type == "cpu" and not torch.compiler.is_compiling():
        return F.embedding_bag(place_TK, values_SD.detach(), mode="sum")  # one sweep, with no copy in between
    return values_SD[place_TK].sum(1, dtype=values_SD.dtype)


class _Permute(torch.autograd.Function):
    """`_Permute` and `_Unpermute` are each other's backward, so neither scatters with atomic adds."""

    @staticmethod
    def forward(ctx: Any, hidden_TD: torch.Tensor, token_S: torch.Tensor, place_TK: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(place_TK)
        return hidden_TD.index_select(0, token_S)

    @staticmethod
    def backward(ctx: Any, gradient_SD: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _sum_by_token(gradient_SD, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs_SD: torch.Tensor, token_S: torch.Tensor, place_TK: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(token_S)
        return _sum_by_token(outputs_SD, place_TK)

    @staticmethod
    def backward(ctx: Any, gradient_TD: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient_TD.index_select(0, *ctx.saved_tensors), None, None


def compute_dtype(hidden: torch.Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


class _QuantizedMatmul(torch.autograd.Function):
    """Dequantizes again in backward. Autograd would keep all the experts of all the layers dequantized until then."""

    @staticmethod
    def forward(
        ctx: Any, inputs_SD: torch.Tensor, ends_E: torch.Tensor, experts: Any, matrix: str, matmul: GroupedMatmul
    ) -> torch.Tensor:
        ctx.save_for_backward(ends_E)
        ctx.experts, ctx.matrix, ctx.matmul = experts, matrix, matmul
        return matmul(inputs_SD, _inputs_by_outputs(experts, matrix, inputs_SD.dtype), ends_E)

    @staticmethod
    def backward(ctx: Any, gradient_SF: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight_EDF = _inputs_by_outputs(ctx.experts, ctx.matrix, gradient_SF.dtype)
        return ctx.matmul(gradient_SF.contiguous(), weight_EDF.mT, *ctx.saved_tensors), None, None, None, None


def _inputs_by_outputs(experts: Any, matrix: str, dtype: torch.dtype) -> torch.Tensor:
    weight = getattr(experts, matrix).to(dtype)
    return weight if experts.is_transposed else weight.mT


def run_experts(
    experts: Any,
    inputs_SD: torch.Tensor,
    weights_S: torch.Tensor,
    expert_S: torch.Tensor,
    ends_E: torch.Tensor,
    matmul: GroupedMatmul,
    **adapters: tuple[torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    """The weighted outputs of the experts that this module holds, for inputs that are sorted by expert."""
    dtype = inputs_SD.dtype
    if matmul is looped_matmul:  # it reads them on the host: one sync serves all of the layer's matmuls
        ends_E = ends_E.cpu()

    def project(inputs: torch.Tensor, matrix: str) -> torch.Tensor:
        inputs = inputs.to(dtype)
        if hasattr(experts, "parametrizations"):
            outputs = _QuantizedMatmul.apply(inputs, ends_E, experts, matrix, matmul)
        else:
            outputs = matmul(inputs, _inputs_by_outputs(experts, matrix, dtype), ends_E)
        if factors := adapters.get(f"{matrix}_factors"):
            outputs = outputs + matmul(matmul(inputs, factors[0].to(dtype), ends_E), factors[1].to(dtype), ends_E)
        return outputs + getattr(experts, f"{matrix}_bias")[expert_S].to(dtype) if experts.has_bias else outputs

    up, down = expert_matrices(experts)
    inner_SF = (experts._apply_gate if experts.has_gate else experts.act_fn)(project(inputs_SD, up))
    weights_S1 = weights_S.to(dtype)[:, None]
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(project(inner_SF, down), expert_S) * weights_S1
    if experts.has_bias:
        return project(inner_SF, down) * weights_S1
    return project(inner_SF * weights_S1, down)  # weighting first spares backward from keeping the wide outputs


def _forward_with(matmul: GroupedMatmul) -> Callable[..., torch.Tensor]:
    def forward(
        experts: Any,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        **adapters: Any,
    ) -> torch.Tensor:
        permutation = TokenPermutation(top_k_index)
        inputs_SD = permutation.permute(hidden_states.to(compute_dtype(hidden_states)))
        weights_S = top_k_weights.flatten()[permutation.order_S]
        ends_E = permutation.ends(experts.num_experts)
        return permutation.unpermute(
            run_experts(experts, inputs_SD, weights_S, permutation.expert_S, ends_E, matmul, **adapters)
        )

    return forward


for _name, _product in MATMULS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, _forward_with(_product))
