"""For tests that are marked `gpu`: host syncs, and runs that must keep their kernels and sync only as listed."""

import re
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from distrain.cli import main
from tests.support import oracle
from tests.support.ranks import DEADLINE, Ranks
from tests.support.runs import EPS

ROOT = Path(__file__).parents[2]
USUAL_WAIT = "runtime/host_copy.py"  # for the gradient norm. Only the emulator reports it, as it is for an event
_NOT_THE_CAUSE = (Path(torch.__file__).parent, ROOT / "tests" / "emulator", warnings.__file__)

_END_OF_STEP = "end of step"
_on_this_rank = []  # the places of its syncs, and the ends of its steps


@contextmanager
def host_syncs(places=None):
    """Gives a list, which gets "file:line" for each host sync in the block.

    The file is the innermost outside torch, from the package on: `transformers/masking_utils.py`, `engines/fsdp.py`.
    """
    places, show = [] if places is None else places, warnings.showwarning

    def note(message, *rest):
        if "synchronizing CUDA operation" not in str(message):
            return show(message, *rest)
        places.append(_place_of(sys._getframe(1)))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _place_of(frame):
    while frame.f_back and frame.f_code.co_filename.startswith(tuple(map(str, _NOT_THE_CAUSE))):
        frame = frame.f_back
    file = frame.f_code.co_filename.rpartition("-packages/")[2]
    return f"{file.removeprefix(f'{ROOT}/').removeprefix('distrain/')}:{frame.f_lineno}"


def by_file(places):
    return Counter(place.partition(":")[0] for place in places)


def listed_syncs():
    """The files and folders in the table "Host syncs" of docs/performance.md."""
    section = re.search(r"^#+ Host syncs\n(.*?)(^#|\Z)", (ROOT / "docs" / "performance.md").read_text(), re.M | re.S)
    rows = [line for line in section[1].splitlines() if line.startswith("|")] if section else []
    return (USUAL_WAIT, *re.findall(r"`([\w/]+(?:\.py|/))`", "\n".join(rows)))


def end_of_step(_):
    _on_this_rank.append(_END_OF_STEP)


def _train_and_watch(words, before):
    if before:
        before()
    with host_syncs(_on_this_rank) as places:
        if status := main(words):
            return status
    ends = [index for index, place in enumerate(places) if place == _END_OF_STEP]
    return places[ends[0] + 1 : ends[1]] if len(ends) > 2 else []


def train(trial, ranks=1, *, before=None, dropped=(), stock_syncs=(), deadline=DEADLINE, **keys):
    """Trains on new ranks, and returns rank 0's host syncs in its second step, counted by file.

    Fails if the docs do not list a sync, or if the run does without a kernel whose note has no word of `dropped`.
    Syncs need a run of three steps or more, as the last one saves. Each rank first calls `before`.
    `stock_syncs` are the places of a sync that the docs list as in the model's own code.
    """
    started = Ranks(ranks, _train_and_watch, trial.words(callbacks=[f"{__name__}:end_of_step"], **keys), before)
    syncs, trial.output = started.results(deadline), started.output
    setup = trial.status()["setup"]
    assert setup["device"] != "CPU"
    notes = [note for note in setup["notes"] if "running without" in note]
    unexpected = [note for note in notes if not any(word in note for word in dropped)]
    assert not unexpected, f"the run dropped a kernel: {unexpected}"
    listed = (*listed_syncs(), *stock_syncs)
    unlisted = [place for of_rank in syncs for place in of_rank if not place.startswith(listed)]
    assert not unlisted, f"docs/performance.md does not list these host syncs: {dict(Counter(unlisted))}"
    return by_file(syncs[0])


def assert_near(found, expected, tolerance=4e-2):
    """The steps' losses and gradient norms, within what half precision allows."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=tolerance)


def assert_near_oracle(trial):
    """For a run at a constant `optim.lr` of 1e-3, without balancing. Plain PyTorch takes its steps on the CPU."""
    steps = len(trial.steps())
    expected = oracle.train(oracle.load(trial.model), trial.batches(steps=steps), [1e-3] * steps, eps=EPS)
    assert_near(trial.steps(), expected, 2e-4 if trial.status()["setup"]["precision"] == "fp32" else 4e-2)
