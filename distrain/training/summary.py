"""What a run really got: as data for `status.json`, and as the lines that it starts with."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from distrain.engines.base import Engine
from distrain.engines.layout import Layout
from distrain.models.loading_notes import loading_notes
from distrain.modules.moe import moe_blocks
from distrain.modules.vision import part_of
from distrain.recipe.classes import reference_to
from distrain.recipe.stages import in_words, stages_of
from distrain.results import card
from distrain.rollouts.check import Decoding
from distrain.runtime import hardware
from distrain.training.intervals import evaluation_interval
from distrain.training.setup import Job, Plan
from distrain.training.setup.plan_notes import plan_notes

_SERVER_KEYS = ("rollout.weights_dir", "rollout.concurrency", "rollout.max_sampler_gap")


def parameter_counts(job: Job) -> dict[str, int]:
    stats = job.stats
    counts = {"total": stats.all.count, "trainable": stats.all.trainable}
    if stats.moe_layers:
        counts |= {"active": stats.active, "shared_experts": stats.shared, "routed_experts": stats.routed.count}
    if stats.vision.count:
        counts["vision"] = stats.vision.count
    if stats.all.quantized:
        counts["quantized"] = stats.all.quantized
    return counts


def setup_of(
    job: Job, plan: Plan, engine: Engine, notes: Sequence[str] = (), decoding: Decoding | None = None
) -> dict[str, Any]:
    world, stats = engine.world, job.stats
    return {
        "ranks": world.size,
        "device": hardware.device_name(world.device),
        **asdict(plan.layout),
        "precision": job.machine.precision,
        **engine.describe(),
        "model": job.lazy_model.model_class.__name__,
        "parameters": parameter_counts(job),
        "quantize": job.recipe.model.quantize,
        "quantized_share": stats.all.quantized / stats.stock,
        "trainable_share": stats.all.trainable / stats.all.count,
        "objective": reference_to(job.recipe.objective.name),
        "balance": job.balancing.method,
        "kernels": plan.kernels.describe(stats.moe_layers > 0) | ({"sampler": decoding.label} if decoding else {}),
        "max_length": job.corpus.max_length,
        "estimated_memory_gib": sum(plan.memory.values()) / hardware.GIB,
        "host_memory_gib": plan.host.needed / hardware.GIB,
        "notes": [
            *job.spec.notes,
            *loading_notes(job.lazy_model, job.spec),
            *notes,
            *plan.kernels.notes,
            *(decoding.notes if decoding else ()),
            *engine.notes,
            *_notes(job, plan),
        ],
    }


def opening_lines(job: Job, plan: Plan, setup: dict[str, Any]) -> list[str]:
    recipe = job.recipe
    counts = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in setup["parameters"].items())
    engine = [
        f"{setup['ranks']} rank{'s' if setup['ranks'] > 1 else ''} on {setup['device']}",
        *_layout_words(plan.layout),
    ]
    kernels = setup["kernels"] | {"batches": "sequence packing" if plan.kernels.packed else "padded"}
    facts = {
        "model": f"{setup['model']}, {f'from {recipe.model.path}' if recipe.model.path else 'from scratch'}",
        "parameters": counts,
        **_tuning_facts(job, setup),
        "vision": job.images and _vision_fact(job),
        "objective": _objective_fact(job, plan),
        "experts": job.stats.moe_layers and _experts_fact(job),
        "layout": ", ".join(engine),
        "deepspeed": setup.get("deepspeed"),
        "precision": job.machine.precision
        + ("" if job.machine.precision == "fp32" else " compute, fp32 master weights"),
        "kernels": "; ".join(f"{part}: {kernel}" for part, kernel in kernels.items()),
        "optimizer": (
            f"{setup['optimizer']}, peak lr {recipe.optim.lr:g}, {recipe.optim.schedule}, warm-up {job.schedule.warmup}"
        ),
        "best": _best_fact(job),
        "groups": "; ".join(
            f"{', '.join(group.match)} at {group.lr_scale:g}x the learning rate" for group in recipe.optim.groups
        ),
        "length": _length_fact(job),
        "memory": f"about {setup['estimated_memory_gib']:.1f} of {job.machine.memory / hardware.GIB:.1f} GiB per rank",
    }
    return [f"{name:11} {fact}" for name, fact in facts.items() if fact] + [
        f"{'note':11} {note}" for note in setup["notes"]
    ]


def _layout_words(layout: Layout) -> list[str]:
    words = {
        f"engine {layout.engine}": True,
        f"offload {layout.offload}": layout.offload != "none",
        f"HSDP in groups of {layout.shard_ranks}": layout.shard_ranks,
        f"expert parallelism over {layout.expert_parallel} ranks": layout.expert_parallel,
        f"context parallelism over {layout.context_parallel} ranks": layout.context_parallel,
        f"micro-batches of up to {layout.micro_tokens:,} tokens": True,
        "activation checkpointing": layout.recompute is True,
        "selective activation checkpointing": layout.recompute == "selective",
        "layer inputs in host memory": layout.offload_activations,
        f"tiles of {layout.tile_tokens or 0:,} tokens": layout.tile_tokens,
        "torch.compile": layout.compile,
    }
    return [word for word, applies in words.items() if applies]


def _objective_fact(job: Job, plan: Plan) -> str | None:
    objective = job.recipe.objective
    if objective.is_default:
        return None
    fact = objective.traits.describe(objective)
    if job.teacher:
        held = "sharded" if plan.layout.for_a_teacher().engine == "fsdp" else "whole on each rank"
        precision = job.teacher.recipe.model.quantize or job.machine.precision
        fact += f" ({job.teacher.stats.all.count:,} parameters, {precision}, {held})"
    elif objective.traits.live_model:
        fact += " (on the same base weights)"
    return fact if objective.traits.has_dropout else f"{fact}; dropout is off"


def _length_fact(job: Job) -> str:
    recipe, longest = job.recipe, job.corpus.max_length
    if recipe.data.train:
        rows = in_words(recipe.train.global_batch_size, "prompts" if job.corpus.new_tokens else "rows")
        if job.corpus.new_tokens:
            samples = f"{recipe.rollout.samples} sample(s) of up to {job.corpus.new_tokens:,} tokens"
            return f"{job.length.steps:,} steps of {rows}, each with {samples}"
        return f"{job.length.steps:,} steps of {rows}, {longest:,} tokens per row at most"
    steps = f"{job.last_step:,} steps" if job.last_step else "as many steps as your loop takes"
    return f"{steps}, planned for rows of up to {longest:,} tokens (data.max_length)"


def _best_fact(job: Job) -> str | None:
    if not (best := job.recipe.train.best):
        return None
    interval = evaluation_interval(job)
    every = {"epoch": "epoch", 1: "step"}.get(interval or 1, f"{interval} steps")
    fact = f"the step with the {'highest' if best.mode == 'max' else 'lowest'} {best.metric}"
    return f"{fact}, evaluating every {every}" if job.is_evaluated else fact


def warnings(job: Job) -> list[str]:
    recipe, factor = job.recipe, job.recipe.objective.traits.ruinous_lr_factor
    if not factor or round(recipe.optim.lr / recipe.default_lr, 6) <= factor:
        return []
    return [
        f"optim.lr={recipe.optim.lr:g} is far too high a learning rate for {recipe.objective.kind}, and is likely to "
        f"ruin the model. Leave it out for the usual {recipe.default_lr:g}."
    ]


def _vision_fact(job: Job) -> str:
    trained = {part_of(job.lazy_model.model, name) for name in job.lazy_model.trainable}
    facts = [f"the {part} {'trains' if part in trained else 'is frozen'}" for part in ("tower", "projector")]
    return f"{', and '.join(facts)} (model.train_vision)"


def _experts_fact(job: Job) -> str:
    stats = job.stats
    return (
        f"{stats.experts_chosen} of {stats.experts} chosen in {stats.moe_layers} layers, routing in fp32, "
        f"balance: {job.balancing.method}"
    )


def _tuning_facts(job: Job, setup: dict[str, Any]) -> dict[str, str]:
    model, stats, facts = job.recipe.model, job.stats, {}
    if model.quantize:
        facts["quantized"] = f"{setup['quantized_share']:.1%} of the weights are in {model.quantize}"
        if stats.moe_layers:
            left_out = [block.name for block in moe_blocks(job.lazy_model.model) if not stats.routed.quantized]
            facts["quantized"] += (
                f"; the experts of {', '.join(left_out)} are not" if left_out else ", the experts included"
            )
        if not model.lora:
            facts["trains"] = (
                f"{setup['trainable_share']:.1%} of the weights: without LoRA only the unquantized ones can train"
            )
    if model.lora:
        facts["lora"] = f"rank {model.lora.rank}, {setup['trainable_share']:.2%} of the weights train"
        if stats.moe_layers:
            facts["lora"] += "; routed experts are " + (
                "adapted" if model.lora.experts else "not adapted (model.lora.experts)"
            )
    if model.adapter:
        facts["lora"] += f"; going on from {model.adapter}"
    if frozen := job.lazy_model.frozen_by_recipe:
        count = sum(job.lazy_model.shapes[name].numel() for name in frozen)
        is_tied = any(len(job.lazy_model.aliases[name]) > 1 for name in frozen)
        facts["frozen"] = f"{count:,} parameters" + ("; the head and the embedding are one tensor" if is_tied else "")
    if model.upcycle:
        facts["upcycled"] = "each expert starts as a copy of its layer's MLP, and the routers from the seed"
    if job.trained_tokens and model.lora:
        tokenizer, ids = job.corpus.tokenizer, job.trained_tokens[:10]
        tokens = " ".join((tokenizer and tokenizer.convert_ids_to_tokens(id_)) or str(id_) for id_ in ids)
        facts["tokens"] = (
            f"the rows of {tokens} are made trainable, as adapters alone could not teach them. {card.TOKEN_ROWS}"
            if model.lora.train_tokens
            else f"the rows of {tokens} stay frozen (model.lora.train_tokens=false), so the model may not learn to stop"
        )
    return facts


def _keys_without_effect(job: Job, plan: Plan) -> list[str]:
    """Those that are not at their default, though the rest of the recipe leaves them nothing to do."""
    recipe, method = job.recipe, job.balancing.method
    is_sgd = recipe.optim.name == "sgd"
    reasons = {
        "moe.balance": (
            method == "bias" and len(job.balancing.frozen_layers) == job.stats.moe_layers and "all routers are frozen"
        ),
        "moe.balance_weight": method not in ("loss", "model") and f"the balance is {method}",
        "moe.bias_rate": method != "bias" and f"the balance is {method}",
        "optim.betas": is_sgd and "the optimizer is sgd",
        "optim.eps": is_sgd and "the optimizer is sgd",
        "optim.min_lr_ratio": recipe.optim.schedule == "constant" and "the schedule is constant",
        "train.eval_every": (
            (not job.is_evaluated and not recipe.log.samples and "there is no evaluation data")
            or (recipe.train.eval_every == "epoch" and not recipe.data.train and "only data.train has epochs")
        ),
        "train.eval_task_limit": not recipe.train.eval_tasks and "there are no train.eval_tasks",
        "train.eval_at_start": (
            not (job.is_evaluated or recipe.log.samples or recipe.callbacks) and "there is no evaluation data"
        ),
        "rollout.max_turns": not recipe.rollout.tools and "there are no rollout.tools",
        **dict.fromkeys(_SERVER_KEYS, not recipe.rollout.server and "there is no rollout.server"),
        "checkpoint.mirror_wait_minutes": not recipe.checkpoint.mirror and "there is no checkpoint.mirror",
        "train.skip_steps": min(recipe.train.skip_steps, default=0) > job.length.steps and "the run ends before them",
        "log.layers": (recipe.log.layers or 0) > job.length.steps and "the run ends before that step",
        "log.sample_tokens": not recipe.log.samples and "there are no log.samples",
        "model.freeze": not job.lazy_model.frozen_by_recipe and "those weights are frozen already",
        "model.train_vision": not job.images and "there are no images",
        "log.profile": (recipe.log.profile or 0) > job.length.steps and "the run ends before that step",
        "layout.recompute": not job.stats.layers and "the model has no list of layers",
        "layout.tile_tokens": recipe.layout.tile_tokens and not plan.kernels.tileable and "no module can be tiled",
        "layout.offload_activations": (
            plan.layout.offload_activations and job.machine.device == "cpu" and "a CPU has no other memory"
        ),
    }
    notes = []
    for key, reason in reasons.items():
        section, name = getattr(recipe, key.partition(".")[0]), key.partition(".")[2]
        if reason and getattr(section, name) != type(section).model_fields[name].default:
            notes.append(f"{key} has no effect: {reason}")
    return notes


def _stages_never_reached(job: Job) -> list[str]:
    settings: dict[str, Any] = {
        f"data.train.{at}.weight": source.weight for at, source in enumerate(job.recipe.data.train)
    }
    settings["train.global_batch_size"] = job.recipe.train.global_batch_size
    return [
        f"the stage of {key} from step {last:,} has no effect: the run ends before that step"
        for key, setting in settings.items()
        if (last := max(stages_of(setting))) > job.length.steps
    ]


def _notes(job: Job, plan: Plan) -> list[str]:
    notes = _keys_without_effect(job, plan) + _stages_never_reached(job) + plan_notes(job, plan)
    notes += [f"the {job.recipe.objective.traits.live_model} is {note}" for note in plan.teacher_kernels.notes]
    objective, lora = job.recipe.objective, job.recipe.model.lora
    if lora and lora.dropout and not objective.traits.has_dropout:
        notes.append(f"model.lora.dropout has no effect: dropout is off under {objective.kind}")
    if not plan.fits:
        notes.append("no layout is expected to fit; this one needs least. See `distrain plan`")
    if (flag := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", job.machine.precision):
        notes.append(
            f"the launcher's mixed precision ({flag}) gives way to train.precision, which is {job.machine.precision}"
        )
    if job.recipe.optim.name.startswith("paged") and job.machine.device == "cpu":
        notes.append("on a CPU there is nothing to page to, so the optimizer is plain 32-bit AdamW")
    return notes
