"""Each section of a recipe from Trainer's keys. The defaults here are Trainer's, or Firefly's for its own keys."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import StringConstraints

from distrain.commands.convert.arguments import Arguments
from distrain.errors import UserError
from distrain.recipe.section import Amount, Fraction, PositiveAmount, PositiveCount, Texts

Keys = dict[str, Any]
Name = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]

_LORA_KEYS = "lora_rank lora_r lora_alpha lora_dropout lora_target_modules target_modules"
_OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"], "adamw"),
    **dict.fromkeys(["adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"], "adamw_8bit"),
    "paged_adamw_32bit": "paged_adamw_32bit",
    "sgd": "sgd",
}
_SCHEDULES = {
    **dict.fromkeys(["cosine", "cosine_with_min_lr"], "cosine"),
    **dict.fromkeys(["constant", "constant_with_warmup"], "constant"),
    "linear": "linear",
    "warmup_stable_decay": "wsd",
}


def recipe_keys(theirs: Arguments, ranks: int) -> Keys:
    if (task := theirs.take("task_type", Name, "sft")) not in ("sft", "pretrain", "causal_lm"):
        raise UserError(f"{theirs.path}: task_type is {task!r}, and distrain does only sft and pretrain.")
    length = _length(theirs)
    data = _data(theirs)
    log_every = _interval(theirs, "logging_steps", length, 500)
    return {
        "output_dir": theirs.take("output_dir", str, "trainer_output"),
        "seed": theirs.take("seed", int, 42),
        "model": _model(theirs),
        "data": data,
        "train": {
            "global_batch_size": _global_batch(theirs, ranks),
            **length,
            "precision": _precision(theirs),
            **_evaluation(theirs, "eval" in data, length, log_every),
        },
        "optim": _optim(theirs),
        "layout": _layout(theirs),
        "checkpoint": _checkpoint(theirs, length),
        "log": _log(theirs, log_every),
    }


def _given(**keys: Any) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}


def _to_fill_in(theirs: Arguments, key: str, placeholder: str) -> str:
    theirs.notes.append(f"Fill in {key}: the file does not name it.")
    return placeholder


def _model(theirs: Arguments) -> Keys:
    mode = theirs.take("train_mode", Literal["full", "lora", "qlora"])
    lora, quantize = _lora(theirs, mode), _quantize(theirs, mode)
    if theirs.has("lora_rank") and mode is None and quantize is None:
        theirs.notes.append('The base model is not quantized. For QLoRA, as Firefly runs it, add quantize="nf4".')
    return _given(
        path=theirs.take("model_name_or_path", str) or _to_fill_in(theirs, "model.path", "./path/to/model"),
        revision=theirs.take("model_revision", str),
        tokenizer=theirs.take("tokenizer_name tokenizer_name_or_path", str),
        trust_remote_code=theirs.take("trust_remote_code", bool) or None,
        quantize=quantize,
        lora=lora,
    )


def _lora(theirs: Arguments, mode: str | None) -> Keys | None:
    if not (mode != "full" if mode else theirs.take("use_peft", bool, theirs.has(*_LORA_KEYS.split()))):
        theirs.leave(_LORA_KEYS, "train_mode or use_peft turns LoRA off")
        return None
    rank, alpha = (16, 32) if theirs.has("use_peft", "lora_r") else (64, 16)  # TRL's defaults, and Firefly's
    targets = _names(theirs.take("lora_target_modules target_modules", Texts, ()))
    return _given(
        rank=theirs.take("lora_rank lora_r", PositiveCount, rank),
        alpha=theirs.take("lora_alpha", PositiveAmount, alpha),
        dropout=theirs.take("lora_dropout", Fraction, 0.05),
        targets=None if targets in ([], ["all-linear"]) else targets,
        also_train=_names(theirs.take("lora_modules_to_save modules_to_save", Texts, ())) or None,
        rslora=theirs.take("use_rslora", bool) or None,
        dora=theirs.take("use_dora", bool) or None,
    )


def _names(texts: tuple[str, ...]) -> list[str]:
    return [name for text in texts for name in re.findall(r"[^,\s]+", text)]


def _quantize(theirs: Arguments, mode: str | None) -> str | None:
    if theirs.take("load_in_4bit", bool) or mode == "qlora":
        return theirs.take("bnb_4bit_quant_type", Literal["nf4", "fp4"], "nf4")
    return "int8" if theirs.take("load_in_8bit", bool) else None


def _data(theirs: Arguments) -> Keys:
    train = theirs.take("train_file dataset_name", str | list[str])
    subset = theirs.take("dataset_config_name dataset_config", str) if isinstance(train, str) else None
    train = train or _to_fill_in(theirs, "data.train", "./path/to/data.jsonl")
    return _given(
        train={"path": train, "subset": subset} if subset else train,
        eval=theirs.take("eval_file validation_file", str | list[str]),
        max_length=theirs.take("max_seq_length max_length block_size model_max_length", PositiveCount),
        shuffle=_shuffle(theirs),
        workers=theirs.take("tokenize_num_workers preprocessing_num_workers dataset_num_proc", int) or None,
    )


def _shuffle(theirs: Arguments) -> Literal[False] | None:
    order = theirs.take("train_sampling_strategy", str, "random")
    if order not in ("random", "sequential"):
        theirs.leave("train_sampling_strategy", "rows are shuffled, or taken in file order")
    return False if order == "sequential" else None


def _global_batch(theirs: Arguments, ranks: int) -> int:
    per_device = theirs.take("per_device_train_batch_size", PositiveCount, 8)
    accumulation = theirs.take("gradient_accumulation_steps", PositiveCount, 1)
    rows = per_device * accumulation * ranks
    on = f"{ranks} ranks" if ranks > 1 else "1 rank (if Trainer ran on more GPUs, pass --ranks)"
    theirs.notes.append(
        f"global_batch_size {rows} = {per_device} per device x {accumulation} accumulation steps x {on}."
    )
    return rows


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
    chosen = [name for name in ("bf16", "fp16") if theirs.take(name, bool)]
    if len(chosen) > 1:
        raise UserError(f"{theirs.path}: bf16 and fp16 are both true. Keep one of them.")
    return chosen[0] if chosen else "fp32"


def _evaluation(theirs: Arguments, has_data: bool, length: Keys, log_every: int) -> Keys:
    strategy = theirs.take("eval_strategy evaluation_strategy", Literal["no", "steps", "epoch"], "no")
    if strategy != "no" and not has_data:
        theirs.notes.append("The file names no evaluation data: set data.eval or data.eval_rows.")
    if strategy == "steps":
        return {"eval_every": _interval(theirs, "eval_steps", length, log_every)}
    if strategy == "epoch":
        theirs.leave("eval_strategy evaluation_strategy", "evaluation comes at the end, and every train.eval_every")
    theirs.leave("eval_steps", "eval_strategy is not steps")
    return {}


def _optim(theirs: Arguments) -> Keys:
    asked = theirs.take("optim", Name, "adamw_torch")
    name = _OPTIMIZERS.get(asked, "adamw_8bit" if "8bit" in asked else "adamw")
    if asked not in _OPTIMIZERS:
        theirs.leave("optim", f"distrain has no such optimizer; the recipe has {name}")
    lr = theirs.take("learning_rate", Amount, 5e-5)
    clip = None if theirs.is_null("max_grad_norm") else theirs.take("max_grad_norm", float, 1.0)
    keys = {"name": name, "lr": lr, "max_grad_norm": clip if clip and clip > 0 else None}
    if name == "sgd":
        theirs.leave("adam_beta1 adam_beta2 adam_epsilon weight_decay", "Trainer's sgd does not use it")
    else:
        keys["betas"] = (theirs.take("adam_beta1", Fraction, 0.9), theirs.take("adam_beta2", Fraction, 0.999))
        keys["eps"] = theirs.take("adam_epsilon", PositiveAmount, 1e-8)
        keys["weight_decay"] = theirs.take("weight_decay", Amount, 0.0)
    return keys | _schedule(theirs, lr)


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
    steps = theirs.take("warmup_steps", Amount, 0)
    if not steps:
        return _given(warmup_ratio=theirs.take("warmup_ratio", Fraction) or None)
    theirs.leave("warmup_ratio", "warmup_steps overrides it, as in Trainer")
    return {"warmup_steps": int(steps)} if steps >= 1 else {"warmup_ratio": steps}


def _decay(theirs: Arguments, schedule: str, lr: float) -> Keys:
    options = dict(theirs.take("lr_scheduler_kwargs", dict[str, float | str | None], {}))
    floor = options.pop("min_lr_rate", None) or options.pop("min_lr_ratio", None)
    if isinstance(options.get("min_lr"), float) and lr:
        floor = options.pop("min_lr") / lr
    decay_steps = options.pop("num_decay_steps", None) if schedule == "wsd" else None
    if schedule == "wsd" and options.pop("decay_type", "cosine") != "linear":
        theirs.notes.append("The wsd schedule decays linearly here, whatever its decay_type was.")
    if left := [name for name, value in options.items() if value is not None]:
        theirs.leave("lr_scheduler_kwargs", f"the schedule has no {', '.join(left)}")
    return _given(decay_steps=decay_steps, min_lr_ratio=floor)


def _layout(theirs: Arguments) -> Keys:
    """What the file does not ask for is left on `auto`: it changes only speed and memory."""
    deepspeed = theirs.take("deepspeed", str | dict)
    if isinstance(deepspeed, dict):
        theirs.leave("deepspeed", "save it as a JSON file, and name that in layout.deepspeed")
    fsdp = theirs.take("fsdp", bool | str | list[str])
    return _given(
        engine="fsdp" if fsdp else None,
        offload="all" if "offload" in str(fsdp) else None,
        deepspeed=deepspeed if isinstance(deepspeed, str) else None,
        recompute=theirs.take("gradient_checkpointing", bool) or theirs.take("activation_checkpointing", bool) or None,
        compile=theirs.take("torch_compile", bool) or None,
        find_unused_parameters=theirs.take("ddp_find_unused_parameters", bool) or None,
    )


def _checkpoint(theirs: Arguments, length: Keys) -> Keys:
    """Without a limit, Trainer keeps every checkpoint."""
    strategy = theirs.take("save_strategy", Literal["no", "steps", "epoch", "best"], "steps")
    limit = theirs.take("save_total_limit", int, 0)
    if strategy == "best":
        theirs.leave("save_strategy", "checkpoints go by steps, minutes or epochs; the recipe has steps")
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
    return _given(
        every=every,
        to=None if asked is None else [name for name in ours if name in asked or "all" in asked],
        project=None if project == "huggingface" else project,
        name=theirs.take("run_name", str),
    )
