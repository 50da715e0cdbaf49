"""Tries the promises on the user's own model, data and machine, in a scratch folder."""

import shutil
import tempfile
from pathlib import Path

from distrain.commands.verify import promises
from distrain.commands.verify.promises import Finding
from distrain.commands.verify.trials import Trials
from distrain.recipe import Recipe
from distrain.runtime.world import join

PROMISES = {
    "Splitting a batch changes nothing": promises.splitting,
    "It learns what inference will see": promises.inference,
    "Kill it anywhere, resume it anywhere": promises.resuming,
    "Ranks act together": promises.acting_together,
    "Every update is applied in full, or skipped": promises.updates,
    "What is saved loads": promises.saving,
    "Data is read unchanged": promises.reading,
    "Nothing falls back silently": promises.openness,
}


def verify(recipe: Recipe) -> dict[str, Finding]:
    """Under a launcher all ranks take part, and only the first gets the findings."""
    world = join(recipe.layout.timeout_minutes)
    # Beside the run's folder, which all nodes see and which has room for checkpoints.
    near = next(parent for parent in Path(recipe.output_dir).expanduser().resolve().parents if parent.is_dir())
    scratch = Path(world.on_rank0(lambda: tempfile.mkdtemp(prefix=".distrain-verify-", dir=near)))
    try:
        trials = Trials(recipe, world, scratch)
        findings = world.on_rank0(lambda: {promise: check(trials) for promise, check in PROMISES.items()})
        return findings if world.rank == 0 else {}
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
