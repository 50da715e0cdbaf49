"""A hash of a user's function or class that changes with its code, and not with the rest of its file."""

import ast
import dis
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from distrain.recipe.classes import reference_to


def code_digest(code: Any) -> str | None:
    """Of the definition and of all that it uses from its own file and that file's neighbours, without comments.

    `code` is a function or class, or its `place:name`. None for an installed library's, and where there is no source.
    """
    while isinstance(code, functools.partial):
        code = code.func
    if callable(code) and not hasattr(code, "__qualname__"):  # an object with `__call__`
        code = type(code)
    place, _, name = reference_to(code).rpartition(":")
    file = _file_of(place)
    try:
        texts = list(_definitions(file, {name.partition(".")[0]}, set())) if file else []
        if not texts and callable(code) and (file or place == "__main__"):  # a lambda, or a notebook's function
            texts = [_text(ast.parse(textwrap.dedent(inspect.getsource(code))))]
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(texts)).encode()) if texts else None


def bound_values_digest(code: Any) -> str | None:
    """Of the numbers and texts that a partial, a closure or default arguments hold. None if there are none.

    What can be changed in place is passed over: it may be state, which differs at a second start in one process.
    """
    values = [f"{name}={value!r}" for name, value in _bound_values(code) if _is_constant(value)]
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(values)).encode()) if values else None


def _bound_values(code: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(code, functools.partial):
        yield from [*enumerate(code.args), *code.keywords.items(), *_bound_values(code.func)]
    elif inspect.isfunction(code):
        yield from [*enumerate(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).items()]
        assigned = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                if name not in assigned:
                    yield name, cell.cell_contents


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _file_of(place: str) -> Path | None:
    if place.endswith(".py"):
        return Path(place)
    imported = getattr(sys.modules.get(place), "__file__", None)
    file = Path(imported) if imported else _module_in(Path.cwd(), place)
    return file if file and "site-packages" not in file.parts else None


def _module_in(folder: Path, module: str) -> Path | None:
    path = folder.joinpath(*module.split("."))
    return next((file for file in (path.parent / f"{path.name}.py", path / "__init__.py") if file.is_file()), None)


def _definitions(file: Path, names: set[str], seen: set[tuple[Path, str]]) -> Iterator[str]:
    """The file's top-level statements that define these names, and in turn those that they use."""
    statements, waiting = ast.parse(file.read_bytes()).body, list(names)
    while waiting:
        name = waiting.pop()
        if (file, name) in seen or name == "recipe":  # its keys are compared one by one, and some may change
            continue
        seen.add((file, name))
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                yield from _imported(file, statement, name, seen)
            elif name in _names_bound_by(statement):
                yield _text(statement)
                waiting += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]


def _imported(
    file: Path, statement: ast.Import | ast.ImportFrom, name: str, seen: set[tuple[Path, str]]
) -> Iterator[str]:
    for alias in (alias for alias in statement.names if (alias.asname or alias.name) == name):
        module = (statement.module if isinstance(statement, ast.ImportFrom) else None) or alias.name
        yield f"{module} {alias.name}"
        if neighbour := _module_in(file.parent, module):
            everything = set().union(*map(_names_bound_by, ast.parse(neighbour.read_bytes()).body))
            yield from _definitions(neighbour, everything if module == alias.name else {alias.name}, seen)


def _names_bound_by(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name):
        return {node.value.id}
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):  # the script that starts the run
        return set()
    return set().union(*map(_names_bound_by, ast.iter_child_nodes(node)))


def _text(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree)
