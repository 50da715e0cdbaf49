"""Running a user's Python file, and naming a class in it as text and finding it again."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType

from distrain.errors import UserError

_FILE_MODULE_PREFIX = "_distrain_file_"


def run_file(path: Path) -> ModuleType:
    """Import a file the way Python runs a script: it can import its neighbours."""
    name = _FILE_MODULE_PREFIX + path.stem.replace(".", "_")
    module = ModuleType(name)
    module.__file__ = str(path.resolve())
    sys.modules[name] = module  # transformers reads a model class's source through its module
    _make_importable(path.resolve().parent)
    exec(compile(path.read_bytes(), module.__file__, "exec"), module.__dict__)
    return module


def class_reference(cls: type) -> str:
    """`module:Class` for an installed module, else `file.py:Class`, which another process can find too."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    stands_alone = "." not in cls.__module__ and file and "site-packages" not in Path(file).parts
    return f"{file if stands_alone else cls.__module__}:{cls.__qualname__}"


def find_class(reference: type | str) -> type:
    if isinstance(reference, type):
        return reference
    place, _, name = reference.rpartition(":")
    _make_importable(Path.cwd())
    try:
        module = run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        return functools.reduce(getattr, name.split("."), module)  # type: ignore[return-value]
    except (ImportError, OSError, AttributeError) as error:
        raise UserError(
            f"model.model_class: cannot load {reference} ({error}). Write it as module:Class, with the module "
            "installed or in the working directory, or as path/to/file.py:Class."
        ) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
