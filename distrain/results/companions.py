"""A model's files other than its weights and config: which are carried into a result, and the tokenizer's changes.

The base's own files are kept wherever training changed nothing, since transformers 5 saves a tokenizer in a form that
transformers 4, and so llama.cpp's converter, cannot read.
"""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.dynamic_module_utils import get_relative_imports

from distrain.errors import UserError
from distrain.models.source import ModelSource
from distrain.recipe.model_keys import CREDENTIAL_KEYS
from distrain.runtime.files import files_in, json_object_in

Files = dict[str, bytes]

CARD, GENERATION_CONFIG = "README.md", "generation_config.json"
BASE_FOLDER = "base"  # within an adapter's folder: the model beneath it, as that was trained
_LARGEST_COMPANION = 100 * 2**20
_CONFIG, _TEMPLATE, _TEMPLATES = "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"
_REWRITTEN = re.compile(
    r"(?i)\..*|readme\.md|(adapter_)?config\.json|distrain\.json|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_OF_THE_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template|tekken)\.json|tokenizer\.[\d.]+\.json"
    r"|(tokenizer|spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe|tiktoken)\.model(\.v\w+)?|.*\.(tiktoken|spm)"
    r"|(vocab|merges|dict)\.txt|(entity_|target_)?vocab(-src|-tgt)?\.json|bpe\.codes|prophetnet\.tokenizer"
    r"|(word_shape|word_pronunciation|normalizer|emoji|byte_maps)\.json"
    rf"|chat_template\.jinja|{_TEMPLATES}/[^./][^/]*\.jinja"
)
_SETTINGS = re.compile(r"(generation|processor|(video_)?preprocessor|audio_tokenizer)_config\.json")
_LICENSE = re.compile(
    r"(?i)(?!.*key)((model|code)[ _-])?(licen[cs]e|copying|notice|us(ag)?e_policy)"
    r"([_-][a-z\d_-]+(\.\d+)?)?(\.(md|txt|pdf))?"
)
_FILE_NAME_IN_CODE = re.compile(r"""["']([\w.-]+\.(?:model|txt|json|jinja|vocab|bpe))["']""")


def companion_files(source: ModelSource) -> tuple[Files, list[str]]:
    """The files that a result takes from a model and from its bases, and the names of those that it leaves out."""
    files: Files = {}
    left_out: set[str] = set()
    for each in reversed(source.lineage()):
        own, others = _companions(Path(each.folder))
        files = (_without_tokenizer(files) if _CONFIG in own else files) | own
        left_out.update(others)
    return without_credentials(files), sorted(left_out)


def without_credentials(files: Files) -> Files:
    """Some versions of transformers saved the token that `from_pretrained` was given among the settings."""
    files = dict(files)
    for name in [name for name in files if name.endswith("_config.json")]:
        with suppress(ValueError, AttributeError):  # what is no JSON object is refused where it is read
            keys = json.loads(files[name])
            kept = {key: value for key, value in keys.items() if not (value and CREDENTIAL_KEYS.fullmatch(key))}
            files[name] = as_json(kept) if kept != keys else files[name]
    return files


