"""How a run is laid out over its ranks: what was asked for, and the one table of what goes with what."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from distrain.engines.deepspeed import config as deepspeed_config
from distrain.errors import UserError
from distrain.recipe import LayoutConfig, Recipe
from distrain.runtime.parallel import ParallelDims


@dataclass(frozen=True)
class LongRows:
    """The keys that take the place of a layout's own in a micro-batch that has a long row."""

    above: int  # the row's tokens, with its padding on the padded path
    recompute: bool | Literal["selective"]
    tile_tokens: int | None
    offload_activations: bool


@dataclass(frozen=True)
class Layout:
    """How a run uses its hardware: the `layout` keys, with `auto` resolved. None changes what is learned."""

    engine: str = "ddp"
    offload: str = "none"
    micro_tokens: int = 1
    recompute: bool | Literal["selective"] = False
    compile: bool = False
    shard_ranks: int | None = None
    expert_parallel: int | None = None
    deepspeed: str | None = None
    tile_tokens: int | None = None
    offload_activations: bool = False
    context_parallel: int | None = None
    long_rows: tuple[LongRows, ...] = ()  # by ascending size

    def for_row(self, size: int) -> "Layout":
        """As it applies to a micro-batch whose largest row has this many tokens."""
        keys = next((rows for rows in reversed(self.long_rows) if size > rows.above), self)
        return replace(
            self,
            recompute=keys.recompute,
            tile_tokens=keys.tile_tokens,
            offload_activations=keys.offload_activations,
            compile=self.compile and keys.tile_tokens == self.tile_tokens,  # tiles would break the other rows' graphs
        )

    @property
    def any_tile_tokens(self) -> int | None:
        """Those of the ordinary rows, or else of the long ones."""
        return self.tile_tokens or next((rows.tile_tokens for rows in self.long_rows if rows.tile_tokens), None)

    def parallel_dims(self, ranks: int, rank: int = 0) -> ParallelDims:
        shard = 1 if self.engine == "ddp" else self.shard_ranks or ranks
        return ParallelDims(ranks // shard, shard, self.expert_parallel or 1, rank, self.context_parallel or 1)

    @property
    def is_possible(self) -> bool:
        can_split = SUPPORT[self.engine].context_parallel
        return bool(self.recompute or not self.offload_activations) and (can_split or not self.context_parallel)

    def for_a_teacher(self) -> "Layout":
        """Where the student's weights are sharded, FSDP shards the teacher's. Otherwise every rank holds them."""
        kept = {key: getattr(self, key) for key in ("micro_tokens", "shard_ranks", "context_parallel")}
        return Layout("fsdp" if self.engine in ("fsdp", "zero3") else "ddp", tile_tokens=self.any_tile_tokens, **kept)

    @property
    def suits_compilation(self) -> bool:
        """Compiled layers keep views of their weights for backward, which ZeRO-3 then cannot free."""
        return self.engine != "zero3" or bool(self.recompute)

    @property
    def suits_working_weights(self) -> bool:
        """They take the memory of the copies that autocast keeps for backward, which activation checkpointing frees."""
        return self.engine == "ddp" and not self.recompute and not self.tile_tokens

    @property
    def has_groups(self) -> bool:
        """Whether `shard_ranks` and `expert_parallel` apply."""
        return SUPPORT[self.engine].groups


@dataclass(frozen=True)
class _Supports:
    """What one engine can run with."""

    optimizers: tuple[str, ...]
    offloads: tuple[str, ...]
    quantization: bool
    groups: bool = False  # shard_ranks and expert_parallel
    context_parallel: bool = False


_ELEMENTWISE = ("adamw", "sgd")  # DeepSpeed flattens its shards, and keeps their state in fp32
_ON_ANY_SHARD = (*_ELEMENTWISE, "muon", "paged_adamw_32bit")  # 8-bit state depends on where its blocks begin
SUPPORT = {
    "ddp": _Supports((*_ON_ANY_SHARD, "adamw_8bit"), ("none",), quantization=True, context_parallel=True),
    "fsdp": _Supports(_ON_ANY_SHARD, ("none", "all"), quantization=True, groups=True, context_parallel=True),
    "zero2": _Supports(_ELEMENTWISE, ("none", "optimizer"), quantization=True),
    "zero1": _Supports(_ELEMENTWISE, ("none", "optimizer"), quantization=True),
    "zero3": _Supports(_ELEMENTWISE, ("none", "optimizer", "all"), quantization=False),
}
# By `layout.offload`, the fastest first. With offload ZeRO-2 still keeps whole weights and fp32 gradients on the GPU.
_AUTO_ENGINES = {"none": ("ddp", "fsdp"), "optimizer": ("zero2", "zero3"), "all": ("zero3", "fsdp")}


def candidates(recipe: Recipe, ranks: int) -> list[Layout]:
    """The engines that the recipe, its DeepSpeed file and the launcher's flags leave open, the fastest first."""
    asked = _asked_for(recipe)
    _check_groups(recipe, ranks)
    if recipe.layout.offload_activations is True and not recipe.layout.recompute:
        raise UserError(
            "layout.offload_activations moves the inputs of checkpointed layers, and layout.recompute is false. "
            "The nearest choice that works is layout.recompute=selective."
        )
    working = [engine for engine in SUPPORT if not _obstacle(engine, asked, recipe)]
    if asked.engine in working:
        return [asked]
    if asked.engine == "auto" and working:
        engines = [engine for engine in _AUTO_ENGINES[asked.offload] if engine in working]
        if ranks == 1 and asked.offload == "none":  # there is nothing to shard among
            engines = engines[:1]
        return [replace(asked, engine=engine) for engine in engines[: 1 if asked.offload == "all" else None]]
    engine = "fsdp" if asked.engine == "auto" else asked.engine
    nearest = min(working, key=_NEAREST[engine].index, default=None)
    key, value = _obstacle(engine, asked, recipe) or ("", "")
    fix = f"layout.engine={nearest}" if nearest else f"to leave {key} out"
    raise UserError(f"The {engine} engine cannot run with {key}={value}. The nearest choice that works is {fix}.")


def for_one_process(recipe: Recipe) -> Recipe:
    """The recipe on the plainest layout, which changes nothing that is learned."""
    kept = ("micro_tokens", "recompute", "tile_tokens", "offload_activations", "kernels")
    layout = LayoutConfig(engine="ddp", compile=False).model_copy(update={k: getattr(recipe.layout, k) for k in kept})
    return recipe.model_copy(update={"layout": layout})


def fitted_to_ranks(recipe: Recipe, ranks: int) -> Recipe:
    """For a run that goes on with another number of ranks: each group size that does not divide them is replaced."""
    wanted = recipe.layout
    # A smaller shard group might not hold the state. The others also divide the experts and heads, so they only shrink.
    shard = next(size for size in range(min(wanted.shard_ranks or ranks, ranks), ranks + 1) if ranks % size == 0)
    sizes = {
        "shard_ranks": shard,
        "expert_parallel": math.gcd(wanted.expert_parallel or 1, shard),
        "context_parallel": math.gcd(wanted.context_parallel or 1, ranks),
    }
    changes = {
        key: size if size > 1 else None for key, size in sizes.items() if getattr(wanted, key) not in (None, size)
    }
    return recipe.model_copy(update={"layout": wanted.model_copy(update=changes)})


def shard_choices(layout: Layout, ranks: int, ranks_per_node: int) -> list[Layout]:
    """A layout with each HSDP shard group size that is open to it: whole nodes, the fewest first."""
    if not layout.has_groups or layout.shard_ranks:
        return [layout]
    step = math.lcm(ranks_per_node, layout.expert_parallel or 1)
    return [*(replace(layout, shard_ranks=size) for size in range(step, ranks, step) if ranks % size == 0), layout]


_NEAREST = {
    "ddp": ["zero1", "zero2", "fsdp", "zero3"],
    "zero1": ["zero2", "ddp", "fsdp", "zero3"],
    "zero2": ["zero1", "zero3", "fsdp", "ddp"],
    "zero3": ["fsdp", "zero2", "zero1", "ddp"],
    "fsdp": ["zero3", "zero2", "zero1", "ddp"],
}


def _obstacle(engine: str, asked: Layout, recipe: Recipe) -> tuple[str, Any] | None:
    supports = SUPPORT[engine]
    if recipe.optim.name not in supports.optimizers:
        return "optim.name", recipe.optim.name
    if asked.offload not in supports.offloads:
        return "layout.offload", asked.offload
    if recipe.model.quantize and not supports.quantization:
        return "model.quantize", recipe.model.quantize
    if asked.context_parallel and not supports.context_parallel:
        return "layout.context_parallel", asked.context_parallel
    groups = [(f"layout.{key}", size) for key in ("expert_parallel", "shard_ranks") if (size := getattr(asked, key))]
    return groups[0] if groups and not supports.groups else None


def _check_groups(recipe: Recipe, ranks: int) -> None:
    shard_ranks, expert_parallel = recipe.layout.shard_ranks or ranks, recipe.layout.expert_parallel or 1
    for key, size in [("shard_ranks", shard_ranks), ("context_parallel", recipe.layout.context_parallel or 1)]:
        if ranks % size:
            raise _no_divisor(key, size, "the number of ranks", ranks)
    if shard_ranks % expert_parallel:
        whole = "layout.shard_ranks" if recipe.layout.shard_ranks else "the number of ranks"
        raise _no_divisor("expert_parallel", expert_parallel, whole, shard_ranks)


def _no_divisor(key: str, size: int, whole: str, count: int) -> UserError:
    return UserError(
        f"layout.{key}={size} must divide {whole}, which is {count}. Choose a divisor, or layout.{key}=null."
    )


def _asked_for(recipe: Recipe) -> Layout:
    wanted = recipe.layout
    experts = wanted.expert_parallel if wanted.expert_parallel != 1 else None
    asked = Layout(wanted.engine, wanted.offload, shard_ranks=wanted.shard_ranks, expert_parallel=experts)
    context = wanted.context_parallel if wanted.context_parallel != 1 else None
    asked = replace(asked, deepspeed=wanted.deepspeed, context_parallel=context)
    if asked.engine == "auto" and not asked.deepspeed:
        asked = _with_launcher_flags(asked)
    if asked.deepspeed:
        engine, offload = deepspeed_config.layout_in(Path(asked.deepspeed), recipe)
        asked = replace(asked, engine=engine, offload=offload)
    return asked


def _with_launcher_flags(asked: Layout) -> Layout:
    """`accelerate launch` hands its flags, and its config file's, to the ranks as variables."""

    def flag(name: str) -> str:
        value = os.environ.get(name, "")
        return "" if value.lower() in ("none", "false") else value

    if flag("ACCELERATE_USE_FSDP"):
        return replace(asked, engine="fsdp", offload="all" if flag("FSDP_OFFLOAD_PARAMS") else asked.offload)
    if not flag("ACCELERATE_USE_DEEPSPEED"):
        return asked
    if file := flag("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        return replace(asked, deepspeed=file)
    parameters, optimizer = (flag(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what}_DEVICE") for what in ("PARAM", "OPTIMIZER"))
    if "nvme" in (parameters, optimizer):
        raise UserError("NVMe offload needs a path: copy ds_configs/zero3_nvme.json, and name it in layout.deepspeed.")
    stage = flag("ACCELERATE_DEEPSPEED_ZERO_STAGE") or "2"
    offload = "all" if parameters else "optimizer" if optimizer else asked.offload
    return replace(asked, engine="ddp" if stage == "0" else f"zero{stage}", offload=offload)
