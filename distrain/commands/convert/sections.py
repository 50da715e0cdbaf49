"""A recipe's keys from another trainer's. The defaults here are Trainer's; `Arguments` has those of the others."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from distrain.commands.convert.arguments import Arguments, Keys, Name, given
from distrain.commands.convert.data import data_keys
from distrain.commands.convert.model import model_keys
from distrain.commands.convert.objective import objective_keys
from distrain.commands.convert.reinforcement import grpo_keys, is_grpo, prompt_keys, prompts_per_step
from distrain.errors import UserError
from distrain.recipe.section import Amount, Fraction, PositiveAmount, PositiveCount, Texts

_OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"], "adamw_8bit"),
    **{name: name for name in ("paged_adamw_32bit", "muon", "sgd")},
}
_SCHEDULES = {
    **dict.fromkeys(["cosine", "cosine_with_min_lr"], "cosine"),
    **dict.fromkeys(["constant", "constant_with_warmup"], "constant"),
    "linear": "linear",
    "warmup_stable_decay": "wsd",
}
_Switch = Annotated[bool | str, Field(union_mode="left_to_right")]  # Axolotl's may name a way to do it
_METRICS = {"loss": "loss", "rewards/accuracies": "reward_accuracy", "rewards/margins": "reward_margin"}


def recipe_keys(theirs: Arguments, ranks: int) -> Keys:
    sections = grpo_keys(theirs) if is_grpo(theirs) else {"objective": objective_keys(theirs)}
    objective, rollout = sections["objective"], sections.get("rollout")
    length, data, model = _length(theirs), data_keys(theirs), model_keys(theirs)
    if objective and data.get("learn") == "all":
        del data["learn"]
        theirs.leave("train_on_inputs", "a preference loss counts only the answers")
    batch = _global_batch(theirs, ranks)
    if rollout:
        batch, data = prompts_per_step(theirs, batch, rollout["samples"]), data | prompt_keys(theirs)
    log_every = _interval(theirs, "logging_steps", length, 500)
    return {
        "output_dir": theirs.take("output_dir", str, "trainer_output"),
        "seed": theirs.take("seed", int, 42),
        "model": model,
        "data": data,
        **sections,
        "train": {
            "global_batch_size": batch,
            **length,
            "precision": _precision(theirs),
            **_evaluation(theirs, any(key.startswith("eval") for key in data), length, log_every),
            **given(
                eval_at_start=theirs.take("eval_on_start", bool) or None,
                best=_best(theirs, "reward" if rollout else "loss"),
            ),
        },
        "optim": _optim(theirs) | _lora_plus(theirs, model),
        "layout": _layout(theirs),
        "checkpoint": _checkpoint(theirs, length) | {"every_minutes": None},  # timed ones would displace theirs
        "log": _log(theirs, log_every),
    }


def _global_batch(theirs: Arguments, ranks: int) -> int:
    per_device = theirs.take("per_device_train_batch_size", PositiveCount, 8)
    whole = theirs.take("batch_size", PositiveCount, 0) if theirs.trainer == "Axolotl" else 0
    accumulation = theirs.take("gradient_accumulation_steps", PositiveCount, max(1, whole // per_device))
    ranks = max(1, ranks // _ranks_per_batch(theirs))
    rows = per_device * accumulation * ranks
    on = f"{ranks} data-parallel ranks" if ranks > 1 else "1 rank (if it ran on more GPUs, pass --ranks)"
    theirs.notes.append(
        f"global_batch_size {rows} = {per_device} per device x {accumulation} accumulation steps x {on}."
    )
    return rows


def _ranks_per_batch(theirs: Arguments) -> int:
    if tensor := _degree(theirs, "tensor_parallel_size"):
        theirs.leave("tensor_parallel_size")
    return (tensor or 1) * (_degree(theirs, "context_parallel_size") or 1)


def _length(theirs: Arguments) -> Keys:
    steps = theirs.take("max_steps", int, -1)
    if steps <= 0:
        return {"epochs": theirs.take("num_train_epochs", PositiveAmount, 3)}
    theirs.leave("num_train_epochs", "max_steps overrides it, as in Trainer")
    return {"steps": steps}


def _interval(theirs: Arguments, name: str, length: Keys, default: int) -> int:
    """Trainer reads a value below 1 as a fraction of the run."""
    value = theirs.take(name, Amount) or default
    if value >= 1:
        return int(value)
    if "steps" in length:
        return math.ceil(value * length["steps"])
    theirs.leave(name, f"a fraction of the run needs max_steps; it is {default} steps here")
    return default


def _precision(theirs: Arguments) -> str:
    bf16, fp16 = theirs.take("bf16", bool | Literal["auto"]), theirs.take("fp16", bool)
    if bf16 is True and fp16:
        raise UserError(f"{theirs.path}: bf16 and fp16 are both true. Keep one of them.")
    return "fp16" if fp16 else "auto" if bf16 == "auto" else "bf16" if bf16 else "fp32"


def _strategy(theirs: Arguments, kind: str, default: str) -> str:
    """Axolotl's follows from whether the file has `eval_steps`, `evals_per_epoch` or `save_steps`."""
    if theirs.trainer == "Axolotl":
        is_by_epoch = kind == "save" or theirs.spelled("evals_per_epoch")
        default = "steps" if theirs.spelled(f"{kind}_steps") else "epoch" if is_by_epoch else "no"
    return theirs.take(f"{kind}_strategy", Literal["no", "steps", "epoch", "best"], default)


