"""Loads the tokenizer, and gives it the recipe's tokens and chat template."""

import tempfile
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from distrain.data.cache import key_of
from distrain.data.encode.text import TextEncoder
from distrain.data.limits import ModelLimits
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.runtime.files import json_object_in, read_json
from distrain.runtime.secrets import redact

_TEMPLATE_TOKENS = {"chatml": ("<|im_start|>", "<|im_end|>"), "firefly": ()}
_TOKENIZER_FILES = ("tokenizer*.json", "vocab.json", "vocab.txt", "*.model", "*.model.v?", "*.tiktoken", "tekken.json")
_VARIED_TEXT = "In 2024 IT'S $1,234.50, isn't it? (self.x_1[0])\n\ndef f():\n\n    return 1\n\t naïve  café 你好!\r\n"
_TOKENS_TRIED = 4096  # of a vocabulary, each as a text of its own
_WRITE_BOS = "{{ bos_token }}{# the tokenizer begins every text with this token #}\n"


def load_tokenizer(recipe: Recipe, limits: ModelLimits) -> Any:
    """None if the model's folder has no tokenizer, which will do for pre-tokenized rows."""
    from transformers import PreTrainedConfig

    model = recipe.model
    if limits.tokenizer_file and _has_tokenizer(saved := Path(limits.tokenizer_file).parent):
        # A tokenizer that came from elsewhere was not loaded beside this config when the run began.
        return _loaded(str(saved), model.trust_remote_code, config=PreTrainedConfig() if _has_moved(recipe) else None)
    named = model.tokenizer if isinstance(model.tokenizer, str) else None
    source = named or limits.tokenizer_source
    if source is None:
        return None
    folder = Path(source).expanduser()
    if folder.is_file():
        raise UserError(f"model.tokenizer is the file {source}. Name the folder that save_pretrained wrote.")
    if folder.is_dir() and not _has_tokenizer(folder):
        if named:
            raise UserError(f"model.tokenizer: {source} has no tokenizer files. Name a folder that has, or a hub name.")
        return None  # transformers would make up an empty tokenizer from the config
    return _loaded(str(folder) if folder.is_dir() else source, model.trust_remote_code)


def _has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def _has_moved(recipe: Recipe) -> bool:
    """Whether the result has the tokenizer beside another config than it came with."""
    return recipe.model.tokenizer is not None or recipe.model.upcycle is not None


