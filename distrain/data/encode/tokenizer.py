"""Loads the tokenizer, and gives it the recipe's tokens and chat template."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from distrain.data.cache import key_of
from distrain.data.encode.text import TextEncoder
from distrain.data.limits import ModelLimits
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.runtime.secrets import redact

_TEMPLATE_TOKENS = {"chatml": ("<|im_start|>", "<|im_end|>"), "firefly": ()}
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_WRITE_BOS = "{{ bos_token }}{# the tokenizer begins every text with this token #}\n"


def load_tokenizer(recipe: Recipe, limits: ModelLimits) -> Any:
    """None if the model's folder has no tokenizer, which will do for pre-tokenized rows."""
    from transformers import AutoTokenizer

    named = recipe.model.tokenizer if isinstance(recipe.model.tokenizer, str) else None
    source = named or limits.tokenizer_source
    if source is None:
        return None
    folder = Path(source).expanduser()
    if folder.is_file():
        raise UserError(f"model.tokenizer is the file {source}. Name the folder that save_pretrained wrote.")
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        if named:
            raise UserError(f"model.tokenizer: {source} has no tokenizer files. Name a folder that has, or a hub name.")
        return None  # transformers would make up an empty tokenizer from the config
    try:
        return AutoTokenizer.from_pretrained(
            str(folder) if folder.is_dir() else source,
            revision=None if named else recipe.model.revision,
            trust_remote_code=recipe.model.trust_remote_code,
        )
    except Exception as error:
        raise UserError(
            redact(f"Cannot load a tokenizer from {source}: {' '.join(str(error).split())[:400]} ")
            + "Set model.tokenizer to a folder or hub name that has one."
        ) from None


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
