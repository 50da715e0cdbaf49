"""The process groups that runs create. A process that does one run after another keeps no more than one run needs."""

import functools
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_LONE = "the group of a lone rank"


@functools.lru_cache(maxsize=1)
def _made_within(default_group: object) -> dict[Hashable, Any]:
    return {}


def made_once(purpose: Hashable, make: Callable[[], T]) -> T:
    """Process groups, or a device mesh, which later runs take again. All ranks call it alike."""
    made = _made_within(dist.group.WORLD)
    if purpose not in made:
        made[purpose] = make()
    return made[purpose]


def start_lone_process_group(device: torch.device) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    made_once(_LONE, lambda: "LOCAL_RANK" in os.environ)


def end_lone_process_group() -> None:
    """If one was started. The group of a launcher's ranks, or of the user's, lasts as long as the process."""
    made = _made_within(dist.group.WORLD)
    if _LONE not in made:
        return
    if not made[_LONE]:  # it was set for DeepSpeed, and would make other libraries look for a launcher
        os.environ.pop("LOCAL_RANK", None)
    _made_within.cache_clear()
    deepspeed: Any = sys.modules.get("deepspeed.comm")
    (deepspeed if deepspeed and deepspeed.is_initialized() else dist).destroy_process_group()  # it keeps groups too
