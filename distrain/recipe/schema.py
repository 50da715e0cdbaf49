"""The recipe, and its keys that have no file of their own. The docstrings are the text of docs/reference.md."""

import copy
import os
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, JsonValue, model_validator

from distrain.recipe.data_keys import DataConfig
from distrain.recipe.metric_names import Mode, mode_by_name
from distrain.recipe.model_keys import ModelConfig
from distrain.recipe.objective_keys import ObjectiveConfig
from distrain.recipe.rollout_keys import RolloutConfig
from distrain.recipe.section import (
    Amount,
    Count,
    Fraction,
    Function,
    OneOrMany,
    PathText,
    PositiveAmount,
    PositiveCount,
    Section,
    Texts,
)
from distrain.recipe.slurm_keys import SlurmConfig
from distrain.recipe.stages import Staged
from distrain.recipe.step_lists import Steps
from distrain.runtime.local_paths import local_path

AutoFlag = Literal["auto"] | bool
S = TypeVar("S", bound=Section)
_LOOKS_LIKE_A_FILE = re.compile(r"\S*(/\S*|\.\w{2,8})")


def _split_at_commas(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for text in texts for name in text.split(",") if name.strip()))


class BestConfig(Section):
    """The `train.best` keys: which checkpoint becomes the result, and early stopping."""

    metric: str = "eval_loss"
    """A field of an evaluation's line in metrics.jsonl, or a number that a callback returns. For `grpo` the default is
    `eval_reward`."""
    mode: Mode | None = None
    """Whether its lowest or its highest value is the best. Null: the metric's own direction."""
    patience: PositiveCount | None = None
    """Early stopping: finish the run after this many evaluations without improvement."""


class TrainConfig(Section):
    """The `train` keys: batch size, length, precision and evaluation."""

    alternatives = (("steps", "epochs", "tokens"),)

    global_batch_size: Staged[PositiveCount] = 32
    """Rows in one optimizer step, over all ranks; with rollouts, prompts. Gradient accumulation follows from it and
    `layout.micro_tokens`.
    It may be stages: `{1: 256, 2000: 1024}`, as `{first step: value}`."""
    steps: PositiveCount | None = None
    """The run's length in optimizer steps. With none of `steps`, `epochs` and `tokens` it is one epoch."""
    epochs: PositiveAmount | None = None
    """The run's length in epochs; may be a fraction. The run's last batch may be short."""
    tokens: PositiveCount | None = None
    """The run's length in tokens, turned into steps by the mean row length."""
    stop_at_step: PositiveCount | None = None
    """Save and stop after this step, leaving the schedule as it is."""
    skip_steps: Steps = ()
    """Steps whose rows are passed over with no update, such as `[7, "20-25"]`. Later ones may be added at a resume."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The compute dtype, for mixed precision. Trained weights always have fp32 master copies."""
    eval_every: PositiveCount | Literal["epoch"] | None = None
    """Steps between evaluations, or `epoch`. The last step is always evaluated. Null: no other is; with `train.best`,
    one every tenth of the run, every epoch or every 500 steps, whichever is shortest."""
    eval_at_start: bool = False
    """Also evaluate before the first step, as step 0."""
    eval_tasks: Annotated[Texts, AfterValidator(_split_at_commas)] = ()
    """Tasks of lm-evaluation-harness, by name or YAML file, that each evaluation logs as `eval/TASK/METRIC`."""
    eval_task_limit: PositiveCount | None = None
    """Score only this many documents of each task, from its start."""
    best: BestConfig | None = None
    """Keep the checkpoint of the best evaluated step, and make `final/` of it. Setting any key below turns it on."""


Beta = Annotated[Fraction, Field(lt=1)]


class ParameterGroup(Section):
    """Weights with a learning rate or weight decay of their own."""

    match: Annotated[Texts, Field(min_length=1)]
    """Patterns of the weights in this group."""
    lr_scale: Amount = 1.0
    """Their learning rate, as a multiple of the schedule's."""
    weight_decay: Amount | None = None
    """Their weight decay, that of norms and biases too. Null: as without the group."""


