"""The recipe's `model` keys. The docstrings are the text of docs/reference.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from distrain.recipe.section import (
    AS_REFERENCE,
    Fraction,
    PathText,
    PositiveAmount,
    PositiveCount,
    Section,
    Texts,
)

# What `from_pretrained` and the like take, and no config holds.
CREDENTIAL_KEYS = re.compile(r"(?i)((use_)?auth_|access_|api_|hf_|hub_)?token|api_key|password|secret|proxies|headers")


def _credential_in(keys: Any) -> str | None:
    for key, value in keys.items() if isinstance(keys, dict) else ():
        if found := (key if CREDENTIAL_KEYS.fullmatch(str(key)) else _credential_in(value)):
            return found
    return None


class LoraConfig(Section):
    """The settings of LoRA adapters."""

    rank: PositiveCount = 16
    """The adapters' rank."""
    alpha: PositiveAmount = 32
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[Texts, Field(min_length=1)] | None = None
    """Patterns of the linear layers to adapt, such as `q_proj` or `layers.1?.mlp`. Null: all but the head and the
    routers."""
    experts: bool = False
    """Adapt the routed experts too."""
    also_train: Texts = ()
    """Modules to train in full beside the adapters, such as `embed_tokens` and `lm_head`."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)`."""
    dora: bool = False
    """DoRA: learn each weight's magnitude apart from its direction."""
    train_tokens: Literal["auto", False] = "auto"
    """Train the embedding rows of new tokens, and of stop tokens that adapters cannot teach. False leaves a plain
    adapter, which vLLM, SGLang and llama.cpp load."""


class TrainedTokenizer(Section):
    """A tokenizer to train for a new model."""

    vocab_size: Annotated[PositiveCount, Field(gt=256)]
    """Train a byte-level BPE of this size on the training data."""


class SpecialTokens(Section):
    """Special tokens to set in the tokenizer."""

    eos: str | None = None
    """The token that ends a document or an answer. It is added if the tokenizer lacks it."""
    bos: str | None = None
    """The token that begins a row."""
    pad: str | None = None
    """The padding token of the saved tokenizer. Training itself never uses it."""


class ModelConfig(Section):
    """The model to train, and which of its weights train."""

    alternatives = (("path", "config"),)

    path: PathText | None = None
    """Start from these weights: a hub name, a folder, or an earlier run or checkpoint."""
    config: dict[str, Any] | PathText | None = None
    """Train from scratch: a dict with `model_type`, a folder or a hub name. Unless the dict or `config_overrides`
    gives `vocab_size`, it is the tokenizer's, rounded up to 64."""
    revision: str | None = None
    """The hub branch, tag or commit. A run keeps the commit that this was at its first start."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values to change in the model's config.json. Whatever they do not name stays as it is. A key that the model
    does not read is refused."""
    trust_remote_code: bool = False
    """Allow the model's own code to run. If transformers has a class of the same name, that one runs."""
    model_class: Annotated[Any, AS_REFERENCE] = None
    """Your own `PreTrainedModel`: the class, `"module:Class"` or `"file.py:Class"`."""
    tokenizer: TrainedTokenizer | PathText | None = None
    """A hub name or folder, or `{"vocab_size": N}`. Null: the model's own."""
    special_tokens: SpecialTokens = SpecialTokens()
    new_tokens: Texts = ()
    """Tokens to add to the tokenizer and the model."""
    quantize: Literal["nf4", "fp4", "int8"] | None = None
    """Hold frozen weights in 4 or 8 bits. Without `lora`, only the unquantized weights train."""
    quantize_skip: Texts = ()
    """Patterns of weights that stay unquantized, such as `layers.[0-3]` or `self_attn`."""
    lora: LoraConfig | None = None
    """Freeze the model and train adapters. Setting any key below turns it on."""
    adapter: PathText | None = None
    """Go on training this LoRA adapter (a folder, run or hub name), with a new optimizer and schedule. Its settings are
    its own, and so is its base unless `path` is given."""
    freeze: Texts = ()
    """Patterns of weights that do not train, such as `embed_tokens` or `layers.[0-3]`. One that begins with `!` makes
    an exception: `["*", "!layers.23"]` trains that layer alone."""
    train_vision: bool | Literal["projector"] = False
    """What trains besides the language model, on rows with images: nothing, the `projector`, or (true) the tower too.
    Under LoRA they train by adapters. They are never quantized."""
    upcycle: dict[str, Any] | None = None
    """Turn the dense model of `path` into an MoE with these config keys (`model_type`, `num_experts`, ...). Each expert
    starts as a copy of its layer's MLP."""

    @field_validator("config", mode="before")
    @classmethod
    def _config_object_as_dict(cls, value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else value

    @field_validator("config", "config_overrides", "upcycle")
    @classmethod
    def _has_no_credentials(cls, value: Any) -> Any:
        if key := _credential_in(value):
            raise ValueError(f"{key} would be saved with the model. Remove it; a token for the hub goes in HF_TOKEN")
        return value

    @field_validator("model_class")
    @classmethod
    def _class_or_reference(cls, value: Any) -> Any:
        if value is None or isinstance(value, type) or (isinstance(value, str) and ":" in value):
            return value
        raise ValueError('needs a class, or text such as "my_models:MyModel"')

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        is_pretrained = self.path or self.adapter
        if not is_pretrained and self.config is None:
            raise ValueError("set path (to tune a model) or config (to train one from scratch)")
        if self.adapter and self.config is not None:
            raise ValueError("an adapter needs the trained weights of its base; remove config")
        if self.upcycle is not None and (not self.path or self.lora or self.adapter or self.quantize):
            raise ValueError("upcycle trains all of a dense model; set path, and no lora, adapter or quantize")
        if not is_pretrained and (self.lora or self.quantize):
            raise ValueError("lora and quantize freeze the weights, so they need trained ones: set path, not config")
        if self.quantize_skip and not self.quantize:
            raise ValueError("quantize_skip needs model.quantize; set that, or remove quantize_skip")
        if is_pretrained and isinstance(self.tokenizer, TrainedTokenizer):
            raise ValueError("a new tokenizer would not match the weights of path; leave tokenizer out")
        if isinstance(self.config, dict) and self.tokenizer is None:
            raise ValueError('a model from a config dict needs tokenizer: a hub name, a folder or {"vocab_size": N}')
        return self
