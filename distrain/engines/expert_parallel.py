"""Expert parallelism: a layer's experts are divided among ranks, and tokens travel to their experts by all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from distrain.kernels.experts import EXPERT_PARALLEL, MATMULS, TokenPermutation, compute_dtype, run_experts

Factors = tuple[torch.Tensor, torch.Tensor]  # of a LoRA adapter on one matrix, each stacked by expert


def parallelize(experts: Any, group: Any, implementation: str) -> None:
    """`experts` already holds only this rank's part of the weights. No token is ever dropped."""
    experts.peers, experts.matmul = group, MATMULS[implementation]
    experts.config._experts_implementation = EXPERT_PARALLEL


@torch.compiler.disable  # the sizes of the messages depend on the routing
def _forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    **adapters: Factors,
) -> torch.Tensor:
    peers = experts.peers
    permutation = TokenPermutation(top_k_index)
    ends_E = permutation.ends(experts.num_experts)
    sent_E = torch.diff(ends_E, prepend=ends_E.new_zeros(1)).long()
    received_E = torch.empty_like(sent_E)  # by sending rank, then by this rank's expert
    dist.all_to_all_single(received_E, sent_E, group=peers)
    sent, received = message_sizes(sent_E, received_E, peers.size())

    def send(values: torch.Tensor) -> torch.Tensor:
        return _exchange(values, received, sent, peers)

    inputs_SD = send(permutation.permute(hidden_states.to(compute_dtype(hidden_states))))
    weights_S = send(top_k_weights.flatten()[permutation.order_S])
    outputs_SD = _run_own_experts(experts, inputs_SD, weights_S, received_E, _own_factors(adapters, peers))
    return permutation.unpermute(_exchange(outputs_SD, sent, received, peers))


def message_sizes(sent_E: torch.Tensor, received_E: torch.Tensor, ranks: int) -> list[list[int]]:
    """Tokens to and from each rank. This is the layer's one host sync."""
    return torch.stack([sent_E, received_E]).view(2, ranks, -1).sum(2).tolist()


def _exchange(values: torch.Tensor, receiving: list[int], sending: list[int], peers: Any) -> torch.Tensor:
    return wait_tensor(all_to_all_single_autograd(values, receiving, sending, peers))


def _own_factors(adapters: dict[str, Factors], peers: Any) -> dict[str, Factors]:
    """An adapter is sharded and gathered with the rest of its layer, since PEFT interleaves the experts in `lora_B`.

    The other ranks' experts get a zero gradient here, and their own when the layer's gradients are reduced.
    """
    rank, size = peers.rank(), peers.size()
    return {name: (down.chunk(size)[rank], up.chunk(size)[rank]) for name, (down, up) in adapters.items()}


def _run_own_experts(
    experts: Any, inputs_SD: torch.Tensor, weights_S: torch.Tensor, counts_E: torch.Tensor, adapters: dict[str, Factors]
) -> torch.Tensor:
    """One row of zeros is added, so that a rank that got no token still runs every matmul and its backward."""
    own = len(counts_E) // experts.peers.size()
    ids_E = torch.arange(len(counts_E), device=counts_E.device) % own
    expert_S = torch.cat([ids_E.repeat_interleave(counts_E, output_size=len(inputs_SD)), ids_E[:1]])
    inputs_SD, weights_S = (torch.cat([t, t.new_zeros(1, *t.shape[1:])]) for t in (inputs_SD, weights_S))
    permutation = TokenPermutation(expert_S[:, None])
    sorted_SD, ends_E = permutation.permute(inputs_SD), permutation.ends(own)
    outputs_SD = run_experts(
        experts, sorted_SD, weights_S[permutation.order_S], permutation.expert_S, ends_E, experts.matmul, **adapters
    )
    return permutation.unpermute(outputs_SD)[:-1]


ALL_EXPERTS_FUNCTIONS.register(EXPERT_PARALLEL, _forward)
