"""`distrain init`: list or copy what ships with distrain, or convert another trainer's file. It replaces no file."""

import argparse
import ast
import difflib
import shlex
from pathlib import Path
from typing import Literal

from distrain.cli.arguments import positive_int
from distrain.errors import UserError
from distrain.runtime.bundled import bundled
from distrain.runtime.local_paths import refuse_url

FOLDERS: dict[Literal["ds_configs", "launch"], str] = {
    "ds_configs": "DeepSpeed configs, for layout.deepspeed",
    "launch": "Accelerate config files and sbatch scripts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="what to copy here; with --from, the recipe to write")
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="FILE", help="another trainer's settings to convert"
    )
    parser.add_argument("--ranks", type=positive_int, metavar="N", help="GPUs that it ran on (default: 1)")


def run(args: argparse.Namespace) -> None:
    refuse_url(args.name or "")
    name = args.name and args.name.removesuffix("/").removesuffix(".py")
    if args.source:
        _convert(args.source, Path(f"{name or args.source.stem}.py"), args.ranks or 1)
    elif args.ranks:
        raise UserError("--ranks works out the batch of a converted file. Add --from FILE, or leave it out.")
    elif not name:
        _list()
    elif name in FOLDERS:
        _write_new(_files_under(bundled(name), Path(name)))
    else:
        _copy_recipe(name)


def _recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("recipes").glob("[!_]*.py"))}


def _list() -> None:
    print("Recipes:")
    for name, path in _recipes().items():
        docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
        print(f"  {name:20}{docstring.splitlines()[0] if docstring else ''}")
    print("Folders:")
    for folder, purpose in FOLDERS.items():
        print(f"  {folder:20}{purpose}")
    print("`distrain init NAME` copies one here; `distrain init --from FILE` converts another trainer's settings.")


def _copy_recipe(name: str) -> None:
    recipes = _recipes()
    if name not in recipes:
        nearest = difflib.get_close_matches(name, [*recipes, *FOLDERS], n=1, cutoff=0)[0]
        fix = f"To convert it, pass --from {name}" if Path(name).is_file() else f"The nearest is {nearest}"
        raise UserError(f"Nothing bundled is called {name}. {fix}; `distrain init` lists them all.")
    recipe, samples = Path(f"{name}.py"), Path("samples", name)
    _write_new({recipe: recipes[name].read_bytes()} | _files_under(bundled("recipes") / samples, samples))
    _say_how_to_train(recipe)


def _convert(source: Path, recipe: Path, ranks: int) -> None:
    from distrain.commands.convert.python_recipe import convert

    converted = convert(source, ranks)
    _write_new({recipe: converted.source.encode()})
    print(*converted.report, sep="\n")
    _say_how_to_train(recipe)


def _say_how_to_train(recipe: Path) -> None:
    print(f"Train with: accelerate launch -m distrain {shlex.quote(str(recipe))}")


def _files_under(folder: Path, copy: Path) -> dict[Path, bytes]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    return {copy / path.relative_to(folder): path.read_bytes() for path in files}


def _write_new(files: dict[Path, bytes]) -> None:
    """Nothing is written if a file of the user's is in the way. An identical one is not in the way."""
    new = {path: content for path, content in files.items() if not (path.is_file() and path.read_bytes() == content)}
    if taken := [str(path) for path in new if path.exists() or path.is_symlink()]:
        raise UserError(f"{', '.join(taken)}: already here, with other content. Move it away, or use another folder.")
    for path, content in new.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Use another folder.") from error
    for path in files:
        print(f"Wrote {path}" if path in new else f"Already here: {path}")
