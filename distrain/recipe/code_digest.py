"""A hash of a user's function or class that changes with its code, and not with the rest of its file."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from distrain.recipe.classes import reference_to


def code_digest(code: Any) -> str | None:
    """Of the definition and of all that it uses from its own file and that file's neighbours, without comments.

    `code` is a function or class, or its `place:name`. None for an installed library's, and where there is no source.
    """
    place, _, name = reference_to(code).rpartition(":")
    file = _file_of(place)
    try:
        texts = list(_definitions(file, {name.partition(".")[0]}, set())) if file else []
        if not texts and callable(code) and (file or place == "__main__"):  # a lambda, or a notebook's function
            texts = [_text(ast.parse(textwrap.dedent(inspect.getsource(code))))]
    except (OSError, SyntaxError, TypeError, ValueError):
        return None
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(texts)).encode()) if texts else None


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
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):  # the script that starts the run
        return set()
    return set().union(*map(_names_bound_by, ast.iter_child_nodes(node)))


def _text(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree)
