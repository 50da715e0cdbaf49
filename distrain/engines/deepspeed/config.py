"""DeepSpeed's JSON, built-in or the user's: `"auto"` is filled in, and what contradicts the recipe is refused."""

import json
import math
from pathlib import Path
from typing import Any

from distrain.errors import UserError
from distrain.models.stats import ModelStats
from distrain.recipe import Recipe
from distrain.recipe.formats import read_keys
from distrain.recipe.stages import stages_of
from distrain.runtime.bundled import bundled

_AUTO = "auto"
# They would change what is learned, or take over what distrain does the same way for every engine.
_REFUSED = (
    *("amp.enabled", "torch_autocast.enabled", "compression_training", "progressive_layer_drop.enabled"),
    *("curriculum_learning.enabled", "data_efficiency.enabled", "sparse_gradients", "expert_parallel.enabled"),
    *("zero_optimization.zero_quantized_weights", "zero_optimization.zero_quantized_gradients"),
    *("zero_optimization.zenflow", "fp16.loss_scale", "fp16.fp16_master_weights_and_grads"),
    *("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states"),
)
_BATCH_FACTORS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def built_in(engine: str, offload: str) -> Path:
    suffix = {"none": "", "optimizer": "_offload", "all": "_offload_all"}[offload]
    return bundled("ds_configs") / f"{engine}{suffix}.json"


def layout_in(path: Path, recipe: Recipe) -> tuple[str, str]:
    """The engine and the offload that a file asks for."""
    config = _read(path)
    stage = _get(config, "zero_optimization.stage")
    if stage == _AUTO:
        stage = int(recipe.layout.engine[-1]) if recipe.layout.engine.startswith("zero") else 2
    if type(stage) is not int or stage not in (1, 2, 3):
        raise UserError(f"{path}: zero_optimization.stage must be 1, 2 or 3. For no sharding, use layout.engine=ddp.")
    offloads = [_is_offloaded(path, config, what) for what in ("param", "optimizer")]
    engine, offload = f"zero{stage}", "all" if offloads[0] else "optimizer" if offloads[1] else "none"
    if recipe.layout.engine not in (_AUTO, engine):
        raise _contradiction(path, "zero_optimization.stage", stage, "layout.engine", recipe.layout.engine)
    if recipe.layout.offload not in ("none", offload):
        raise _contradiction(path, "zero_optimization.offload_*", offload, "layout.offload", recipe.layout.offload)
    return engine, offload


def _is_offloaded(path: Path, config: dict[str, Any], what: str) -> bool:
    key = f"zero_optimization.offload_{what}.device"
    if (device := _get(config, key)) not in (None, _AUTO, "none", "cpu", "nvme"):
        raise UserError(f'{path}: {key} is {json.dumps(device)}. Write "cpu", "nvme" or "none".')
    return device in ("cpu", "nvme")


def check(path: Path, recipe: Recipe, ranks: int | None, precision: str, steps: int, warmup: int) -> None:
    """`ranks` is None for a run that goes on, perhaps on other ranks than the file's batch sizes were written for."""
    config, optim = _read(path), recipe.optim
    for key in _REFUSED:
        if _get(config, key) not in (None, False, 0, _AUTO):
            raise UserError(f"{path}: {key} would make this another run than on the other engines. Remove it.")
    bound_to_recipe = {
        "gradient_clipping": ("optim.max_grad_norm", optim.max_grad_norm or 0),
        "bf16.enabled": (f"train.precision ({precision})", precision == "bf16"),
        "bfloat16.enabled": (f"train.precision ({precision})", precision == "bf16"),
        "fp16.enabled": (f"train.precision ({precision})", precision == "fp16"),
        "optimizer.params.lr": ("optim.lr", optim.lr),
        "optimizer.params.betas": ("optim.betas", list(optim.betas)),
        "optimizer.params.eps": ("optim.eps", optim.eps),
        "optimizer.params.weight_decay": ("optim.weight_decay", optim.weight_decay),
        "optimizer.params.adam_w_mode": ("optim.name", True),
        "optimizer.params.momentum": ("optim.name", 0),
        "scheduler.params.warmup_max_lr": ("optim.lr", optim.lr),
        "scheduler.params.warmup_min_lr": ("optim.schedule (its warm-up starts at 0)", 0),
        "scheduler.params.warmup_type": ("optim.schedule (its warm-up is linear)", "linear"),
        "scheduler.params.warmup_num_steps": ("optim.warmup_steps", warmup),
        "scheduler.params.total_num_steps": ("train.steps", steps),
        "scheduler.params.cos_min_ratio": ("optim.min_lr_ratio", optim.min_lr_ratio),
    }
    for key, (ours, value) in bound_to_recipe.items():
        if _get(config, key) not in (None, _AUTO, value):
            raise _contradiction(path, key, _get(config, key), ours, value)
    kind, scheduler = _get(config, "optimizer.type"), _get(config, "scheduler.type")
    if kind not in (None, _AUTO) and {"adam": "adamw"}.get(str(kind).lower(), str(kind).lower()) != optim.name:
        raise _contradiction(path, "optimizer.type", kind, "optim.name", optim.name)
    if scheduler not in (None, _AUTO) and _SCHEDULERS.get(scheduler) != optim.schedule:
        raise _contradiction(path, "scheduler.type", scheduler, "optim.schedule", optim.schedule)
    for rows in stages_of(recipe.train.global_batch_size).values():
        if (given := config.get("train_batch_size")) not in (None, _AUTO, rows):
            raise _contradiction(path, "train_batch_size", given, "train.global_batch_size", rows)
        if ranks:
            _check_batch_factors(path, config, rows, ranks)


