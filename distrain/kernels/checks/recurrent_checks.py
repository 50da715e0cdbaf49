"""Checks the kernels of recurrent layers, which transformers takes from other packages wherever they are installed."""

import functools
import importlib.util
import inspect
import re
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from distrain.data.micro_batch import collate
from distrain.errors import UserError
from distrain.kernels.base import KernelConfig, Unsupported
from distrain.kernels.checks.device_checks import check_layers
from distrain.kernels.checks.trial import KernelTrial
from distrain.runtime.recurrent_packages import RECURRENT_PACKAGES, package_failure

_ROUNDING_LEAK = 1e-3  # Mamba's kernels reset their state by terms that cancel


def refuse_failing_packages(trial: KernelTrial) -> None:
    """The stock model calls an installed package too, so a run cannot do without one that fails."""
    installed = set(filter(importlib.util.find_spec, RECURRENT_PACKAGES))
    if not installed or not any(installed & {*_packages_of(cls)} for cls in {*map(type, trial.model.modules())}):
        return
    try:
        _run_as_in_training(trial)
    except Exception as error:  # any other failure is for the kernels' own checks to report
        if message := package_failure(error):
            raise UserError(message) from error


def _run_as_in_training(trial: KernelTrial) -> None:
    """In the run's precision and, if the run trains, in training mode and with backward."""
    trains = any(parameter.requires_grad for parameter in trial.meta_model.parameters())
    embedding = trial.model.train(trains).get_input_embeddings()
    try:
        with embedding.register_forward_hook(lambda _, __, embedded: embedded.requires_grad_(trains)), trial.autocast():
            logits = trial.forward(KernelConfig())(collate(trial.rows[1:], packed=False, device=trial.device)).logits
        if trains:
            logits.sum().backward()
    finally:
        trial.model.eval()


def recurrent_packages(trial: KernelTrial, kernels: KernelConfig) -> dict[str, list[str]]:
    """For each class of recurrent module whose code can use a package's kernels, those packages."""
    reasons = kernels.packing.per_document
    classes = {type(module) for module in trial.model.modules() if reasons.get(type(module).__name__) == "state"}
    return {cls.__name__: packages for cls in classes if (packages := _packages_of(cls))}


def _packages_of(cls: type) -> list[str]:
    """Those that the source file of a class names, or of the class that it extends under the same name."""
    stock = next(base for base in cls.__mro__[::-1] if base.__name__ == cls.__name__)
    try:
        source = inspect.getsource(importlib.import_module(stock.__module__))
    except (ImportError, OSError, TypeError):  # a class of the user's, as from a notebook
        return []
    return [package for package in RECURRENT_PACKAGES if re.search(rf'"{package}"|from {package}\b', source)]


def check_recurrent_kernels(trial: KernelTrial, kernels: KernelConfig) -> None:
    wanted = {package for packages in kernels.setting("recurrent").values() for package in packages}
    if missing := [RECURRENT_PACKAGES[package] for package in sorted(wanted) if not importlib.util.find_spec(package)]:
        raise Unsupported(f"pip install {' '.join(missing)}")
    check_layers(trial, kernels)
    modules = [module for module in trial.model.modules() if type(module).__name__ in kernels.setting("recurrent")]
    for module in {type(module): module for module in modules}.values():
        hook = functools.partial(_require_a_reset, len(trial.rows[0]))
        with module.register_forward_hook(hook, with_kwargs=True), trial.autocast():
            trial.run(trial.rows, kernels)


@torch.enable_grad()
def _require_a_reset(start: int, module: nn.Module, args: Any, kwargs: dict[str, Any], _: Any) -> None:
    """A row's first token must not depend on the row before. A state that fades fast would pass for rounding."""
    kwargs = dict(kwargs)
    hidden_BLD = (args[0] if args else kwargs.pop("hidden_states")).detach().requires_grad_()
    first_D = tree_leaves(module.forward(hidden_BLD, *args[1:], **kwargs))[0][0, start]
    (gradient_BLD,) = torch.autograd.grad(first_D.float().square().sum(), hidden_BLD)
    if not gradient_BLD[0, :start].norm() <= _ROUNDING_LEAK * gradient_BLD[0, start].norm():
        raise Unsupported("they carry state from one row into the next")
