"""What ranks do as they join: wait for each other aloud, and divide the cores."""

import os
from unittest import mock

import pytest
import torch

from distrain.errors import RunError
from distrain.runtime import roll_call
from distrain.runtime.world import join
from tests.support.ranks import Ranks

ON_CPUS = {"CUDA_VISIBLE_DEVICES": ""}


def join_without(absent):
    if int(os.environ["RANK"]) in absent:
        return None
    roll_call._SILENT_SECONDS = 0.3
    with pytest.raises(RunError) as timed_out:
        join(timeout_minutes=0.02)
    return str(timed_out.value)


@pytest.mark.parametrize(
    ("absent", "waiting", "message"),
    [([1, 2], 0, "for 2 of 3 ranks: 1, 2"), ([0, 1], 2, "Rank 2 is waiting for rank 0 at 127.0.0.1:")],
)
@pytest.mark.slow
def test_a_waiting_rank_says_whom_it_waits_for(absent, waiting, message):
    ranks = Ranks(3, join_without, absent, env=ON_CPUS)
    assert message in ranks.results()[waiting] and message in ranks.output


def threads_when_bound_to(cores_by_rank):
    del os.environ["OMP_NUM_THREADS"]
    with mock.patch("os.sched_getaffinity", return_value=set(cores_by_rank[int(os.environ["RANK"])])):
        join(timeout_minutes=1)
    return [torch.get_num_threads()]


@pytest.mark.parametrize(
    ("cores_by_rank", "threads"),
    [
        ([range(4), range(4, 8), range(8, 12)], [4, 4, 4]),
        ([range(12)] * 3, [4, 4, 4]),
        ([range(6), range(6), range(6, 12)], [3, 3, 6]),
    ],
    ids=["bound to cores", "not bound", "bound to sockets"],
)
def test_a_rank_gets_its_share_of_the_cores_that_it_may_use(cores_by_rank, threads):
    assert Ranks(3, threads_when_bound_to, cores_by_rank, env=ON_CPUS).results() == [[count] for count in threads]
