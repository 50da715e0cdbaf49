"""What comes before any weight is loaded: locking the run folder, finding where to go on, and checking the inputs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from distrain.checkpoint.identity import Identity
from distrain.data import store_datasets
from distrain.data.cache import Cache
from distrain.data.read.in_memory import stored_name
from distrain.errors import UserError
from distrain.recipe import Recipe
from distrain.runtime import restarts
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.stalls import StallWatch
from distrain.runtime.world import World
from distrain.training import inputs, resume, setup
from distrain.training.branching import check_branch
from distrain.training.mirroring import NoMirror, mirror_of
from distrain.training.ownership import Ownership, remove_partial_files
from distrain.training.resume import ResumePoint, find_resume_point

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """One start of a run: its folder, the point that it goes on from, and its job."""

    folder: RunFolder
    point: ResumePoint
    job: setup.Job
    identity: Identity  # what each checkpoint's manifest says of the run
    mirror: NoMirror


@contextmanager
def started(recipe: Recipe, world: World, *, overwrite: bool, takes_any_rows: bool = False) -> Iterator[Start | None]:
    """Holds the run's folder and its mirror for the block.

    It gives None if the run is finished, unless it `takes_any_rows` from the user's own loop, which may go on.
    """
    folder = RunFolder(recipe.output_dir)
    try:
        world.on_rank0(folder.lock)
        with StallWatch(world, folder, recipe.layout.timeout_minutes):
            recipe = store_datasets(recipe)
            _require_one_recipe(recipe, world)
            with mirror_of(recipe, folder, world.rank) as mirror:
                start = _find_start(recipe, folder, mirror, world, overwrite, takes_any_rows)
                if start is None:  # an earlier start may have given up waiting for its last copy
                    mirror.start()
                    world.on_rank0(mirror.finish)
                yield start
    finally:
        folder.unlock()


def _require_one_recipe(recipe: Recipe, world: World) -> None:
    """Each rank's script makes its own, perhaps from the time or an unseeded shuffle. Files may lie in other places."""
    sources = {"data.train": recipe.data.train, "data.eval": recipe.data.eval or ()}
    cache = Cache(recipe.data.cache_dir)
    own: dict[str, object] = {key: [stored_name(each.path, cache) for each in of] for key, of in sources.items()}
    own |= recipe.model_dump(mode="json", include={"output_dir", "seed", "train", "optim"})
    first, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        if keys := [key for key in first if other[key] != first[key]]:
            raise UserError(
                f"Rank {rank}'s recipe differs from rank 0's in {' and '.join(keys)}. Give every rank the same recipe, "
                "with all the rows, as distrain divides the work. Seed any shuffle alike, and put no time into a name."
            )


def _is_restarted_job(folder: RunFolder, mirror: NoMirror) -> bool:
    return restarts.is_restart_of(folder.status().get("jobs", {})) or mirror.is_restarted_job()


def _find_start(
    recipe: Recipe, folder: RunFolder, mirror: NoMirror, world: World, overwrite: bool, takes_any_rows: bool
) -> Start | None:
    world.on_rank0(lambda: remove_partial_files(folder))
    if overwrite and world.on_rank0(lambda: _is_restarted_job(folder, mirror)):
        log.info("This job has been restarted, so it resumes its own run; --overwrite was for its first start.")
        overwrite = False
    if overwrite:
        inputs.refuse_overwriting_inputs(recipe, folder)
    world.on_rank0(lambda: mirror.claim(overwrite=overwrite))
    run_id = world.on_rank0(lambda: Ownership(folder, recipe).claim(overwrite=overwrite))
    point = find_resume_point(recipe, folder, world, overwrite=overwrite)
    is_over = point.is_finished and not takes_any_rows
    if is_over and not point.moves(point.recipe):
        return None
    if takes_any_rows and point.is_finished and not point.checkpoint:
        raise UserError(
            f"The run in {folder.path} is finished, and has no checkpoint left to open. To go on from its result, "
            f"choose a new output_dir and set model.path={folder.path}."
        )
    job = setup.prepare(
        point.recipe, world, checkpoint=point.checkpoint, is_branch=point.is_branch, takes_any_rows=takes_any_rows
    )
    identity = resume.identity_of(job, point, run_id, folder, world)  # it compares the content of moved inputs
    if is_over:
        return None
    inputs.check_base_model(job, folder, overwrite=overwrite, is_resume=bool(point.checkpoint and not point.is_branch))
    if point.is_branch:
        check_branch(job, point.progress)
    return Start(folder, point, job, identity, mirror)
