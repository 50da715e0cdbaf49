"""Judges each promise from the trials."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distrain.checkpoint.format import WEIGHTS, Checkpoint, optimizer_key
from distrain.commands.verify.stock import stock_losses
from distrain.commands.verify.trials import STEPS, Outcome, Trials
from distrain.data.row import IGNORE_INDEX, LOSS_WEIGHT, Row
from distrain.kernels.registry import KERNELS
from distrain.objectives.preference import answer_tokens
from distrain.objectives.reference_table import ReferenceTable
from distrain.recipe.stages import at_step, total_over
from distrain.runtime.files import read_json

_SAMPLED_ROWS = 200
_SGD_TOLERANCE = 1e-3
_SAMPLER_GAP_FACTOR = 5  # on the tolerance: single tokens' errors do not cancel, as they do in a loss
# The running mean of the gradient, as AdamW, Muon, and bitsandbytes' 8-bit and 32-bit optimizers name it.
_MEAN_GRADIENTS = ("exp_avg", "momentum", "absmax1", "state1")


@dataclass(frozen=True)
class Finding:
    """The verdict on one promise, and the evidence for it."""

    holds: bool | None  # None: it could not be checked here
    evidence: str


def _tolerance(trials: Trials) -> float:
    return 1e-3 if trials.job.machine.precision == "fp32" else 3e-2


def _largest_difference(found: list[dict[str, Any]], expected: list[dict[str, Any]]) -> float:
    steps = zip(found, expected, strict=False)
    pairs = [(ours[key], theirs[key]) for ours, theirs in steps for key in _compared(theirs)]
    return max(np.inf if None in pair else abs(pair[0] - pair[1]) / max(abs(pair[1]), 1e-12) for pair in pairs)


def _compared(line: dict[str, Any]) -> tuple[str, ...]:
    """A policy gradient's loss is a sum of terms that nearly cancel, so its relative error says nothing."""
    return ("reward" if "reward" in line else "loss", "grad_norm")


def _rows(trials: Trials, cursor: int, count: int) -> list[Row]:
    rows = trials.job.corpus.train
    return [rows.row(row) for row in rows.pick(cursor, count).tolist()]


def _has_dropout(trials: Trials) -> bool:
    """The trials turn it off, but a `model.adapter` keeps its own."""
    recipe = trials.job.recipe
    return bool(recipe.model.lora and recipe.model.lora.dropout and recipe.objective.traits.has_dropout)


def splitting(trials: Trials) -> Finding:
    if _has_dropout(trials):
        return Finding(None, "model.adapter has dropout, whose masks differ with the split.")
    if trials.job.balancing.method == "model":
        return Finding(None, "moe.balance=model is outside this promise: the model's own loss depends on the split.")
    may_draw_others = trials.samples and trials.job.machine.precision != "fp32"  # once rounding has moved the weights
    steps = trials.split.steps[: 1 if may_draw_others else 2]
    difference = _largest_difference(steps, trials.whole.steps)
    return Finding(
        difference <= _tolerance(trials),
        f"With one row per micro-batch, the {_compared(steps[0])[0]} and gradient norm of "
        f"{'two steps' if len(steps) > 1 else 'a step'} differ by {difference:.1e} at most "
        f"from those with {trials.plan.layout.micro_tokens:,} tokens per micro-batch "
        f"({_tolerance(trials):g} is allowed in {trials.job.machine.precision}).",
    )


def inference(trials: Trials) -> Finding:
    corpus = trials.job.corpus
    rows = trials.samples.rows if trials.samples else _rows(trials, 0, min(_SAMPLED_ROWS, corpus.train.rows_per_epoch))
    bos = getattr(corpus.tokenizer, "bos_token_id", None)
    doubled = sum(len(row) > 1 and row.input_ids[0] == row.input_ids[1] == bos for row in rows)
    stopping = sum(bool(np.isin(row.labels, corpus.stop_token_ids).any()) for row in rows)
    learned = sum(int((row.labels != IGNORE_INDEX).sum()) for row in rows) / sum(map(len, rows))
    saved = read_json(trials.whole.folder.final / "generation_config.json").get("eos_token_id")
    unsaved = set(corpus.stop_token_ids) - set(saved if isinstance(saved, list) else [saved])
    holds, of_sampler = stopping > 0 or not corpus.answer_stop_ids, ""
    if trials.samples:  # they are too short to be sure of a stop token
        gap = max(line["sampler_gap"] for line in trials.whole.steps)
        holds = gap <= _SAMPLER_GAP_FACTOR * _tolerance(trials)
        of_sampler = f" The sampler's log-probabilities are {gap:.1e} from the trainer's, on average."
    return Finding(
        not doubled and not unsaved and holds,
        f"Of {len(rows)} rows, {doubled} begin with two BOS and {stopping} learn a stop token; {learned:.0%} of their "
        f"tokens are learned. The saved model stops at {saved}, and training at {corpus.stop_token_ids}.{of_sampler}",
    )