class OptimConfig(Section):
    """The `optim` keys: the optimizer and the learning rate schedule."""

    alternatives = (("warmup_steps", "warmup_ratio"),)

    name: Literal["adamw", "adamw_8bit", "paged_adamw_32bit", "muon", "sgd"] = "adamw"
    """`muon` updates hidden matrices and leaves the rest to AdamW; `sgd` has no momentum."""
    lr: Amount = 1e-4
    """The peak learning rate. For `dpo`, `ipo`, `simpo`, `orpo` and `grpo` the default is 1e-6, or 1e-5 with an
    adapter. For on-policy `distill` it is 1e-5, or 1e-4 with an adapter."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's decay rates."""
    eps: PositiveAmount = 1e-8
    """Adam's epsilon."""
    weight_decay: Amount = 0.0
    """Decoupled weight decay. Norms and biases get none."""
    max_grad_norm: PositiveAmount | None = 1.0
    """Clip the whole gradient to this norm. Null turns clipping off."""
    skip_spikes: PositiveAmount | None = None
    """Skip a step whose loss or gradient norm is this many standard deviations above the mean of the last 128 finite
    steps, once there are 32. 6 is usual."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """How the learning rate decays after warm-up. `wsd` (warmup-stable-decay) holds it, then decays linearly."""
    warmup_steps: Count | None = None
    """Steps of linear warm-up."""
    warmup_ratio: Fraction | None = None
    """The same, as a fraction of the run."""
    decay_steps: PositiveCount | None = None
    """Steps that the decay takes: the run's last for `wsd` (null: a tenth of the run), otherwise those right after
    warm-up (null: all the rest)."""
    min_lr_ratio: Fraction = 0.0
    """The learning rate decays to this fraction of `lr`."""
    groups: Annotated[tuple[ParameterGroup, ...], OneOrMany] = ()
    """Parameter groups. A weight is in the first that matches it. LoRA+ is `{"match": "lora_B", "lr_scale": 16}`."""

    @model_validator(mode="before")
    @classmethod
    def _null_lr_is_the_default(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            return {key: value for key, value in keys.items() if key != "lr" or value is not None}
        return keys

    @model_validator(mode="after")
    def _decay_needs_a_schedule(self) -> Self:
        if self.schedule == "constant" and self.decay_steps:
            raise ValueError("a constant schedule never decays; remove decay_steps, or set schedule to wsd")
        return self


class MoeConfig(Section):
    """The `moe` keys: load balancing for mixture-of-experts models."""

    balance: Literal["auto", "loss", "bias", "model", "none"] = "auto"
    """Load balancing: the auxiliary `loss`, or loss-free router `bias` updates. `auto` is `none` when the routers are
    frozen. Where the architecture has a router bias, it is `bias` for new routers and `none` for pretrained ones;
    else `loss`. `model` adds a custom class's own `aux_loss`."""
    balance_weight: Amount = 0.01
    """The weight of the balance loss."""
    bias_rate: Amount = 0.001
    """How far a router bias moves in a step."""
    z_loss_weight: Amount = 0.0
    """The weight of the router z-loss, the mean squared log-sum-exp of the router logits."""


class KernelsConfig(Section):
    """Switches for single kernels. One that is on is used where it is available and passes its check at start."""

    batches: bool = True
    """Sequence packing. Without it rows are padded, and attention is the model's own."""
    prefixes: bool = True
    """Computing a preference pair's or a group's prompt once. Without it each answer has its own copy."""
    images: bool = True
    """Running the tower once for each image, unpadded. Without it the model gets a micro-batch's images at once."""
    attention: bool = True
    """All of the GPU's attention kernels. Without them packed rows use SDPA, a document at a time."""
    gqa: bool = True
    """Grouped-query attention inside the kernel. Without it keys and values are repeated."""
    fa3: bool = True
    """FlashAttention-3, where it is installed."""
    fa4: bool = True
    """FlashAttention-4, where it is installed."""
    cudnn: bool = True
    """cuDNN attention, for micro-batches of equally long documents."""
    softcap: bool = True
    """The flash-attn package's kernel for soft-capped attention. Without it scores are made in blocks of queries."""
    recurrent: bool = True
    """Recurrent layers take the whole micro-batch, and their kernels reset the state at each document."""
    experts: bool = True
    """Sorting tokens by expert. Without it the experts run the model's own loop."""
    grouped_mm: bool = True
    """One grouped matmul for all experts. Without it each has its own."""
    head: bool = True
    """The chunked head. Without it all logits are made at once."""
    matmuls: bool = True
    """oneDNN for linear layers and the head, in fp32 on AMD's CPUs with AVX-512. Without it torch calls MKL."""
    weights: bool = True
    """Half-precision working weights, cast once a step (DDP). Without them autocast casts in each micro-batch."""
    sampler: bool = True
    """Sampling in batches. Without it each sample is drawn alone, through the model's own `generate`."""
    allocator: bool = True
    """Expandable segments in the CUDA allocator, unless you set `PYTORCH_ALLOC_CONF`."""


