"""What there is to say about a plan, at a run's start and in `distrain plan`."""

from distrain.engines.layout import LongRows
from distrain.planner.peak_memory import USABLE_MEMORY_FRACTION
from distrain.runtime.hardware import GIB
from distrain.training.setup.planning import Plan
from distrain.training.setup.preparing import Job

_GROUP_KEYS = ("shard_ranks", "expert_parallel", "context_parallel")


def plan_notes(job: Job, plan: Plan) -> list[str]:
    return [*_changed_groups(job, plan), *map(_long_rows, plan.layout.long_rows), *_memory(plan)]


def _changed_groups(job: Job, plan: Plan) -> list[str]:
    asked, fitted = job.recipe.layout, plan.workload.recipe.layout
    return [
        f"layout.{key}={getattr(asked, key)} does not suit {job.machine.ranks} rank(s), so the run goes on "
        + (f"with {size}" if (size := getattr(plan.layout, key)) else "without it")
        for key in _GROUP_KEYS
        if getattr(asked, key) != getattr(fitted, key)
    ]


def _long_rows(rows: LongRows) -> str:
    words = {
        "selective activation checkpointing": rows.recompute == "selective",
        "activation checkpointing": rows.recompute is True,
        f"tiles of {rows.tile_tokens or 0:,} tokens": rows.tile_tokens,
        "layer inputs in host memory": rows.offload_activations,
    }
    used = ", ".join(word for word, applies in words.items() if applies)
    return f"only a micro-batch with a row of over {rows.above:,} tokens runs with {used}"


def _memory(plan: Plan) -> list[str]:
    host, failure = plan.host, plan.workload.activations.failure
    least, with_copy, available = (size / GIB for size in (host.least, host.with_copy, host.available))
    notes = {
        f"the activations could not be measured ({failure}), so the memory estimate is a rough count": failure,
        f"a node has {available:,.1f} GiB of host memory, and this run may be killed: it needs {least:,.1f}": (
            not host.fits
        ),
        f"training waits while checkpoints are streamed to the disk: saving in the background needs {with_copy:,.1f} "
        f"GiB of host memory per node, and the limit is {USABLE_MEMORY_FRACTION:.0%} of {available:,.1f}": (
            not host.has_room_for_copy
        ),
    }
    return [note for note, applies in notes.items() if applies]