def _companions(folder: Path) -> tuple[Files, list[str]]:
    """Only what is known to belong to a model is carried. Its folder may also hold data, notes and credentials."""
    carried, left_out, code = {}, [], _code_and_its_files(folder)
    for path in sorted([*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*")]):
        name = path.relative_to(folder).as_posix()
        if _REWRITTEN.fullmatch(name) or name in (_TEMPLATES, BASE_FOLDER):
            continue
        belongs = name in code or any(kind.fullmatch(name) for kind in (_OF_THE_TOKENIZER, _SETTINGS, _LICENSE))
        if belongs and path.is_file() and path.stat().st_size <= _LARGEST_COMPANION:
            carried[name] = _read(path)
        else:
            left_out.append(f"{name}/" if path.is_dir() else name)
    return carried, left_out


def _code_and_its_files(folder: Path) -> set[str]:
    """The modules that a config's `auto_map` names, those that they import, and the vocabularies that they name."""
    references = json.dumps([json_object_in(config).get("auto_map") for config in folder.glob("*config.json")])
    modules, named = re.findall(r'"(\w+)\.\w+"', references), set()
    for module in modules:  # which grows
        if (path := folder / f"{module}.py").is_file():
            named |= {path.name, *_FILE_NAME_IN_CODE.findall(_read(path).decode(errors="replace"))}
            modules += set(get_relative_imports(path)) - set(modules)
    return named


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}, which results carry over: {error.strerror}.") from error


def _without_tokenizer(files: Files) -> Files:
    return {name: content for name, content in files.items() if not _OF_THE_TOKENIZER.fullmatch(name)}


def saved_by(save: Callable[[str], object]) -> Files:
    """The files that a function writes into the folder that it is given."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        names = [name for name in files_in(Path(folder)) if not _REWRITTEN.fullmatch(name)]
        return {name: _read(Path(folder, name)) for name in names}


def as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def with_tokenizer(files: Files, tokenizer: Any, trust_remote_code: bool, keeps_its_config: bool) -> Files:
    """`files`, with the run's tokenizer in place of any that they hold.

    Unless it `keeps_its_config`, the config.json that it was loaded with, it must name its class by itself.
    """
    now, origin = _saved(tokenizer), Path(tokenizer.name_or_path)
    saved, own = _for_transformers_4(json.loads(now[_CONFIG])), now | {_CONFIG: b"{}"}
    if tokenizer.name_or_path and any(origin.glob("tokenizer*.json")):
        stored = {_CONFIG: b"{}"} | _companions(origin)[0]
        own = {name: data for name, data in stored.items() if _OF_THE_TOKENIZER.fullmatch(name) or name in now}
        untouched = AutoTokenizer.from_pretrained(origin, trust_remote_code=trust_remote_code)
        own = _with_changes(own, _saved(untouched), now, tokenizer)
    config = json.loads(own[_CONFIG])
    classes = {
        (keys.get("tokenizer_class") or "").removesuffix("Fast") for keys in (_for_transformers_4(config), saved)
    }
    if not config or (len(classes) > 1 and not keeps_its_config):
        own = now | own | {_CONFIG: as_json(saved | config | {"tokenizer_class": saved["tokenizer_class"]})}
    return _without_tokenizer(files) | without_credentials(own)


def _saved(tokenizer: Any) -> Files:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()  # tokenizing turns both off
        backend.no_padding()
    return saved_by(tokenizer.save_pretrained)


def _with_changes(own: Files, before: Files, now: Files, tokenizer: Any) -> Files:
    """A three-way merge: what differs between the tokenizer as saved before and after training's changes goes in."""
    changed = {name for name in before | now if before.get(name) != now.get(name)}
    if not changed:
        return own
    old, new, config = (json.loads(files[_CONFIG]) for files in (before, now, own))
    keys = _for_transformers_4({key: value for key, value in new.items() if old.get(key) != value})
    files = {name: content for name, content in own.items() if name not in changed}
    files |= {name: now[name] for name in changed & now.keys()}
    if isinstance(config.get("extra_special_tokens"), list) and "additional_special_tokens" in keys:
        keys["extra_special_tokens"] = keys.pop("additional_special_tokens")
    if _TEMPLATE in changed:
        template = {"chat_template": tokenizer.chat_template}
        if config.pop("chat_template", None) and isinstance(tokenizer.chat_template, str):
            keys |= template
        if "chat_template.json" in own:  # a processor's copy
            files["chat_template.json"] = as_json(template)
    if changed - {_CONFIG, _TEMPLATE}:  # tokens were added, or a BOS
        added = tokenizer.added_tokens_decoder
        keys["added_tokens_decoder"] = {str(id_): token.__getstate__() for id_, token in added.items()}
        keys |= {"add_bos_token": tokenizer.add_bos_token} if "add_bos_token" in config else {}
        files.pop("tekken.json", None)
        if "added_tokens.json" in own:
            files["added_tokens.json"] = as_json({token.content: id_ for id_, token in added.items()})
    if "special_tokens_map.json" in own:
        roles = {
            key: value for key, value in keys.items() if re.fullmatch(r"(bos|eos|pad)_token|\w+_special_tokens", key)
        }
        files["special_tokens_map.json"] = as_json(json.loads(own["special_tokens_map.json"]) | roles)
    return files | {_CONFIG: as_json(config | keys)}


def _for_transformers_4(config: dict[str, Any]) -> dict[str, Any]:
    """The spellings that both versions read."""
    config = dict(config)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config
