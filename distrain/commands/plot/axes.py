"""Where a run's steps lie on the horizontal axis. A branch begins where its origin was at the branch point."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from distrain.commands.plot.curves import Curves, read_runs
from distrain.errors import UserError
from distrain.runtime.run_folder import RunFolder

log = logging.getLogger(__name__)

# The field of a step's line that an axis adds up, and what that sum is divided by.
_SUMS = {"tokens": ("tokens", 1), "flops": ("flops", 1), "hours": ("step_time", 3600)}
AXES = ("step", *_SUMS)


def positions(
    run: Curves, axis: str, others: Sequence[Curves] = (), seen: frozenset[str] = frozenset()
) -> dict[int, float]:
    """By step, from the one before the run's first. `others` may hold its origin; `seen` ends a cycle."""
    trained = [step for step, scalars in run.by_step.items() if "lr" in scalars or "loss" in scalars]
    before = min(trained, default=min(run.by_step) + 1) - 1
    start = _start_of(run, axis, others, seen, before)
    if axis == "step":
        return {step: start + step - before for step in (before, *run.by_step)}
    field, divisor = _SUMS[axis]
    if missing := [step for step in trained if field not in run.by_step[step]]:
        raise UserError(
            f"{run.name} has no {field} at step {missing[0]}, so it cannot be drawn by {axis}. Use another --x."
        )
    amounts = (scalars.get(field, 0) / divisor for scalars in run.by_step.values())
    return {before: start} | {
        step: start + total for step, total in zip(run.by_step, itertools.accumulate(amounts), strict=True)
    }


def _start_of(run: Curves, axis: str, others: Sequence[Curves], seen: frozenset[str], step_before: int) -> float:
    origin, is_alone = run.status.get("origin"), len(others) <= 1
    if not origin or (axis == "step" and is_alone):  # a lone run keeps its own step numbers
        return step_before if axis == "step" else 0
    parent = _origin_of(run, others)
    if parent and origin["run_id"] not in seen:
        of_parent = positions(parent, axis, others, seen | {origin["run_id"]})
        if origin["step"] in of_parent:
            return of_parent[origin["step"]]
    if axis == "step":
        return origin["step"]
    first = run.by_step.get(step_before + 1, {})
    if axis == "tokens" and (earlier := first.get("total_tokens", 0) - first.get("tokens", 0)) > 0:
        return earlier
    log.info("%s is drawn from 0: the metrics of %s, which it branched from, are gone.", run.name, origin["path"])
    return 0


def _origin_of(branch: Curves, others: Sequence[Curves]) -> Curves | None:
    origin = branch.status["origin"]
    if found := [run for run in others if run.status.get("run_id") == origin["run_id"]]:
        return found[0]
    folder = RunFolder(Path(origin["path"]).parent.parent)
    is_there = folder.status().get("run_id") == origin["run_id"] and folder.metrics_file.is_file()
    return read_runs([folder.path])[0] if is_there else None