def resuming(trials: Trials) -> Finding:
    resumed, whole = trials.resumed, trials.whole
    is_exact = _shards(resumed) == _shards(whole)
    difference = _largest_difference(resumed.steps, whole.steps)
    each_once = [line["step"] for line in resumed.steps] == list(range(1, STEPS + 1))
    may_round = trials.world.device.type == "cuda" and difference <= _tolerance(trials)  # flash attention's backward
    ending = "bit-equal to" if is_exact else f"with other weights than (and figures within {difference:.1e} of)"
    return Finding(
        each_once and (is_exact or may_round),
        f"Stopped and resumed after each step, the run ends {ending} the unbroken one.",
    )


def _shards(outcome: Outcome) -> dict[str, str]:
    return {name: digest for name, digest in outcome.checkpoint(STEPS).files.items() if name.startswith("shard")}


def acting_together(trials: Trials) -> Finding:
    status, ranks = trials.stopped.status, trials.world.size
    alone = " Start verify under your launcher to try it on several." if ranks == 1 else ""
    return Finding(
        status["status"] == "stopped" and status["step"] == 2,
        f"After a signal to the last of {ranks} rank(s) before step 2, the run's status was {status['status']} at step "
        f"{status['step']}.{alone}",
    )


def updates(trials: Trials) -> Finding:
    before, after = trials.whole.checkpoint(2), trials.whole.checkpoint(STEPS)
    names, ratio = [name for each in trials.job.groups if each.lr_scale for name in each.names], trials.sgd_step_ratio
    rounded = [name for name in names if after.tensors[WEIGHTS + name]["dtype"] != "float32"]
    unmoved = [name for name in names if torch.equal(before.read(WEIGHTS + name), after.read(WEIGHTS + name))]
    stuck = [] if ratio is not None else [name for name in unmoved if not _is_idle(after, name)]
    moves_fully = not stuck and len(unmoved) < len(names) and (ratio is None or abs(ratio - 1) < _SGD_TOLERANCE)
    example = f" ({stuck[0]} has a gradient and did not)" if stuck else ""
    example += f", by {ratio:.2%} of the gradient's norm" if ratio is not None else ""
    nan_step = "CHANGED the weights" if trials.nan_step_was_applied else "was skipped by all, and changed nothing"
    return Finding(
        not rounded and moves_fully and not trials.nan_step_was_applied,
        f"{len(names) - len(rounded)} of {len(names)} trained tensors have fp32 masters, and "
        f"{len(names) - len(unmoved)} moved in one step{example}. A gradient that was NaN on one rank {nan_step}.",
    )


def _is_idle(checkpoint: Checkpoint, name: str) -> bool:
    """A tensor that nothing uses, such as an idle expert, rightly stays. The optimizer has seen only zeros for it."""
    keys = [key for state in _MEAN_GRADIENTS if (key := optimizer_key(state, name)) in checkpoint.tensors]
    return bool(keys) and not checkpoint.read(keys[0]).any()


def saving(trials: Trials) -> Finding:
    job, batch = trials.job, trials.recipe.train.global_batch_size
    if 5 * job.stats.all.count + sum(trials.plan.memory.values()) > job.machine.memory:
        return Finding(
            None, "The whole model does not fit one rank in fp32, so stock transformers cannot load it here."
        )
    if _has_dropout(trials):
        return Finding(None, "model.adapter has dropout, so a training step's loss is not the saved model's.")
    objective, logged = job.recipe.objective, trials.whole.steps[2].keys()
    if not (objective.is_default or trials.samples or logged & {"cross_entropy", "reward_chosen"}):
        return Finding(None, f"{objective.kind} logs no cross_entropy to compare with that of the saved model.")
    rows = trials.samples.rows if trials.samples else _rows(trials, total_over(batch, 0, 2), at_step(batch, 3))
    rows = list(map(job.images.decoded, rows)) if job.images else rows
    losses = stock_losses(trials.whole.checkpoint(2).path, job.spec, rows, trials.world.device)
    stock, trained = (_of_chosen_answers if objective.takes_pairs else _of_all_tokens)(trials, rows, losses)
    size = max(abs(stock), np.concatenate(losses).mean())  # weights of both signs may cancel
    return Finding(
        bool(abs(stock - trained) <= _tolerance(trials) * size),
        f"Exported after step 2 and run in stock libraries, each document alone, the model gives step 3's rows a "
        f"cross-entropy of {stock:.5f}; training saw {trained:.5f}.",
    )


