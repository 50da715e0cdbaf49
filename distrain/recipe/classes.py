"""Running a user's Python file, and naming a class or function in it as text and finding it again."""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.errors import RunError, UserError
from distrain.runtime.failures import explained

_FILE_MODULE_PREFIX = "_distrain_file_"
_FRAMES_SHOWN = 4
_BEING_RUN: list[ModuleType] = []


def run_file(path: Path) -> ModuleType:
    """Import a file the way Python runs a script: it can import its neighbours."""
    name = _FILE_MODULE_PREFIX + path.stem.replace(".", "_")
    module = ModuleType(name)
    module.__file__ = str(path.resolve())
    sys.modules[name] = module  # transformers reads a model class's source through its module
    _make_importable(path.resolve().parent)
    _BEING_RUN.append(module)
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), module.__dict__)
    finally:
        _BEING_RUN.pop()
    return module


def reference_to(code: Any) -> Any:
    """`module:name` for an installed module, else `file.py:name`, which another process can find too."""
    if not callable(code):
        return code
    named = code if hasattr(code, "__qualname__") else type(code)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    stands_alone = "." not in named.__module__ and file and "site-packages" not in Path(file).parts
    name = named.__qualname__ if named is code else f"<{named.__name__} object>"
    return f"{file if stands_alone else named.__module__}:{name}"


def find_all(references: Mapping[str, Sequence[Any]]) -> list[list[Any]]:
    """`find_code` for each key's list. A file is run once, so that its functions share its state, such as a judge."""
    module_of = functools.cache(_module_of)
    return [[find_code(each, key, module_of) for each in listed] for key, listed in references.items()]


def find_code(reference: Any, key: str, module_of: Callable[[Path], ModuleType] | None = None) -> Any:
    """The class or function that the recipe's `key` holds or names."""
    if callable(reference):
        return reference
    place, _, name = reference.rpartition(":")
    _make_importable(Path.cwd())
    try:
        module = (module_of or _module_of)(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        found = functools.reduce(getattr, name.split("."), module)
    except (ImportError, OSError, AttributeError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{key}: cannot load {reference} ({error}). Define it at the top level of a file, and write "
            "path/to/file.py:name, or module:name for a module that is installed or in the working directory."
        ) from error
    if not callable(found):
        raise UserError(f"{key}: {reference} is a {type(found).__name__}. Name a function or a class.")
    return found


def _module_of(file: Path) -> ModuleType:
    """The script that is running is not run again: it would start its training or evaluation again, without end."""
    running = [sys.modules["__main__"], *_BEING_RUN]
    same = (each for each in running if Path(getattr(each, "__file__", None) or "").resolve() == file.resolve())
    return next(same, None) or run_file(file)


class UserFunction:
    """A function that a recipe holds or names, and that takes one argument. An error in it says whose it is."""

    def __init__(self, reference: Any, key: str) -> None:
        self._function, self._key = find_code(reference, key), key
        self.name = reference_to(reference).rpartition(":")[2]
        try:
            inspect.signature(self._function).bind(None)
        except TypeError as error:
            raise UserError(f"{key}: {self.name} must take one argument ({error}).") from None

    def __call__(self, argument: Any) -> Any:
        try:
            return self._function(argument)
        except Exception as error:
            if isinstance(explained(error), RunError):  # such as a lost rank, which is not the function's doing
                raise
            frames = "".join(traceback.format_tb(error.__traceback__)[1:][:_FRAMES_SHOWN])
            raise RunError(
                f"{self._key}: {self.name} failed with {type(error).__name__}: {error}\n{frames}"
                "The checkpoints are intact. Fix it, and run the same command."
            ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
