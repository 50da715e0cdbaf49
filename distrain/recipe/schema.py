"""Every recipe key, with its default. The docstrings are the text of docs/reference.md."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from distrain.recipe.classes import class_reference
from distrain.recipe.section import (
    Amount,
    Count,
    OneOrMany,
    PathText,
    PositiveAmount,
    PositiveCount,
    Section,
    Share,
    Texts,
)

AutoFlag = Literal["auto"] | bool


class LoraConfig(Section):
    rank: PositiveCount = 16
    """The adapters' rank."""
    alpha: PositiveAmount = 32
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: Annotated[Share, Field(lt=1)] = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[Texts, Field(min_length=1)] | None = None
    """Names of the linear layers to adapt, such as `q_proj`. Null: all but the head and the routers."""
    experts: bool = False
    """Adapt the routed experts too."""
    also_train: Texts = ()
    """Modules to train in full beside the adapters, such as `embed_tokens` and `lm_head`."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)`."""
    dora: bool = False
    """Learn each weight's magnitude apart from its direction."""


class TrainedTokenizer(Section):
    vocab_size: Annotated[PositiveCount, Field(gt=256)]
    """Train a byte-level BPE of this size on the training data."""


class SpecialTokens(Section):
    eos: str | None = None
    """The token that ends a document or an answer. It is added if the tokenizer lacks it."""
    bos: str | None = None
    """The token that begins a row."""
    pad: str | None = None
    """The padding token of the saved tokenizer. Training itself never goes by it."""


