"""Finds the linear layers whose weight a model reads without calling them, which would pass an adapter by.

It reads the model's source, since such a path may run only on a GPU, as Mamba's fused kernels do, and the adapters
must be the same on any hardware.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

_WEIGHT = re.compile(r"self\.([\w.]+)\.weight")
_NOT_ITS_VALUES = ("dtype", "device", "shape", "size", "is_cuda")


def read_directly(model: nn.Module) -> set[str]:
    """The names of the modules whose `weight` the `forward` of a module above them uses."""
    classes: dict[str, Any] = {name: type(module) for name, module in model.named_modules()}
    return {f"{name}.{child}".removeprefix(".") for name, cls in classes.items() for child in _read_by(cls)}


@functools.cache
def _read_by(module_class: type) -> frozenset[str]:
    """In `forward`, and in the methods that it leads to."""
    found, methods = set(), ["forward"]
    for method in methods:  # which grows
        for attribute in _attributes_in(module_class, method):
            if weight := _WEIGHT.fullmatch(ast.unparse(attribute)):
                found.add(weight[1])
            elif ast.unparse(attribute.value) == "self" and attribute.attr not in methods:
                methods.append(attribute.attr)
    return frozenset(found)


def _attributes_in(module_class: type, method: str) -> Iterator[ast.Attribute]:
    for cls in module_class.__mro__:
        function: Any = vars(cls).get(method)
        if inspect.isfunction(function) and not cls.__module__.startswith(("torch.", "transformers.modeling_utils")):
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
            except (OSError, SyntaxError):  # as for a class that was typed into a prompt
                continue
            yield from _attributes(tree)


def _attributes(node: ast.AST) -> Iterator[ast.Attribute]:
    """PEFT turns `pretraining_tp` off, and with it the branches that cut weights into slices."""
    if isinstance(node, ast.Attribute):
        if node.attr in _NOT_ITS_VALUES:
            return
        yield node
    is_off = isinstance(node, ast.If) and "pretraining_tp > 1" in ast.unparse(node.test)
    for child in node.orelse if isinstance(node, ast.If) and is_off else ast.iter_child_nodes(node):
        yield from _attributes(child)