def _best(theirs: Arguments, usual: str) -> Keys | None:
    patience = theirs.take("early_stopping_patience", int) or None
    if not (theirs.take("load_best_model_at_end", bool) or patience):
        return None
    metric = theirs.take("metric_for_best_model", str, usual).removeprefix("eval_")
    if usual != "loss" and metric == "loss":
        theirs.leave(
            "metric_for_best_model greater_is_better", f"an evaluation has no loss; the recipe has eval_{usual}"
        )
        return given(metric=f"eval_{usual}", patience=patience)
    if metric not in (*_METRICS, usual):
        theirs.notes.append(f"train.best.metric is eval_{metric}: add a callback that returns it.")
    is_max = theirs.take("greater_is_better", bool, not metric.endswith("loss"))
    return given(metric=f"eval_{_METRICS.get(metric, metric)}", mode="max" if is_max else "min", patience=patience)


def _evaluation(theirs: Arguments, has_data: bool, length: Keys, log_every: int) -> Keys:
    strategy = _strategy(theirs, "eval", "no")
    if strategy != "no" and not has_data:
        theirs.notes.append("The file names no evaluation data: set data.eval or data.eval_rows.")
    if strategy == "steps":
        return {"eval_every": _interval(theirs, "eval_steps", length, log_every)}
    theirs.leave("eval_steps", "eval_strategy is not steps")
    if strategy != "epoch":
        return {}
    if theirs.take("evals_per_epoch", int, 1) > 1:
        theirs.leave("evals_per_epoch", "the recipe evaluates once an epoch; see train.eval_every")
    return {"eval_every": "epoch"}


def _optim(theirs: Arguments) -> Keys:
    asked = "muon" if theirs.take("use_muon", bool) else theirs.take("optim", Name, "adamw_torch")
    name = _OPTIMIZERS.get(asked, "adamw_8bit" if "bit" in asked.removesuffix("32bit") else "adamw")
    if asked not in _OPTIMIZERS:
        theirs.leave("optim", f"distrain has no such optimizer; the recipe has {name}")
    lr = theirs.take("learning_rate", Amount, 5e-5)
    is_null = theirs.given.get("max_grad_norm", 1) is None and theirs.trainer != "Axolotl"  # where it is the default
    clip = None if is_null else theirs.take("max_grad_norm", float, 1.0)
    keys = {"name": name, "lr": lr, "max_grad_norm": clip if clip and clip > 0 else None}
    if name == "sgd":
        theirs.leave("adam_beta1 adam_beta2 adam_epsilon weight_decay", "Trainer's sgd does not use it")
    else:
        keys["betas"] = (theirs.take("adam_beta1", Fraction, 0.9), theirs.take("adam_beta2", Fraction, 0.999))
        keys["eps"] = theirs.take("adam_epsilon", PositiveAmount, 1e-8)
        keys["weight_decay"] = theirs.take("weight_decay", Amount, 0.0)
    return keys | _schedule(theirs, lr)


def _lora_plus(theirs: Arguments, model: Keys) -> Keys:
    ratio = theirs.take("loraplus_lr_ratio", PositiveAmount) if model.keys() & {"lora", "adapter"} else None
    return {"groups": [{"match": "lora_B", "lr_scale": ratio}]} if ratio else {}


def _schedule(theirs: Arguments, lr: float) -> Keys:
    asked = theirs.take("lr_scheduler_type", Name, "linear")
    schedule = _SCHEDULES.get(asked, "cosine" if "cosine" in asked else "linear")
    if asked not in _SCHEDULES:
        theirs.leave("lr_scheduler_type", f"distrain has no such schedule; the recipe has {schedule}")
    if asked == "constant":
        theirs.leave("warmup_steps warmup_ratio", "Trainer's constant schedule has no warmup")
        return {"schedule": schedule}
    return {"schedule": schedule, **_warmup(theirs), **_decay(theirs, schedule, lr)}


def _warmup(theirs: Arguments) -> Keys:
    steps = theirs.take("warmup_steps", Amount)
    if steps == 0:
        theirs.defaults.pop("warmup_ratio", None)
    if not steps:
        return given(warmup_ratio=theirs.take("warmup_ratio", Fraction) or None)
    theirs.leave("warmup_ratio", "warmup_steps overrides it, as in Trainer")
    return {"warmup_steps": int(steps)} if steps >= 1 else {"warmup_ratio": steps}


