"""Chooses the files of a folder or glob that are data, and the split to take, and says what is left out."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from distrain.data.read.formats import KNOWN_FORMATS, looks_like_data, recognise
from distrain.data.read.records import DataFile
from distrain.data.read.split_names import HELD_OUT_SPLITS, split_named
from distrain.errors import UserError
from distrain.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)

_FILLER_WORDS = {"of", "part", "shard", "data", "dataset", "set", "split"}  # as in test-00000-of-00002
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_MADE_BY_TOOLS = re.compile(
    r"\.git\w*|\.DS_Store|\.cache|\.ipynb_checkpoints|\.lock|\..*\.crc|__pycache__|_SUCCESS|lost\+found|~\$.*"
)
_TOKEN_SUFFIX = re.compile(r"\.(tokens?|tok|raw|dat|ds|npz|mmap|memmap|u?int(16|32)|u16|u32|\d+)")
_NAMED_FILES = 5


@dataclass(frozen=True)
class FolderRules:
    """What the rest of the recipe says about which files are data."""

    output_dir: str | None = None
    evaluated: frozenset[Path] = frozenset()  # the resolved files of data.eval
    drops_bad_files: bool = False  # data.bad_rows=drop


class Listing:
    """The files that a path or glob stands for, with notes and warnings about those that are left out."""

    def __init__(self, pattern: str, rules: FolderRules, cache_root: Path) -> None:
        self.rules, self._cache_root = rules, cache_root
        self.root, self.matches = _matches(pattern)
        self._plainly_left_out: dict[str, list[Path]] = defaultdict(list)
        self._left_out_in_doubt: dict[str, list[Path]] = defaultdict(list)
        self._is_run = cache(self._looks_like_a_run)
        for folder in _searched_folders(pattern, self.root):  # `glob` passes over those that it cannot read
            if not os.access(folder, os.R_OK | os.X_OK) and not _MADE_BY_TOOLS.fullmatch(folder.name):
                self._refuse([folder], "cannot be read (Permission denied)", "Make it readable")

    @property
    def notes(self) -> tuple[str, ...]:
        return _remarks(self._plainly_left_out)

    @property
    def warnings(self) -> tuple[str, ...]:
        return _remarks(self._left_out_in_doubt)

    def leave_out(self, paths: list[Path], why: str) -> None:
        self._plainly_left_out[why] += paths

    def leave_out_unknown(self, paths: list[Path]) -> None:
        """Files of no known format. One that may hold rows is refused."""
        data = {path for path in paths if looks_like_data(path) and not _is_also_readable(path)}
        self._refuse(sorted(data), "may hold rows, but is of no known format", f"Save or rename it as {KNOWN_FORMATS}")
        self.leave_out([path for path in paths if path not in data], "as it is of no known format")

    def leave_out_beside_token_files(self, paths: list[Path]) -> None:
        """One that may be a token file under another suffix is refused."""
        tokens = [path for path in paths if _TOKEN_SUFFIX.fullmatch(path.suffix)]
        self._refuse(tokens, "may hold tokens, but is no .bin or .npy file", "Rename it")
        self.leave_out([path for path in paths if path not in tokens], "as it is no .bin or .npy file")

    def _refuse(self, paths: list[Path], cause: str, fix: str) -> None:
        if paths and not self.rules.drops_bad_files:
            raise UserError(f"{paths[0]} {cause}. {fix}, or name the source's files by a glob that leaves it out.")
        self._left_out_in_doubt[f"as it {cause}"] += paths

    def files_in(self, match: Path) -> list[Path]:
        """A match's files in name order, without hidden ones, the token cache and what runs wrote."""
        below = match.relative_to(self.root).parts
        if not all(self._may_be_data(self.root.joinpath(*below[: depth + 1])) for depth in range(len(below))):
            return []
        if not match.is_dir():
            return [match]
        files = []

        def unreadable(error: OSError) -> None:
            self._refuse([Path(error.filename)], f"cannot be read ({error.strerror})", "Make it readable")

        for parent, folders, names in os.walk(match, onerror=unreadable, followlinks=True):
            here = Path(parent)
            folders[:] = [n for n in folders if self._is_visible(here / n, "__") and not _leads_back(here / n)]
            files += [here / name for name in names if self._is_visible(here / name, "~$")]
        return sorted(files)

    def without_other_files(self, files: list[DataFile]) -> list[DataFile]:
        """Beside files of rows, READMEs, scripts and logs are no data."""
        paths = {file.path for file in files}
        packed = [file.path for file in files if file.compression and file.path.with_suffix("") in paths]
        files = self._without(files, packed, "as it lies beside its unpacked copy")
        if not any(file.format != "text" and not _ABOUT_THE_DATA.fullmatch(file.path.name) for file in files):
            return files
        about = {file.path for file in files if _ABOUT_THE_DATA.fullmatch(file.path.name)}
        self.leave_out(sorted(about), "as it describes the data")
        files = [file for file in files if file.path not in about]
        code = [file.path for file in files if _is_code(file)]
        return self._without(
            files, code, "as source code or a log beside files of rows (name it as a source to learn it)"
        )

    def of_split(self, files: list[DataFile], role: str) -> list[DataFile]:
        """Where the names tell splits apart, only the files of the split that `role` takes."""
        splits = {file.path: self._split_of(file) for file in files}
        held_out = [file for file in files if splits[file.path] in HELD_OUT_SPLITS]
        is_sure = "train" in splits.values()
        if len(held_out) == len(files) or any(map(_is_code, files)):
            held_out = []
        unsure = [] if is_sure or not held_out else self._named_for_more_than_a_split(held_out, files)
        sure = sorted({file.path for file in held_out} - {file.path for file in unsure})
        if role == "eval":
            wanted = next((split for split in HELD_OUT_SPLITS if split in map(splits.get, sure)), None)
            others = [path for path, split in splits.items() if wanted and split != wanted]
            return self._without(files, others, f"as it is not of the {wanted} split")
        to_use = "(name it as a source to train on it)"
        files = self._without(files, sure, f"as a held-out split {to_use}")
        of_rows = {file.path for file in unsure if file.format != "text"}  # a document's name is its title
        self._left_out_in_doubt[f"as its name may be that of a held-out split {to_use}"] += sorted(of_rows)
        files = [file for file in files if file.path not in of_rows]
        evaluated = [
            file.path for file in files if self.rules.evaluated and file.path.resolve() in self.rules.evaluated
        ]
        return self._without(files, evaluated, "as data.eval has it") if len(evaluated) < len(files) else files

    def _named_for_more_than_a_split(self, held_out: list[DataFile], files: list[DataFile]) -> list[DataFile]:
        """Such as `dev_tools.jsonl`; not `test.jsonl`, `test/a.jsonl`, or `sums_test.jsonl` beside `sums.jsonl`."""
        names = {frozenset(), *map(_name_words, files)}

        def is_only_a_split(file: DataFile) -> bool:
            if any(map(split_named, file.path.relative_to(self.root).parts[:-1])):
                return True
            rest = frozenset(word for word in _name_words(file) if not split_named(word))
            return rest != _name_words(file) and rest in names

        return [file for file in held_out if not is_only_a_split(file)]

    def _without(self, files: list[DataFile], paths: list[Path], why: str) -> list[DataFile]:
        self.leave_out(paths, why)
        gone = set(paths)
        return [file for file in files if file.path not in gone]

    def _split_of(self, file: DataFile) -> str | None:
        """A folder below the root that is named as a split, else the path's last word that is. Code has none."""
        path = file.path.relative_to(self.root)
        splits = map(split_named, [*path.parts[:-1], *reversed(_words(str(path)))])
        return None if _is_code(file) or ".md" in path.suffixes else next(filter(None, splits), None)

    def _is_visible(self, path: Path, hiding_prefix: str) -> bool:
        if _MADE_BY_TOOLS.fullmatch(path.name) or not self._may_be_data(path):
            return False
        if is_hidden := path.name.startswith((".", hiding_prefix)):
            self.leave_out([path], "as its name starts with . or __")
        return not is_hidden

    def _may_be_data(self, path: Path) -> bool:
        """Neither the token cache, nor a run's folder, nor a file that a run wrote into the root."""
        if self._is_run(self.root) and path.parent == self.root and _is_written_by_a_run(path):
            return False
        return not (os.path.isdir(path) and (self._is_run(path) or path.absolute() == self._cache_root))  # noqa: PTH112

    def _looks_like_a_run(self, folder: Path) -> bool:
        if self.rules.output_dir and folder.resolve() == Path(self.rules.output_dir).expanduser().resolve():
            return True
        run = RunFolder(folder)
        is_run = os.access(folder, os.X_OK) and (
            run.is_run or (run.default_recipe_file.exists() and (run.slurm.exists() or run.lock_file.exists()))
        )
        if is_run and folder != self.root:
            self.leave_out([folder], "as the output_dir of a run")
        return is_run