def _of_all_tokens(trials: Trials, rows: list[Row], losses: list[np.ndarray]) -> tuple[float, float]:
    """The mean cross-entropy in stock libraries, and in training. Where that is the loss, it has the rows' weights."""
    line, losses_N = trials.whole.steps[2], np.concatenate(losses)
    if trials.samples:
        return losses_N.mean(), trials.samples.cross_entropy
    if "cross_entropy" not in line:
        losses_N = losses_N * np.concatenate([row.learned_values(LOSS_WEIGHT, 1.0) for row in rows])
    trained = line.get("cross_entropy", line["loss"])
    return losses_N.mean(), np.inf if trained is None else trained


def _of_chosen_answers(trials: Trials, rows: list[Row], losses: list[np.ndarray]) -> tuple[float, float]:
    """The same for pairs. Training's follows from its reward."""
    objective, chosen = trials.recipe.objective, np.array([each.sum() for each in losses[::2]])
    score = (trials.whole.steps[2]["reward_chosen"] or 0) / objective.resolved_beta
    if not objective.has_reference:
        return float(np.mean(chosen / [answer_tokens(row)[0] for row in rows])), -score
    reference = ReferenceTable.read(trials.whole.folder.reference_file, None).of(rows)[:, 0]
    return chosen.mean(), -score - reference.mean()


def reading(trials: Trials) -> Finding:
    corpus = trials.job.corpus
    if corpus.tokenizer is None:
        return Finding(None, "The rows are ready-made ids, with no tokenizer to turn them back into text.")
    rows = _rows(trials, 0, min(_SAMPLED_ROWS, corpus.train.rows_per_epoch))
    unknown_id = corpus.tokenizer.unk_token_id
    is_distinct = unknown_id not in (None, corpus.tokenizer.eos_token_id, corpus.tokenizer.bos_token_id)
    unknown = sum(int((row.input_ids == unknown_id).sum()) for row in rows) if is_distinct else 0
    texts = list(_texts_of_first_source(trials))
    changed = [text for text in texts if _round_trip(corpus.tokenizer, text).strip() != text.strip()]
    example = f", such as {changed[0][:60]!r}" if changed else ""
    return Finding(
        not unknown and not changed,
        f"Every record was checked as it was tokenized. In {len(rows)} rows, {unknown} tokens are the unknown token. "
        f"Of {len(texts)} texts read straight from the first source, the tokenizer changes {len(changed)}{example}.",
    )


def _round_trip(tokenizer: Any, text: str) -> str:
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False), clean_up_tokenization_spaces=False)


def _texts_of_first_source(trials: Trials) -> Iterator[str]:
    """Only from plain JSON lines or text, which need none of distrain's readers."""
    source = trials.recipe.data.train[0]
    path = Path(source.path) if isinstance(source.path, str) else None
    if path and path.suffix in (".jsonl", ".txt") and path.is_file():
        with path.open(encoding=source.encoding or "utf-8-sig") as file:
            for line in filter(str.strip, file.readlines(1 << 16)):
                with suppress(ValueError):  # a row may span several lines
                    yield from _strings_in(json.loads(line)) if path.suffix == ".jsonl" else [line]


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _strings_in(inner)


def openness(trials: Trials) -> Finding:
    setup, asked = trials.whole.status["setup"], trials.recipe.layout
    wanted = {"ranks": trials.world.size, "precision": trials.recipe.train.precision}
    wanted |= asked.model_dump(include={"engine", "recompute", "compile"})
    missed = {
        key: f"{key} is {setup[key]}, not {value}" for key, value in wanted.items() if value not in ("auto", setup[key])
    }
    possible = ["batches", "head", *(["experts"] if trials.job.stats.fused_experts else [])]
    missed |= {
        part: f"{part} is {label}" for part in possible if (label := setup["kernels"][part]) in ("padded", "stock")
    }
    unsaid = [
        f"{what}, and no note says why" for part, what in missed.items() if not _is_explained(part, setup["notes"])
    ]
    got = [f"{key} {setup[key]}" for key in wanted] + [f"{part} {kernel}" for part, kernel in setup["kernels"].items()]
    return Finding(not unsaid, "; ".join([*unsaid, *got, *setup["notes"]]) + ".")


def _is_explained(part: str, notes: list[str]) -> bool:
    """Only a kernel may fall back, and only with a note that names it."""
    names = [kernel.name.partition(" (")[0] for kernel in KERNELS if kernel.part == part]
    return bool(names) and any(name in note for note in notes for name in [*names, "any kernel"])
