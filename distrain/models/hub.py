"""Turns hub names into folders in the Hugging Face cache, each pinned to one commit for the life of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors

from distrain.checkpoint.format import Checkpoint
from distrain.data.cache import Cache
from distrain.data.read.hub import resolve_commit
from distrain.data.read.sources import is_hub_name
from distrain.errors import UserError
from distrain.recipe import Recipe, Source
from distrain.runtime.secrets import redact
from distrain.runtime.world import World

T = TypeVar("T")

# All but the weights, of which a repository may hold several copies in several formats.
_SMALL_FILES = [
    *(f"*.{suffix}" for suffix in ("json", "txt", "md", "py", "jinja", "yaml", "model", "tiktoken", "spm", "codes")),
    *("tokenizer*", "LICEN[CS]E*", "NOTICE*", "Notice*", "*USE_POLICY*", "USAGE_POLICY*"),
]


@dataclass
class Hub:
    """The commit of each hub name that a run has used. Checkpoints store `pins`, and what is pinned is read from the
    cache without a network call."""

    pins: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint | None, *, is_branch: bool) -> "Hub":
        """For a run that goes on from `checkpoint`. A branch keeps its model, and pins its data sets anew."""
        pins = checkpoint.model_notes.get("hub", {}) if checkpoint else {}
        kept = {key: commit for key, commit in pins.items() if not (is_branch and key.startswith("datasets/"))}
        return cls(kept)

    def folder(self, name: str, revision: str | None) -> Path:
        """The model's small files. The folder is named after its commit."""
        key = f"{name}@{revision or 'main'}"
        revision = self.pins.get(key, revision)
        is_pinned = revision in self.pins.values()
        folder = (is_pinned and _cached(name, revision)) or _download_or_reuse(name, revision)
        self.pins[key] = folder.name
        return folder

    def pinned(self, recipe: Recipe) -> Recipe:
        """The recipe as the data layer should read it: data sets at their commits, and the tokenizer in a folder."""
        data, tokenizer = recipe.data, recipe.model.tokenizer
        if isinstance(tokenizer, str) and is_hub_name(tokenizer):
            tokenizer = str(self.folder(tokenizer, None))
        sources = {
            role: tuple(self._pinned(source, Cache(data.cache_dir)) for source in getattr(data, role))
            for role in ("train", "eval")
            if getattr(data, role)
        }
        model = recipe.model.model_copy(update={"tokenizer": tokenizer})
        return recipe.model_copy(update={"model": model, "data": data.model_copy(update=sources)})

    def _pinned(self, source: Source, cache: Cache) -> Source:
        if source.dtype or not (isinstance(source.path, str) and is_hub_name(source.path)):
            return source
        key = f"datasets/{source.path}@{source.revision or 'main'}"
        if key not in self.pins:
            self.pins[key] = resolve_commit(source, cache) or ""
        return source.model_copy(update={"revision": self.pins[key] or source.revision})

    def in_turn(self, world: World, work: Callable[[], T]) -> T:
        """Rank 0 resolves and downloads; then each other node's first rank, if it has its own cache; then the rest."""
        results: list[T] = []

        def first() -> dict[str, str]:
            results.append(work())
            return self.pins

        self.pins |= world.on_rank0(first)
        if not results and world.rank % world.local_size == 0:
            results.append(work())
        world.gather(None)
        return results[0] if results else work()


def download(name: str, commit: str, files: list[str]) -> None:
    """Adds files to a model's folder in the cache. Those that the repository lacks are passed over."""
    try:
        _snapshot(name, commit, files)
    except Exception as error:
        raise _explained(name, error) from error


def _snapshot(name: str, revision: str | None, files: list[str], local_files_only: bool = False) -> Path:
    folder = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=files, local_files_only=local_files_only
    )
    return Path(folder)


def _cached(name: str, revision: str | None) -> Path | None:
    """None without a tokenizer: on a node with a cache of its own, another program may have fetched only the config."""
    try:
        folder = _snapshot(name, revision, _SMALL_FILES, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        return None
    return folder if any(folder.glob("tokenizer*")) else None


def _download_or_reuse(name: str, revision: str | None) -> Path:
    try:
        return _snapshot(name, revision, _SMALL_FILES)
    except Exception as error:
        if isinstance(error, errors.LocalEntryNotFoundError):  # offline: `from_pretrained` may have left enough
            for file in ("config.json", "adapter_config.json", "tokenizer_config.json"):
                if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
                    return Path(path).parent
        raise _explained(name, error) from error


def _explained(name: str, error: Exception) -> UserError:
    if isinstance(error, errors.RevisionNotFoundError):
        cause = "it has no such branch, tag or commit. Correct model.revision."
    elif isinstance(error, errors.GatedRepoError):
        cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN."
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = "there is no such model, nor such a folder. Check the name; a private model needs HF_TOKEN."
    else:
        cause = (
            f"{' '.join(str(error).split())[:200]} Check the name. On a machine without a network, "
            f"run `hf download {name}` elsewhere with the same HF_HOME, or name a local folder."
        )
    return UserError(redact(f"Cannot get {name} from the hub: {cause}"))