def choose_split(splits: list[str], asked: str | None, role: str, label: str) -> str:
    usual = ["train"] if role == "train" else HELD_OUT_SPLITS
    wanted = [asked] if asked else [*usual, *(splits if len(splits) == 1 else [])]
    if found := next((split for split in wanted if split in splits), None):
        if role == "train" and not asked and found in HELD_OUT_SPLITS:
            log.warning(f"{label}: its only split is {found!r}, which is usually held out, and is trained on here")
        return found
    raise UserError(
        f"{label} has no split {wanted[0]!r}; it has {', '.join(splits)}. Set split in the source of data.{role}."
    )


def listed(paths: Sequence[Path | str]) -> str:
    paths = list(dict.fromkeys(paths))
    more = f" and {len(paths) - _NAMED_FILES:,} more" if len(paths) > _NAMED_FILES else ""
    return ", ".join(map(str, paths[:_NAMED_FILES])) + more


def _matches(pattern: str) -> tuple[Path, list[Path]]:
    """The longest start of the pattern that exists, which is taken literally, and what the whole matches."""
    path = Path(pattern).expanduser()
    root = next(start for start in (path, *path.parents) if os.path.exists(start) or start == start.parent)  # noqa: PTH110
    if root == path:
        return root, [path]
    rest = str(path.relative_to(root))
    if matches := glob.glob(rest, root_dir=root, recursive=True):  # noqa: PTH207 - Path.glob skips links
        return root, sorted(root / match for match in matches)
    what = "No file matches" if glob.has_magic(pattern) else "There is no file or folder"
    raise UserError(f"{what} {pattern}. Correct the path; a relative one starts at {Path.cwd()}.")