class ModelConfig(Section):
    alternatives = (("path", "config"),)

    path: PathText | None = None
    """Start from these weights: a hub name, a folder, or an earlier run or checkpoint."""
    config: dict[str, Any] | PathText | None = None
    """Train from scratch: a dict with `model_type`, a folder or a hub name. Unless the dict or `config_overrides`
    gives `vocab_size`, it is the tokenizer's, rounded up to 64."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values to change in the model's transformers config."""
    trust_remote_code: bool = False
    """Allow the model's own code to run. A class in transformers is still preferred."""
    model_class: Any = None
    """Your own `PreTrainedModel`: the class, `"module:Class"` or `"file.py:Class"`."""
    tokenizer: TrainedTokenizer | PathText | None = None
    """A hub name or folder, or `{"vocab_size": N}`. Null: the model's own."""
    special_tokens: SpecialTokens = SpecialTokens()
    new_tokens: Texts = ()
    """Tokens to add to the tokenizer and the model."""
    quantize: Literal["nf4", "fp4", "int8"] | None = None
    """Hold frozen weights in 4 or 8 bits. Without `lora`, only the unquantized weights train."""
    lora: LoraConfig | None = None
    """Freeze the model and train adapters. Setting any key below turns it on."""

    @field_validator("config", mode="before")
    @classmethod
    def _config_object_as_dict(cls, value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else value

    @field_validator("model_class")
    @classmethod
    def _class_or_reference(cls, value: Any) -> Any:
        if value is None or isinstance(value, type) or (isinstance(value, str) and ":" in value):
            return value
        raise ValueError('needs a class, or text such as "my_models:MyModel"')

    @field_serializer("model_class", when_used="json")
    def _class_as_text(self, value: Any) -> str | None:
        return class_reference(value) if isinstance(value, type) else value

    @model_validator(mode="after")
    def _has_a_start(self) -> Self:
        if self.path is None and self.config is None:
            raise ValueError("set path (to tune a model) or config (to train one from scratch)")
        if self.path is None and (self.lora or self.quantize):
            raise ValueError("lora and quantize freeze the weights, so they need trained ones: set path, not config")
        if self.path is not None and isinstance(self.tokenizer, TrainedTokenizer):
            raise ValueError("a new tokenizer would not match the weights of path; leave tokenizer out")
        if isinstance(self.config, dict) and self.tokenizer is None:
            raise ValueError('a model from a config dict needs tokenizer: a hub name, a folder or {"vocab_size": N}')
        return self


class Source(Section):
    path: Any
    """A file, folder, glob, `save_to_disk` folder, hub name or `Dataset`. It may stand alone for the source."""
    name: str | None = None
    """Evaluation reports `eval_loss/NAME` for a named source."""
    weight: PositiveAmount | None = None
    """The source's share of the rows. Give every source one, or none (which joins them)."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our field names to the file's: `{"prompt": "question", "completion": "answer"}`."""
    split: str | None = None
    """The split of a hub data set or `save_to_disk` folder."""
    subset: str | None = None
    """The configuration of a hub data set."""
    limit: PositiveCount | None = None
    """Use only this many records, from the start."""
    encoding: str | None = None
    """The encoding of text, CSV and JSON files. Null: UTF-8."""
    dtype: Literal["uint16", "uint32"] | None = None
    """Read the files in place as flat token ids of this type."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        is_dataset_dict = isinstance(value, dict) and hasattr(value, "column_names")
        return value if isinstance(value, dict | Source) and not is_dataset_dict else {"path": value}

    @field_validator("path")
    @classmethod
    def _text_or_dataset(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike) and value:
            return os.fspath(value)
        if hasattr(value, "column_names"):
            return value
        raise ValueError("needs a file, folder, glob, hub name or Dataset")


Sources = Annotated[tuple[Source, ...], OneOrMany, Field(min_length=1)]


class DataConfig(Section):
    alternatives = (("eval", "eval_rows", "eval_fraction"),)

    train: Sources
    """A source or a list of them."""
    eval: Sources | None = None
    """Sources to evaluate on, with the same keys as in `data.train`."""
    eval_rows: Count | None = None
    """Hold this many rows out of `data.train` for evaluation."""
    eval_fraction: Annotated[Share, Field(lt=1)] | None = None
    """Hold this share of the rows out of `data.train` for evaluation."""
    max_length: Annotated[PositiveCount, Field(ge=2)] | None = None
    """Tokens in a row at most. Null: 2,048, or the model's positions if it has fewer."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What happens to a longer example."""
    prompt_format: Texts | None = None
    """A format string over the row's fields, or a list: the first whose fields are all non-empty is used."""
    chat_template: PathText | None = None
    """`chatml`, `firefly` or a `.jinja` file. Null: the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Extra variables for the template, such as `enable_thinking`. A flag given as text (`False`, `no`) is refused."""
    learn: Literal["answers", "last_answer", "all"] = "answers"
    """Which tokens of an example are targets."""
    shuffle: bool = True
    """False takes the rows in file order."""
    cache_dir: PathText | None = None
    """The token cache; all nodes must see it. Null: `distrain/` under `$XDG_CACHE_HOME` or `~/.cache`."""
    workers: PositiveCount | None = None
    """Tokenising processes. Null: one a core."""

    @field_validator("train")
    @classmethod
    def _all_weighted_or_none(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        unweighted = [str(index) for index, source in enumerate(sources) if source.weight is None]
        if 0 < len(unweighted) < len(sources):
            raise ValueError(f"source {', '.join(unweighted)} has no weight; give every source a weight, or none")
        return sources

    @field_validator("eval")
    @classmethod
    def _unweighted(cls, sources: tuple[Source, ...] | None) -> tuple[Source, ...] | None:
        if any(source.weight is not None for source in sources or ()):
            raise ValueError("evaluation reads every row once; remove the weights")
        return sources

    @field_validator("chat_template_kwargs")
    @classmethod
    def _flags_are_not_text(cls, variables: dict[str, Any]) -> dict[str, Any]:
        """An override's `False` and YAML's `no` are read as text, which a template takes as true."""
        for name, value in variables.items():
            flags = ("true", "false", "yes", "no", *(("on", "off") if name.startswith("enable_") else ()))
            if isinstance(value, str) and value.lower() in flags:
                raise ValueError(f"{name} is the text {value!r}; write true or false, in lower case and without quotes")
        return variables


class TrainConfig(Section):
    alternatives = (("steps", "epochs", "tokens"),)

    global_batch_size: PositiveCount = 32
    """Rows in one update, over all ranks."""
    steps: PositiveCount | None = None
    """The run's length in updates. With none of `steps`, `epochs` and `tokens` it is one epoch."""
    epochs: PositiveAmount | None = None
    """The run's length in passes over the rows; may be a fraction. The run's last batch may be short."""
    tokens: PositiveCount | None = None
    """The run's length in tokens, turned into steps by the mean row length."""
    stop_at_step: PositiveCount | None = None
    """Save and stop after this step, leaving the schedule as it is."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the products. Trained weights always have fp32 masters."""
    eval_every: PositiveCount | None = None
    """Steps between evaluations. There is always a last one when there is evaluation data."""


Beta = Annotated[Share, Field(lt=1)]


class OptimConfig(Section):
    alternatives = (("warmup_steps", "warmup_ratio"),)

    name: Literal["adamw", "adamw_8bit", "paged_adamw_32bit", "muon", "sgd"] = "adamw"
    """`muon` updates hidden matrices and leaves the rest to AdamW; `sgd` has no momentum."""
    lr: Amount = 1e-4
    """The peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's decay rates."""
    eps: PositiveAmount = 1e-8
    """Adam's epsilon."""
    weight_decay: Amount = 0.0
    """Decoupled weight decay. Norms and biases get none."""
    max_grad_norm: PositiveAmount | None = 1.0
    """Clip the whole gradient to this norm. Null turns clipping off."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the rate falls after warm-up. `wsd` holds it, then falls in a line."""
    warmup_steps: Count | None = None
    """Steps of linear warm-up."""
    warmup_ratio: Share | None = None
    """The same, as a share of the run."""
    decay_steps: PositiveCount | None = None
    """Steps that the fall takes: the run's last for `wsd` (null: a tenth of the run), otherwise those right after
    warm-up (null: all the rest)."""
    min_lr_ratio: Share = 0.0
    """The rate falls to this share of `lr`."""

    @model_validator(mode="after")
    def _decay_needs_a_fall(self) -> Self:
        if self.schedule == "constant" and self.decay_steps:
            raise ValueError("a constant schedule never falls; remove decay_steps, or set schedule to wsd")
        return self


class MoeConfig(Section):
    balance: Literal["auto", "loss", "bias", "model", "none"] = "auto"
    """How experts are kept evenly used. `auto` is `none` when the routers are frozen, else `bias` where the
    architecture has a router bias, else `loss`. `model` adds a custom class's own `aux_loss`."""
    balance_weight: Amount = 0.01
    """The weight of the balance loss."""
    bias_rate: Amount = 0.001
    """How far a router bias moves in a step."""
    z_loss_weight: Amount = 0.0
    """The weight of the router z-loss, the mean squared log-sum-exp of the router logits."""


class LayoutConfig(Section):
    engine: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    """`auto` follows the launcher's flags, else takes the fastest that fits."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer's state, or the weights too, in CPU memory."""
    deepspeed: PathText | None = None
    """Your own DeepSpeed JSON. `"auto"` is filled in; a value that contradicts the recipe is refused."""
    micro_tokens: Literal["auto"] | PositiveCount = "auto"
    """Tokens in one forward pass on one rank (one row at least)."""
    recompute: AutoFlag = "auto"
    """Recompute each layer in backward instead of keeping its activations. `auto`: only if needed to fit."""
    compile: AutoFlag = "auto"
    """Compile each layer. `auto`: on a GPU, if the run is long enough to repay it."""
    find_unused_parameters: AutoFlag = "auto"
    """Whether DDP looks for parameters without a gradient. `auto` needs no help with them."""
    shard_ranks: PositiveCount | None = None
    """Shard within groups of this many ranks and replicate across the groups (FSDP)."""
    expert_parallel: PositiveCount | None = None
    """Share each layer's experts out among this many ranks (FSDP)."""
    timeout_minutes: PositiveAmount = 10
    """How long ranks wait for one that has stalled. Tokenising, saving and exporting do not count."""


class CheckpointConfig(Section):
    every: PositiveCount | None = 500
    """Steps between checkpoints."""
    every_minutes: PositiveAmount | None = None
    """Minutes between checkpoints."""
    every_epoch: bool = True
    """Save at the end of each epoch."""
    keep: PositiveCount = 3
    """How many of the newest checkpoints are kept."""
    keep_every: PositiveCount | None = None
    """Checkpoints at multiples of this step are saved and kept for good, also if a resume changes this key."""
    resume_from: PathText | None = None
    """Branch another run's checkpoint into this `output_dir`. Schedule and mixture may differ."""


class LogConfig(Section):
    every: PositiveCount = 10
    """Steps between console lines."""
    to: Annotated[tuple[Literal["wandb", "tensorboard"], ...], OneOrMany] | None = None
    """The trackers. Null: `wandb` where an API key or `WANDB_MODE` is set."""
    project: str | None = None
    """The tracker's project. Null: `$WANDB_PROJECT`, else `distrain`."""
    name: str | None = None
    """The tracker's run name. Null: the name of `output_dir`."""
    profile: PositiveCount | None = None
    """Write a PyTorch profiler trace of this step."""


def _minutes_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


class SlurmConfig(Section):
    gpus_per_node: Count = 8
    """GPUs to ask for on each node, a rank each. 0 runs one CPU rank a node."""
    partition: str | None = None
    """The partition."""
    account: str | None = None
    """The account to charge."""
    time: Annotated[str, BeforeValidator(_minutes_as_text)] | None = None
    """The time limit, as sbatch reads it. The job saves before it and requeues itself."""
    setup: Texts = ()
    """Shell lines to run first, such as `module load cuda`."""
    args: Texts = ()
    """More sbatch options, as they are."""


class Recipe(Section):
    output_dir: PathText = "runs/default"
    """Where the run lives."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """The one seed for weights, split, order and dropout."""
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    moe: MoeConfig = MoeConfig()
    layout: LayoutConfig = LayoutConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    slurm: SlurmConfig = SlurmConfig()
