"""Random streams named by what they are for, so that no generator's state has to be saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import xxhash


def derive(seed: int, *purpose: object) -> int:
    return xxhash.xxh3_64_intdigest(repr((seed, *purpose)).encode()) >> 1


def seed_device(device: torch.device, seed: int) -> None:
    """Cheaper than `torch.manual_seed`, which visits every backend."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, *purpose: object) -> Iterator[None]:
    """Draws inside the block come from the CPU's generator, which gives the same numbers beside any GPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(seed, *purpose))
        yield