def _given_batch_factors(config: dict[str, Any]) -> list[str]:
    return [key for key in _BATCH_FACTORS if config.get(key) not in (None, _AUTO)]


def _check_batch_factors(path: Path, config: dict[str, Any], rows: int, ranks: int) -> None:
    keys = _given_batch_factors(config)
    if not keys:
        return
    for key in keys:
        if type(config[key]) is not int or config[key] < 1:
            raise UserError(f'{path}: {key} is {json.dumps(config[key])}. Write a whole number from 1, or "auto".')
    product = ranks * math.prod(config[key] for key in keys)
    if rows % product or (len(keys) == 2 and rows != product):
        raise _contradiction(path, f"{' x '.join(keys)} x {ranks} ranks", product, "train.global_batch_size", rows)


def set_aside(path: Path, stage: int) -> list[str]:
    """A note on each setting of a file that changes nothing that is learned, and that distrain cannot follow."""
    config = _read(path)
    notes = [f"{path}: {key} is turned off; it does not work here" for key in _unsupported_options(config, stage)]
    if _given_batch_factors(config):
        notes.append(f"{path}: its batch sizes have no effect: layout.micro_tokens sets the micro-batch size")
    return notes


def _unsupported_options(config: dict[str, Any], stage: int) -> list[str]:
    # With the first, DeepSpeed's map from parameters to their shards is wrong. It refuses the second when the number
    # of micro-batches in a step is not its own to choose.
    keys = ["round_robin_gradients", *(["overlap_comm"] if stage == 1 else [])]
    return [key for key in keys if config["zero_optimization"].get(key) is True]


def resolve(path: Path, stage: int, recipe: Recipe, weights: str, stats: ModelStats) -> dict[str, Any]:
    """What `deepspeed.initialize` gets. The optimizer, learning rate, gradient accumulation and loss scale are ours."""
    given, hidden = _read(path), stats.hidden
    sizes = {
        "stage": stage,
        "reduce_bucket_size": max(hidden * hidden * 16, 1 << 20),
        "stage3_prefetch_bucket_size": hidden * hidden * 16,
        "stage3_max_live_parameters": stats.outside_layers.count + 2 * stats.largest_layer.count,
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    zero = {
        key: sizes.get(key, value) if value == _AUTO else value for key, value in given["zero_optimization"].items()
    }
    zero["memory_efficient_linear"] = False  # it would replace torch's linear function for the whole process
    zero |= dict.fromkeys(_unsupported_options(given, stage), False)
    ours = ("optimizer", "scheduler", "train_batch_size", "bfloat16")
    config = _without_auto(
        {key: value for key, value in given.items() if key not in ours} | {"zero_optimization": zero}
    )
    return config | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": recipe.optim.max_grad_norm or 0.0,
        "bf16": {"enabled": weights == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": weights == "fp16", "loss_scale": 1.0},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": config.get("communication_data_type", "fp32"),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(
            f"layout.deepspeed: there is no file {path}. `distrain init ds_configs` copies the built-in ones."
        )
    return read_keys(path, ".json")


def _get(config: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Any other `"auto"` becomes DeepSpeed's default."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value not in (_AUTO, None)
    }


def _contradiction(path: Path, key: str, theirs: Any, our_key: str, ours: Any) -> UserError:
    return UserError(
        f"{path}: {key} is {json.dumps(theirs)}, but the recipe's {our_key} makes it {json.dumps(ours)}. "
        'Write "auto" there, or change the recipe.'
    )
