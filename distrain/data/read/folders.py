"""Chooses the files of a folder or glob that are data, and the split to take, and says what is left out."""

import glob
import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from distrain.data.read.fields import HELD_OUT_SPLITS
from distrain.data.read.records import DataFile
from distrain.errors import UserError
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact

log = logging.getLogger(__name__)

_SPLITS = {split: split for split in ("train", *HELD_OUT_SPLITS)}
_SPLITS |= {"training": "train", "testing": "test", "evaluation": "eval", "holdout": "test", "heldout": "test"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_MADE_BY_TOOLS = re.compile(
    r"\.git\w*|\.DS_Store|\.cache|\.ipynb_checkpoints|\.lock|\..*\.crc|__pycache__|_SUCCESS|~\$.*"
)
_NAMED_FILES = 5


@dataclass(frozen=True)
class FolderRules:
    """What the rest of the recipe says about which files are data."""

    output_dir: str | None = None
    evaluated: frozenset[Path] = frozenset()  # the resolved files of data.eval
    lenient: bool = False  # a run of the first release goes on with the files that it started with


class Listing:
    """The files that a path or glob stands for, with the warnings about those that are left out."""

    def __init__(self, pattern: str, rules: FolderRules, cache_root: Path) -> None:
        self.rules, self._cache_root = rules, cache_root
        self.root, self.matches = _matches(pattern, rules.lenient)
        self._remarks: dict[str, list[Path]] = defaultdict(list)
        self._is_run = cache(self._looks_like_a_run)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(f"{remark}: {listed(paths)}" for remark, paths in self._remarks.items() if paths)

    def leave_out(self, paths: list[Path], why: str) -> None:
        self._remarks[f"left out, {why}"] += paths

    def files_in(self, match: Path) -> list[Path]:
        """A match's files in name order, without hidden ones, the token cache and what runs wrote."""
        below = match.relative_to(self.root).parts
        if not all(self._may_be_data(self.root.joinpath(*below[: depth + 1])) for depth in range(len(below))):
            return []
        if not match.is_dir():
            return [match]
        files = []

        def unreadable(error: OSError) -> None:
            self.leave_out([Path(error.filename)], f"as it cannot be read ({error.strerror})")

        for parent, folders, names in os.walk(match, onerror=unreadable, followlinks=True):
            here = Path(parent)
            folders[:] = [n for n in folders if self._is_visible(here / n, "__") and not _leads_back(here / n)]
            files += [here / name for name in names if self._is_visible(here / name, "~$")]
        return sorted(files)

    def without_other_files(self, files: list[DataFile]) -> list[DataFile]:
        """Beside files of rows, READMEs, scripts and logs are no data."""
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
        held_out = [path for path, split in splits.items() if split in HELD_OUT_SPLITS]
        has_splits = bool(held_out) and "train" in splits.values() and not any(map(_is_code, files))
        if role == "eval":
            wanted = next((split for split in HELD_OUT_SPLITS if split in splits.values()), None)
            others = [path for path, split in splits.items() if split != wanted and has_splits]
            return self._without(files, others, f"as it is not of the {wanted} split")
        if has_splits:
            files = self._without(files, held_out, "as a held-out split (name it as a source to train on it)")
        evaluated = [
            file.path for file in files if self.rules.evaluated and file.path.resolve() in self.rules.evaluated
        ]
        if len(evaluated) < len(files):
            files = self._without(files, evaluated, "as data.eval has it")
        if not has_splits and len(held_out) < len(splits):
            kept = {file.path for file in files}
            self._remarks["trained on, though named like a held-out split"] += [p for p in held_out if p in kept]
        return files

    def _without(self, files: list[DataFile], paths: list[Path], why: str) -> list[DataFile]:
        if self.rules.lenient:
            self._remarks[f"still read, as when this run started; a new run would leave it out {why}"] += paths
            return files
        self.leave_out(paths, why)
        gone = set(paths)
        return [file for file in files if file.path not in gone]

    def _split_of(self, file: DataFile) -> str | None:
        """A folder below the root that is named as a split, else the path's last word that is. Code has none."""
        path = file.path.relative_to(self.root)
        words = [*path.parts[:-1], *reversed(re.findall(r"[a-z]+", str(path).lower()))]
        splits = (_SPLITS.get(word.removesuffix("set")) for word in words)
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


def listed(paths: list[Path]) -> str:
    paths = list(dict.fromkeys(paths))
    more = f" and {len(paths) - _NAMED_FILES:,} more" if len(paths) > _NAMED_FILES else ""
    return ", ".join(map(str, paths[:_NAMED_FILES])) + more


def _matches(pattern: str, lenient: bool) -> tuple[Path, list[Path]]:
    """The longest start of the pattern that exists, which is taken literally, and what the whole matches."""
    path = Path(pattern).expanduser()
    root = next(start for start in (path, *path.parents) if os.path.exists(start) or start == start.parent)  # noqa: PTH110
    if root == path:
        return root, [path]
    # The first release took all of it as a pattern.
    for start, rest in [*[(Path(path.anchor), path)] * lenient, (root, path.relative_to(root))]:
        if matches := glob.glob(str(rest), root_dir=start, recursive=True):  # noqa: PTH207 - Path.glob skips links
            found = sorted(start / match for match in matches)
            return (root if found[0].is_relative_to(root) else start), found
    if "://" in pattern:
        raise UserError(f"{redact(pattern)} is an address. Download the files and name them, or give a hub name.")
    what = "No file matches" if glob.has_magic(pattern) else "There is no file or folder"
    raise UserError(f"{what} {pattern}. Correct the path; a relative one starts at {Path.cwd()}.")


def _is_code(file: DataFile) -> bool:
    return file.format == "text" and not file.is_prose


def _is_written_by_a_run(path: Path) -> bool:
    run = RunFolder(path.parent)
    return path in vars(run).values() or ("trace" in path.name and path in run.trace_files())


def _leads_back(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.resolve() == parent.resolve() for parent in folder.absolute().parents)