class LayoutConfig(Section):
    """How a run uses its hardware. No key here changes what is learned."""

    engine: Literal["auto", "ddp", "fsdp", "zero1", "zero2", "zero3"] = "auto"
    """`auto` follows the launcher's flags, else takes the fastest that fits."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer's state, or the weights too, in CPU memory."""
    deepspeed: PathText | None = None
    """Your own DeepSpeed JSON. `"auto"` is filled in; a value that contradicts the recipe is refused."""
    micro_tokens: Literal["auto"] | PositiveCount = "auto"
    """Tokens in one micro-batch on one rank (one row at least). Gradient accumulation makes up the global batch."""
    recompute: Literal["auto", "selective"] | bool = "auto"
    """Activation checkpointing: each layer runs again in backward; with `selective`, all of it but attention. `auto`:
    only if needed to fit, and then only in the micro-batches that need it, as with the next two keys."""
    tile_tokens: Literal["auto"] | PositiveCount | None = "auto"
    """The tokens that an MLP, the experts or a norm take at a time. Null: all at once."""
    offload_activations: AutoFlag = "auto"
    """Keep the inputs of checkpointed layers in host memory."""
    compile: AutoFlag = "auto"
    """Compile each layer with `torch.compile`. `auto`: on a GPU, if the run is long enough to repay it."""
    kernels: Literal["auto", "none"] | KernelsConfig = "auto"
    """`auto` takes every kernel that passes its check at start, and `none` runs the stock model. The keys below turn
    off one at a time, as in `layout.kernels.head=false`."""
    find_unused_parameters: AutoFlag = "auto"
    """Whether DDP looks for parameters without a gradient. `auto` needs no help with them."""
    shard_ranks: PositiveCount | None = None
    """HSDP: shard within groups of this many ranks and replicate across the groups (FSDP)."""
    expert_parallel: PositiveCount | None = None
    """Expert parallelism: divide each layer's experts among this many ranks (FSDP). Null: where that saves
    traffic."""
    context_parallel: PositiveCount | None = None
    """Context parallelism: split each micro-batch's tokens among this many ranks (DDP, FSDP). Null: only if one row
    does not fit one rank."""
    timeout_minutes: PositiveAmount = 10
    """How long ranks wait for one that has stalled, also in a callback. Tokenizing, saving and exporting do not
    count."""

    @property
    def kernels_turned_off(self) -> set[str]:
        switches = KernelsConfig() if isinstance(self.kernels, str) else self.kernels
        return {name for name, is_on in switches if not is_on or self.kernels == "none"}


class CheckpointConfig(Section):
    """The `checkpoint` keys: when to save, what to keep, and where to branch from."""

    every: PositiveCount | None = 500
    """Steps between checkpoints."""
    every_minutes: PositiveAmount | None = 30
    """Minutes between checkpoints."""
    every_epoch: bool = True
    """Save at the end of each epoch."""
    keep: PositiveCount = 3
    """How many of the newest checkpoints are kept."""
    keep_every: PositiveCount | None = None
    """Checkpoints at multiples of this step are saved and kept for good, also if a resume changes this key."""
    adapter_only: bool = False
    """Make `final/` of a LoRA run the adapter alone, even if stock PEFT then loads another model than was trained."""
    resume_from: PathText | None = None
    """Branch from another run's checkpoint into this, new `output_dir`. Schedule and data mixture may differ."""
    restart_schedule: bool = False
    """With `resume_from`: steps and schedule count from the branch point, while each source goes on where it was
    and the optimizer's state is kept. This is how to anneal."""
    mirror: PathText | None = None
    """An fsspec URL, such as `s3://bucket/runs`. Checkpoints and `final/` are copied in the background to a folder
    there that is named as `output_dir` is. A start with an empty `output_dir` resumes that copy."""
    mirror_wait_minutes: PositiveAmount = 30
    """The longest that a run waits for its last copy before it stops or finishes."""

    @model_validator(mode="after")
    def _restart_needs_a_branch(self) -> Self:
        if self.restart_schedule and not self.resume_from:
            raise ValueError("restart_schedule needs checkpoint.resume_from; set that, or remove restart_schedule")
        return self


