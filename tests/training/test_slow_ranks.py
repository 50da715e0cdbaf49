"""A slow rank is named, and so are those that a stalled run waits for."""

import os
import signal
import socket
import time

import numpy as np
import pytest

import distrain
from distrain.runtime.stalls import Answer, absent_ranks
from distrain.training.slow_ranks import slowness
from tests.support.ranks import Ranks
from tests.support.runs import Trial

HOST = socket.gethostname()


def slow_loss(tokens):
    time.sleep(0.25 if os.environ.get("RANK") == "1" else 0)
    return -tokens.logprobs


def slow_callback(step):
    time.sleep(0.25 if step.rank == 1 else 0)


def stalling_loss(tokens, calls=[]):  # noqa: B006
    calls.append(None)
    if len(calls) == 3 and os.environ["RANK"] == "2":
        time.sleep(100)
    return -tokens.logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "how"),
    [
        ({"objective__name": f"{__name__}:slow_loss", "layout__engine": "fsdp"}, "its forward pass takes"),
        ({"callbacks": [f"{__name__}:slow_callback"]}, "it spends"),
    ],
    ids=["forward", "callback"],
)
def test_a_slow_rank_is_named_once(tmp_path, model_of, keys, how):
    trial = Trial(tmp_path, model_of("llama"), train__steps=16, data__eval=None, **keys).train(2)
    assert trial.output.count("is slower") == 1 and f"Rank 1 on {HOST} is slower than the others: {how}" in trial.output


def own_loop(recipe, rows):
    with distrain.Trainer(recipe) as trainer:
        for _ in range(16):
            trainer.step(rows, loss=slow_loss)


@pytest.mark.slow
def test_a_slow_rank_is_named_in_a_loop_with_its_own_loss(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=16, data__eval=None)
    file, *overrides = trial.words()
    ranks = Ranks(2, own_loop, distrain.load_recipe(file, overrides), trial.rows)
    ranks.results()
    assert f"Rank 1 on {HOST} is slower than the others" in ranks.output


@pytest.mark.parametrize(
    ("forward", "work", "steps", "is_named"),
    [(1.5, 1, 16, True), (1.5, 1.5, 16, False), (1, 0.5, 16, False), (9, 1, 8, False), (1.1, 1, 16, False)],
    ids=["slower", "more work", "less work", "now and then", "a little"],
)
@pytest.mark.parametrize("ranks", [2, 64])
def test_only_steady_slowness_at_equal_work_counts(ranks, forward, work, steps, is_named):
    samples = np.tile([1.0, 1e9, 0.0, 4.0], (ranks, 16, 1))
    samples[1, :steps, :2] *= forward, work
    assert list(slowness(samples)) == ([1] if is_named else [])


@pytest.mark.slow
def test_a_stall_names_the_absent_rank_and_leaves_every_stack(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), objective__name=f"{__name__}:stalling_loss", layout__engine="fsdp")
    ranks = trial.start(3, layout__timeout_minutes=0.15)
    assert ranks.wait(90) == [1, 1, 1]
    said = f"Rank 2 on {HOST} did not arrive. Each rank's Python stack is in {trial.out / 'stacks.txt'}."
    assert said in trial.status()["error"] and said in ranks.output.partition("error: ")[2]
    stacks = (trial.out / "stacks.txt").read_text().split("\n== rank ")[1:]
    assert [("stalling_loss" in stack, "accumulate" in stack) for stack in stacks] == [(0, 1), (0, 1), (1, 1)]


@pytest.mark.slow
def test_a_frozen_rank_is_named_even_if_it_holds_the_store(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=100_000)
    ranks = trial.start(2, layout__timeout_minutes=0.1)
    try:
        ranks.wait_until(trial.steps)
        ranks.signal(signal.SIGSTOP, [0])
        ranks.processes[1].join(60)
        assert ranks.processes[1].exitcode == 1 and f"Rank 0 on {HOST} has stalled" in ranks.output
    finally:
        ranks.kill()


@pytest.mark.parametrize(
    ("counts", "overdue", "absent"),
    [
        # Rank 3 is stuck. Rank 2 waits for it in their shard group, and so keeps rank 0 waiting too.
        ([{"s0": 5, "r0": 2}, {"s0": 5, "r1": 2}, {"s1": 5, "r0": 1}, {"s1": 4, "r1": 1}], [0, 1, 2, 3], [3]),
        ([{"all": 5}, None], [0], [1]),  # rank 1 gives no answer
        ([{"all": 5}, {"all": 4}], [1], []),  # rank 0 waits without a limit, as for a save
        ([{"all": 5}, {"all": 5}], [0, 1], []),  # both are busy
        ([{"a": 5, "b": 1}, {"a": 4, "b": 2}], [0, 1], [0, 1]),  # each waits in another collective
    ],
)
def test_who_is_absent(counts, overdue, absent):
    answers = {rank: Answer(each, rank in overdue, "") for rank, each in enumerate(counts) if each}
    assert absent_ranks(answers, len(counts)) == absent