def _decay(theirs: Arguments, schedule: str, lr: float) -> Keys:
    options = dict(theirs.take("lr_scheduler_kwargs", dict[str, float | str | None], {}))
    floor = options.pop("min_lr_rate", None) or options.pop("min_lr_ratio", None)
    floor = floor or (theirs.take("cosine_min_lr_ratio", Fraction) if schedule == "cosine" else None)
    if isinstance(options.get("min_lr"), float) and lr:
        floor = options.pop("min_lr") / lr
    decay_steps = options.pop("num_decay_steps", None) if schedule == "wsd" else None
    if schedule == "wsd" and options.pop("decay_type", "cosine") != "linear":
        theirs.notes.append("The wsd schedule decays linearly here, whatever its decay_type was.")
    if left := [name for name, value in options.items() if value is not None]:
        theirs.leave("lr_scheduler_kwargs", f"the schedule has no {', '.join(left)}")
    return given(decay_steps=decay_steps, min_lr_ratio=floor)


def _layout(theirs: Arguments) -> Keys:
    """What the file does not ask for is left on `auto`: it changes only speed and memory."""
    deepspeed = theirs.take("deepspeed", str | dict)
    if isinstance(deepspeed, dict):
        theirs.leave("deepspeed", "save it as a JSON file, and name that in layout.deepspeed")
    fsdp = theirs.take("fsdp", bool | str | list[str])
    options = theirs.take("fsdp_config", dict[str, Any], {}) if theirs.trainer == "Axolotl" else {}
    is_offloaded = "offload" in str(fsdp) or options.get("offload_params") or options.get("fsdp_offload_params")
    recompute = [theirs.take(name, _Switch) for name in ("gradient_checkpointing", "activation_checkpointing")]
    if deepspeed and _degree(theirs, "context_parallel_size"):
        theirs.leave("context_parallel_size", "layout.context_parallel needs DDP or FSDP; remove layout.deepspeed")
    shards, replicas = (_degree(theirs, name) for name in ("dp_shard_size", "dp_replicate_size"))
    return given(
        engine="fsdp" if fsdp or options else None,
        offload="all" if is_offloaded else None,
        deepspeed=deepspeed if isinstance(deepspeed, str) else None,
        recompute=any(recompute) or None,
        offload_activations=bool(theirs.take("activation_offloading", _Switch)) or None,
        shard_ranks=shards * _ranks_per_batch(theirs) if shards and replicas else None,
        context_parallel=None if deepspeed else _degree(theirs, "context_parallel_size"),
        expert_parallel=_degree(theirs, "expert_parallel_size"),
        compile=theirs.take("torch_compile", bool | Literal["auto"]) is True or None,
        find_unused_parameters=theirs.take("ddp_find_unused_parameters", bool) or None,
    )


def _degree(theirs: Arguments, setting: str) -> int | None:
    return ranks if (ranks := theirs.take(setting, PositiveCount, 1)) > 1 else None


def _checkpoint(theirs: Arguments, length: Keys) -> Keys:
    """Without a limit, Trainer keeps every checkpoint."""
    strategy = _strategy(theirs, "save", "steps")
    limit = theirs.take("save_total_limit", int, 0)
    if theirs.take("saves_per_epoch", int, 1) > 1:
        theirs.leave("saves_per_epoch", "the recipe saves once an epoch; see checkpoint.every")
    if strategy == "best":
        theirs.leave("save_strategy", "the recipe saves by steps; train.best keeps the best checkpoint")
    if strategy in ("steps", "best"):
        every = _interval(theirs, "save_steps", length, 500)
        return {"every": every, "every_epoch": False, **({"keep": limit} if limit > 0 else {"keep_every": every})}
    theirs.leave("save_steps", "save_strategy is not steps")
    if strategy == "no":
        return {"every": None, "every_epoch": False}
    most_epochs = length.get("steps") or math.ceil(length["epochs"])
    return {"every": None, "every_epoch": True, "keep": limit if limit > 0 else most_epochs}


def _log(theirs: Arguments, every: int) -> Keys:
    ours = ("wandb", "tensorboard")
    asked = theirs.take("report_to", Texts)
    if others := [name for name in asked or () if name not in (*ours, "all", "none")]:
        theirs.leave("report_to", f"the trackers are wandb and tensorboard, not {', '.join(others)}")
    project = theirs.take("project", str)
    if theirs.trainer == "Axolotl":
        is_on = {
            "wandb": theirs.take("use_wandb", bool) or project,
            "tensorboard": theirs.take("use_tensorboard", bool),
        }
        asked = [name for name in ours if is_on[name]]
    return given(
        every=every,
        to=None if asked is None else [name for name in ours if name in asked or "all" in asked],
        project=None if project == "huggingface" else project,
        name=theirs.take("run_name", str),
    )
