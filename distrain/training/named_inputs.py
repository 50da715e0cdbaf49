"""Hashes of the local models, tokenizers, templates and code that a recipe names, made without loading any."""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from distrain.errors import UserError
from distrain.models.source import has_weights, locate
from distrain.recipe import Recipe
from distrain.recipe.classes import reference_to
from distrain.recipe.code_digest import bound_values_digest, code_digest
from distrain.recipe.saved import LEARNED_FUNCTION_LISTS, MODEL_KEYS
from distrain.runtime.files import is_vacant, sampled_digest
from distrain.runtime.run_folder import RunFolder

_SINGLE_CODE_KEYS = ("model.model_class", "objective.name")
CODE_KEYS = (*_SINGLE_CODE_KEYS, *LEARNED_FUNCTION_LISTS)
_CONFIG_FILES = ("config.json", "adapter_config.json")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*_tokens*.json", "chat_template*", "*.model", "*.tiktoken")


def named_inputs(recipe: Recipe) -> dict[str, str]:
    """Each label begins with its key. What is not there is passed over, as are hub names, whose commits are pinned."""
    digests = {}
    for key in (*MODEL_KEYS, "model.config", "model.tokenizer", "data.chat_template"):
        named = attrgetter(key)(recipe)
        if isinstance(named, str) and (path := Path(named).expanduser()).exists():
            with suppress(UserError, OSError):
                for label, digest in _digests_at(path, key, recipe):
                    digests[label] = digest
    listed = {f"{key}.{at}": each for key in LEARNED_FUNCTION_LISTS for at, each in enumerate(attrgetter(key)(recipe))}
    code = {key: attrgetter(key)(recipe) for key in _SINGLE_CODE_KEYS} | listed
    code |= {callback_label(callback): callback for callback in recipe.callbacks}
    found = {label: code_digest(each) for label, each in code.items() if each}
    found |= {f"{label} (bound values)": bound_values_digest(code[label]) for label in ("objective.name", *listed)}
    return digests | {label: digest for label, digest in found.items() if digest}


def callback_label(callback: object) -> str:
    return f"callbacks ({reference_to(callback).rpartition(':')[2]})"


def _digests_at(path: Path, key: str, recipe: Recipe) -> Iterator[tuple[str, str]]:
    if path.is_file():
        yield key, sampled_digest([path])
        return
    source = locate(str(_weights_in(path)))
    folder, with_tokenizer = Path(source.folder), key == "model.tokenizer" or not recipe.model.tokenizer
    for part, patterns in (("config", _CONFIG_FILES), ("tokenizer", _TOKENIZER_FILES if with_tokenizer else ())):
        if files := sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}):
            yield f"{key} ({part})", sampled_digest(files)
    if key in MODEL_KEYS:
        yield key, source.fingerprint
        if source.notes.get("base") and Path(source.notes["base"]["path"]).is_absolute() and source.base:
            yield f"{key} (base model)", source.base.fingerprint


def _weights_in(path: Path) -> Path:
    """What a run's name stands for, whatever has become of that run."""
    run = RunFolder(path)
    if not run.is_run or has_weights(path):
        return path
    return (run.newest_checkpoint() if is_vacant(run.final) else None) or run.final