def _searched_folders(pattern: str, root: Path) -> list[Path]:
    """The folders in which a glob looks for its last part."""
    folders = Path(pattern).expanduser().relative_to(root).parent
    if not folders.parts:
        return []
    return [root / match for match in glob.glob(f"{folders}/", root_dir=root, recursive=True)]  # noqa: PTH207


def _remarks(left_out: dict[str, list[Path]]) -> tuple[str, ...]:
    return tuple(f"left out, {why}: {listed(paths)}" for why, paths in left_out.items() if paths)


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def _name_words(file: DataFile) -> frozenset[str]:
    name = Path(file.path.stem) if file.compression else file.path
    return frozenset(_words(name.stem)) - _FILLER_WORDS


def _is_also_readable(path: Path) -> bool:
    """Whether a file is beside one of its name that is read, as a spreadsheet is beside its export."""
    return any(map(recognise, path.parent.glob(f"{glob.escape(path.stem)}.*")))


def _is_code(file: DataFile) -> bool:
    return file.format == "text" and not file.is_prose


def _is_written_by_a_run(path: Path) -> bool:
    run = RunFolder(path.parent)
    return path in vars(run).values() or ("trace" in path.name and path in run.trace_files())


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.resolve() == parent.resolve() for parent in folder.absolute().parents)
