"""Finds the vision and audio towers of a multimodal model, and takes out those that a run does not use.

No architecture is named here. The model is run on two tokens up to its first decoder layer, and what it has passed by
without calling is a tower or a projector. The class and all other names stay, so adapters fit the whole model.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from distrain.errors import UserError
from distrain.modules.layers import decoder_layers


class _ReachedDecoder(Exception):
    """Ends the trial run at the first decoder layer."""


def find_towers(model: Any) -> list[str]:
    """The names of the modules and parameters that text passes by. `model` is on the meta device."""
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    unused = _unused(model, *_run_up_to_the_decoder(model), model.get_output_embeddings())
    return [paths[parent] + name for parent, name in unused]


def remove_towers(model: Any, names: Iterable[str]) -> None:
    unused = [(model.get_submodule(parent), name) for parent, _, name in (name.rpartition(".") for name in names)]
    for parent, name in unused:
        setattr(parent, name, None)
    try:
        _run_up_to_the_decoder(model)
    except UserError:  # it asks a tower for its device even when there is nothing to send there
        for parent, name in unused:
            vars(parent)[name] = SimpleNamespace(device=torch.device("meta"))
        _run_up_to_the_decoder(model)


def _unused(module: nn.Module, called: set[nn.Module], decoder: nn.Module, head: Any) -> Iterator[tuple[Any, str]]:
    if module is not decoder and decoder in module.modules():  # such as the separator between an image's rows
        yield from ((module, name) for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        parts = set(child.modules())
        if (head in parts or name == "lm_head") and decoder not in parts:
            continue
        if not parts & called:
            comes_later = module is decoder and (isinstance(child, nn.ModuleList) or not decoder_layers(child))
            if not comes_later and any(True for _ in child.parameters()):
                yield module, name
        elif not isinstance(child, nn.ModuleList):
            yield from _unused(child, called, decoder, head)


@torch.no_grad()
def _run_up_to_the_decoder(model: Any) -> tuple[set[nn.Module], nn.Module]:
    """The modules that were called, and the one that holds the decoder layers."""
    holders = {
        layer: model.get_submodule(name.rpartition(".")[0].rpartition(".")[0])
        for name, layer in decoder_layers(model).items()
    }
    called: set[nn.Module] = set()

    def note(module: nn.Module, _: Any) -> None:
        called.add(module)
        if module in holders:
            raise _ReachedDecoder

    zeros = {name: torch.zeros(()).expand(parameter.shape) for name, parameter in model.named_parameters()}  # no memory
    try:
        with ExitStack() as hooks, suppress(_ReachedDecoder):
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(note))
            torch.func.functional_call(
                model.eval(), zeros, kwargs={"input_ids": torch.tensor([[1, 2]]), "use_cache": False}
            )
        return called, next(holders[layer] for layer in holders if layer in called)
    except Exception as error:  # each model complains of a missing image in its own way
        raise UserError(
            f"{type(model).__name__} does not run on text alone ({' '.join(str(error).split())[:200]}), "
            "which distrain needs of every model. Choose another one."
        ) from error
    finally:
        model.train()