def _loaded(source: str, trust_remote_code: bool, config: Any = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UserError(
            redact(f"Cannot load a tokenizer from {source}: {' '.join(str(error).split())[:400]} ")
            + "Set model.tokenizer to a folder or hub name that has one."
        ) from None
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(source)
    return tokenizer


def _processors_template(source: str) -> Any:
    """A model that takes images may keep its chat template with its processor."""
    from transformers.utils import cached_file

    for name in ("processor_config.json", "chat_template.json"):
        file = cached_file(
            source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        try:
            if file and (template := read_json(Path(file)).get("chat_template")):
                return template
        except (OSError, ValueError, AttributeError) as error:
            raise UserError(f"Cannot read {file}: {error}. Correct it, or download it again.") from error
    return None


def match_the_served_tokenizer(tokenizer: Any, recipe: Recipe, limits: ModelLimits) -> None:
    """Makes sure that the result is served with the ids that it is trained on.

    Beside some configs, such as qwen2, `AutoTokenizer` takes the architecture's own class whatever the files say. That
    class keeps the vocabulary, and has its own rules for splitting text. Servers that read tokenizer.json do not.
    """
    if limits.tokenizer_file or not hasattr(tokenizer, "backend_tokenizer") or tokenizer._auto_class:
        return
    if _has_moved(recipe):
        served, stored = _beside_config(tokenizer, limits.model_type), tokenizer.backend_tokenizer
        texts = [_VARIED_TEXT, *map(tokenizer.decode, range(0, len(tokenizer), len(tokenizer) // _TOKENS_TRIED + 1))]
    else:
        served, stored, texts = tokenizer, _overruled_file(tokenizer), [_VARIED_TEXT]
    if stored is None or (type(served) is type(tokenizer) and served is not tokenizer):
        return
    if _split_alike(served.backend_tokenizer, stored, texts):
        stored.normalizer = served.backend_tokenizer.normalizer  # such as NFC, which changes none of those texts
    elif not limits.is_same_run:
        name = tokenizer.name_or_path or "the one that is trained on the data"
        raise UserError(
            f"Beside a {limits.model_type} config, AutoTokenizer loads any tokenizer as a {type(served).__name__}, "
            f"which splits text differently from this tokenizer ({name}). The result would be served with other ids "
            "than it was trained on. Choose another model_type, such as qwen3 or llama; or set model.tokenizer to a "
            f"folder in which a {type(served).__name__} was saved."
        )


def _beside_config(tokenizer: Any, model_type: str | None) -> Any:
    """The tokenizer as `AutoTokenizer` loads it from the folder of a model of that type."""
    from transformers import PreTrainedConfig

    config = PreTrainedConfig()
    config.model_type = model_type or ""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _loaded(folder, trust_remote_code=False, config=config)


def _overruled_file(tokenizer: Any) -> Tokenizer | None:
    """A model's tokenizer.json, if `AutoTokenizer` has taken another class than the model's files name."""
    folder = Path(tokenizer.name_or_path)
    named = json_object_in(folder / "tokenizer_config.json").get("tokenizer_class")
    reads_the_file = type(tokenizer).__name__ == "TokenizersBackend"
    if reads_the_file or not named or named.removesuffix("Fast") == type(tokenizer).__name__.removesuffix("Fast"):
        return None
    return Tokenizer.from_file(str(folder / "tokenizer.json")) if (folder / "tokenizer.json").is_file() else None


def _split_alike(first: Tokenizer, second: Tokenizer, texts: list[str]) -> bool:
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    results = []
    for backend in (first, second):
        backend.no_truncation()
        backend.no_padding()
        results.append([encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)])
    return results[0] == results[1]


def added_tokens(recipe: Recipe) -> set[str]:
    """The tokens that `adapt_tokenizer` makes sure of."""
    special = recipe.model.special_tokens.model_dump(exclude_none=True).values()
    return {*special, *recipe.model.new_tokens, *_TEMPLATE_TOKENS.get(recipe.data.chat_template or "", ())}


def adapt_tokenizer(tokenizer: Any, recipe: Recipe) -> None:
    if "" in added_tokens(recipe):
        raise UserError("model.new_tokens or model.special_tokens has an empty token. Remove it.")
    special = recipe.model.special_tokens.model_dump(exclude_none=True)
    tokenizer.add_special_tokens({f"{role}_token": token for role, token in special.items()})
    if "bos" in special:
        tokenizer.add_bos_token = True  # so that inference begins with it too
        if TextEncoder(tokenizer).opening != [tokenizer.bos_token_id]:
            raise UserError(f"{type(tokenizer).__name__} cannot be made to add a BOS. Remove model.special_tokens.bos.")
    markers = _TEMPLATE_TOKENS.get(recipe.data.chat_template or "", ())
    if missing := [token for token in markers if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)
    known = tokenizer.get_added_vocab()
    # Normalised, a token would match only after a space in SentencePiece tokenizers.
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in recipe.model.new_tokens if text not in known])
    if recipe.data.chat_template:
        tokenizer.chat_template = _read_template(recipe.data.chat_template)


def _read_template(name: str) -> str:
    built_in = name in _TEMPLATE_TOKENS
    path = Path(__file__).with_name("templates") / f"{name}.jinja" if built_in else Path(name).expanduser()
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UserError(
            f"data.chat_template: cannot read {name[:100]!r} ({cause}). Set chatml, firefly or a .jinja file."
        ) from None


def template_with_bos(tokenizer: Any, variables: dict[str, Any]) -> str | dict[str, str] | None:
    """Stock chat inference adds no BOS of its own, so only the template can give a chat the one that a text gets."""
    template = tokenizer.chat_template
    if not template or TextEncoder(tokenizer).opening[:1] != [tokenizer.bos_token_id]:
        return template
    try:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False, **variables)
    except Exception:
        return template  # a broken template is reported with the first row that needs it
    if tokenizer.bos_token in chat:
        return template
    if isinstance(template, dict):
        return {name: text if "bos_token" in text else _WRITE_BOS + text for name, text in template.items()}
    return _WRITE_BOS + template


def tokenizer_fingerprint(tokenizer: Any) -> str:
    if tokenizer is None:
        return key_of(None)
    encoder = TextEncoder(tokenizer)
    rules = encoder.backend.to_str() if encoder.backend else sorted(tokenizer.get_vocab().items())
    return key_of(rules, tokenizer.bos_token, tokenizer.eos_token, encoder.opening, tokenizer.split_special_tokens)
