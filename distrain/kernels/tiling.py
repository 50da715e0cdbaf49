"""Runs MLPs, experts and norms on a tile of tokens at a time, so that their inner values never exist for all tokens.

Each tile is checkpointed. A module is tiled only if a module of its class has been seen to keep the tokens apart.
"""

import functools
import math
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from distrain.modules.in_place import extend
from distrain.modules.moe import is_fused, moe_blocks

_CANDIDATE = re.compile("(MLP|Mlp|FeedForward|FFN|Norm)$")


def tile_modules(model: Any, classes: Collection[str], tokens: int | None) -> list[nn.Module]:
    """Returns the modules of `classes`, which `tokenwise_classes` found. Their `tile_tokens` may be changed later."""
    hidden = model.get_input_embeddings().weight.shape[1]
    modules = [module for module in _candidates(model) if type(module).__name__ in classes]
    for module in modules:
        extend(module, _TiledExperts if is_fused(module) else _Tiled)
        vars(module).update(tile_tokens=tokens, token_width=hidden)
    return modules


def tokenwise_classes(model: Any, run: Callable[[], object]) -> frozenset[str]:
    """The names of those whose modules can run in tiles. `run` takes the model through one forward pass."""
    found: dict[str, bool] = {}

    def examine(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (name := type(module).__name__) not in found:
            found[name] = is_fused(module)
            with suppress(Exception):  # it takes or returns more than one tensor, or needs its input's own shape
                found[name] = found[name] or _keeps_tokens_apart(module, *args, *kwargs.values(), output=output)

    with ExitStack() as hooks:
        for module in _candidates(model):
            hooks.enter_context(module.register_forward_hook(examine, with_kwargs=True))
        run()
    return frozenset(name for name, passed in found.items() if passed)


def _keeps_tokens_apart(module: nn.Module, hidden: torch.Tensor, *, output: torch.Tensor) -> bool:
    """One token is NaN, which shows even the faintest leak into the others."""
    hidden_TD, middle = hidden.flatten(0, -2).clone(), hidden.shape[:-1].numel() // 2
    hidden_TD[middle] = torch.nan
    agrees_T = torch.isclose(_on_tile(module.forward, hidden.ndim, hidden_TD), output.flatten(0, -2), 1e-2, 1e-3).all(1)
    return int(agrees_T.sum()) == len(agrees_T) - 1


def _candidates(model: nn.Module) -> list[nn.Module]:
    """A router must see all the tokens at once, for its decisions to be recorded."""
    blocks = moe_blocks(model)
    routing = {module for block in blocks for module in block.router.modules()}
    named = (module for module in model.modules() if _CANDIDATE.search(type(module).__name__) or is_fused(module))
    return [module for module in named if routing.isdisjoint(module.modules())]


def _on_tile(forward: Callable[..., torch.Tensor], dimensions: int, hidden_TD: torch.Tensor) -> torch.Tensor:
    return forward(hidden_TD) if dimensions == 2 else forward(hidden_TD[None]).squeeze(0)


class _Tiled:
    tile_tokens: int | None
    token_width: int  # a norm of each attention head sees a token as several short vectors

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if not self.tile_tokens:
            return forward(*args, **kwargs)
        hidden, *others = (*args, *kwargs.values())
        values = self.tile_tokens * max(self.token_width, hidden.shape[-1])
        if others or hidden.numel() <= values:
            return forward(*args, **kwargs)
        on_tile = functools.partial(_on_tile, forward, hidden.ndim)
        return _in_tiles(on_tile, [hidden.flatten(0, -2)], -(-hidden.numel() // values)).unflatten(0, hidden.shape[:-1])


class _TiledExperts:
    tile_tokens: int | None

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor, **adapters: Any
    ) -> torch.Tensor:
        forward = functools.partial(super().forward, **adapters)  # type: ignore[misc]
        if not self.tile_tokens:
            return forward(hidden_states, top_k_index, top_k_weights)
        inputs, count = [hidden_states, top_k_index, top_k_weights], -(-len(hidden_states) // self.tile_tokens)
        if peers := getattr(self, "peers", None):
            count = most_among(peers, count, hidden_states.device)
        return _in_tiles(forward, inputs, count) if count > 1 else forward(*inputs)


@torch.compiler.disable
def most_among(peers: Any, count: int, device: torch.device) -> int:
    """With expert parallelism each tile is an exchange, so all peers must have as many."""
    counts = torch.full((1,), count, device=device)
    dist.all_reduce(counts, dist.ReduceOp.MAX, peers)
    return int(counts)


@torch.compiler.disable  # or the layer would be compiled anew for each number of tiles
def _in_tiles(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], count: int) -> torch.Tensor:
    sizes = [math.ceil((len(inputs[0]) - index) / count) for index in range(count)]
    tiles = list(zip(*(tensor.split(sizes) for tensor in inputs), strict=True))
    if not torch.is_grad_enabled():
        return torch.cat([function(*tile) for tile in tiles])
    # The inputs are saved whole, before any tile runs. A checkpointed layer's second pass ends with the last tensor
    # that it saves, so it leaves out a closing MLP, which would otherwise run three times.
    anchor = _Save.apply(torch.empty(0, requires_grad=True), *(tensor.detach() for tensor in inputs))
    restored = functools.cache(lambda: [tensor.split(sizes) for tensor in anchor.grad_fn.saved_tensors])
    places = {id(part): (which, index) for index, tile in enumerate(tiles) for which, part in enumerate(tile)}

    def unpack(saved: Any) -> torch.Tensor:
        return restored()[saved[0]][saved[1]] if isinstance(saved, tuple) else saved

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: places.get(id(tensor), tensor), unpack):
        return torch.cat([checkpoint(function, *tile, use_reentrant=False) for tile in tiles])


class _Save(torch.autograd.Function):
    """Saves tensors under whatever hooks are in force. Its result is no part of the loss, so it has no backward."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()