class LogConfig(Section):
    """The `log` keys: the console, the trackers and the profiler."""

    every: PositiveCount = 10
    """Steps between console lines, and between entries in rollouts.jsonl."""
    to: Annotated[tuple[Literal["wandb", "tensorboard"], ...], OneOrMany] | None = None
    """The trackers. Null: `wandb` where an API key or `WANDB_MODE` is set."""
    project: str | None = None
    """The tracker's project. Null: `$WANDB_PROJECT`, else `distrain`."""
    name: str | None = None
    """The tracker's run name. Null: the name of `output_dir`."""
    layers: PositiveCount | None = None
    """Steps between logging each layer's gradient, weight and update norms."""
    profile: PositiveCount | None = None
    """Write a PyTorch profiler trace of this step."""
    samples: tuple[str | dict[str, JsonValue], ...] | PathText = ()
    """Prompts (texts or rows), or a file of them, to answer greedily at each evaluation."""
    sample_tokens: PositiveCount = 128
    """The most tokens in such an answer."""

    def logs(self, step: int, last_step: int | None) -> bool:
        """Whether a step gets a console line, and what is too large to write at every step."""
        return step % self.every == 0 or step in (1, last_step)

    @property
    def samples_file(self) -> str | None:
        """`samples`, where it names a file of prompts and is no prompt itself."""
        if not isinstance(self.samples, str):
            return None
        return self.samples if _LOOKS_LIKE_A_FILE.fullmatch(self.samples) or os.path.lexists(self.samples) else None


class Recipe(Section):
    """A whole training run, as checked and frozen settings. The same recipe gives the same run on any hardware."""

    output_dir: Annotated[PathText, AfterValidator(local_path)] = "runs/default"
    """Where the run lives."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """The one seed for weights, split, order and dropout."""
    callbacks: Annotated[tuple[Function, ...], OneOrMany] = ()
    """Functions, or `"file.py:function"`, that get a `distrain.Step` after each step and its evaluation."""
    model: ModelConfig
    data: DataConfig = DataConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    rollout: RolloutConfig = RolloutConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    moe: MoeConfig = MoeConfig()
    layout: LayoutConfig = LayoutConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def default_lr(self) -> float:
        traits = self.objective.traits
        return traits.adapter_lr if self.model.lora or self.model.adapter else traits.lr

    @model_validator(mode="after")
    def _fill_in_defaults_that_follow_from_the_job(self) -> Self:
        """They are saved with the run, but still count as unset, so they follow an override of the objective."""
        if "lr" not in self.optim.model_fields_set:
            vars(self)["optim"] = _with_defaults(self.optim, lr=self.default_lr)
        if "samples" not in self.rollout.model_fields_set:
            vars(self)["rollout"] = _with_defaults(self.rollout, samples=self.objective.traits.samples)
        if (best := self.train.best) and "metric" not in best.model_fields_set:
            best = _with_defaults(best, metric=self.objective.traits.best_metric)
            vars(self)["train"] = _with_defaults(self.train, best=best)
        if (best := self.train.best) and not (best.mode and "mode" in best.model_fields_set):
            mode = self.objective.traits.modes.get(best.metric.removeprefix("eval_")) or mode_by_name(best.metric)
            vars(self)["train"] = _with_defaults(self.train, best=_with_defaults(best, mode=mode))
        return self

    @model_validator(mode="after")
    def _rollouts_fit_the_objective(self) -> Self:
        if not self.objective.takes_prompts:
            for key in (key for key, value in self.rollout if value != getattr(RolloutConfig(), key)):
                raise ValueError(
                    f"rollout.{key} has no effect unless objective.name is grpo, or distill with on_policy; remove it"
                )
        elif self.objective.rewards and self.rollout.samples < 2:
            raise ValueError("rollout.samples must be 2 or more: a sample is judged against the others of its prompt")
        elif self.train.tokens:
            raise ValueError(
                "train.tokens needs rows whose length is known beforehand; set train.steps or train.epochs"
            )
        return self


def _with_defaults(section: S, **values: Any) -> S:
    """A copy with these values. Unlike `model_copy`, it does not mark their keys as set."""
    changed = copy.copy(section)
    vars(changed).update(values)
    return changed
