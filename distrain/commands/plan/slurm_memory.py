"""The host memory that `distrain submit` requests for each node."""

import math
from dataclasses import replace

from distrain.commands.plan import machine_for
from distrain.commands.plan.assumptions import assumed_job, expected_kernels
from distrain.engines.layout import fitted_to_ranks
from distrain.recipe import Recipe
from distrain.runtime.gpus import USUAL_GPU, find_gpu
from distrain.runtime.hardware import GIB
from distrain.training.setup import plan_with

_MARGIN, _SPARE_GIB = 1.25, 4  # the second is for tokenizing and for writing final/


def gib_to_request(recipe: Recipe, nodes: int, ranks_per_node: int, gpus: str | None) -> int:
    """`gpus` is the job's request for them, which may name their type. Unknown ones are taken to be H100s."""
    if gpus is None:
        machine = machine_for(recipe, nodes * ranks_per_node, math.inf, "cpu")
    else:
        machine = machine_for(recipe, nodes * ranks_per_node, card=find_gpu(gpus) or USUAL_GPU)
    job = assumed_job(fitted_to_ranks(recipe, machine.ranks), replace(machine, ranks_per_node=ranks_per_node))
    return math.ceil(_MARGIN * plan_with(job, expected_kernels(job)).host.with_copy / GIB + _SPARE_GIB)
