"""Reward functions: what they get, how they run, and how they fail. The two for maths. Notices."""

import asyncio
import functools
import json
import logging
import signal
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import distrain
from distrain import RolloutConfig, UserError
from distrain.data.prompt_examples import PromptRow
from distrain.data.read.in_memory import store_datasets
from distrain.recipe.classes import find_all
from distrain.rewards import final_number, has_form
from distrain.rollouts.episodes import Episode
from distrain.rollouts.groups import Group, reward_metrics
from distrain.rollouts.notices import Notices
from distrain.rollouts.rewards import RewardError, Rewards
from tests.support import rollouts
from tests.support.rollouts import RolloutTrial

DEADLINE = 60


def group(line):
    row = PromptRow(np.ones(2), np.ones(2), prompt="?", columns={"line": line}, place=f"rows.jsonl, line {line}")
    return Group(row, [Episode([5, 2], [0.0, 0.0], [True, True], False)] * 2, ["x", "y"])


def scores(rewards, groups=4):
    by_group = rewards.score([group(line) for line in range(1, groups + 1)], ["line"], None)
    return {name: [value for each in by_group for value in each[name].rewards] for name in by_group[0]}


def test_any_callable_may_return_any_sequence_of_numbers():
    class Judge:
        async def __call__(self, completions):
            return torch.tensor([1.0, 2.0])

    def scaled(line, factor, **_):
        return np.array(line) * factor

    functions = [Judge(), functools.partial(scaled, factor=3), functools.partial(scaled, factor=-1)]
    found = scores(Rewards([*functions, lambda **_: (True, torch.tensor(0))], None), groups=1)
    assert found == {"Judge": [1, 2], "scaled": [3, 3], "scaled_2": [-1, -1], "<lambda>": [1, 0]}


@pytest.mark.parametrize(
    ("for_line_3", "message"),
    [
        (lambda: float("nan"), "returned nan, for the prompt of rows.jsonl, line 3."),
        (lambda: float("inf"), "returned inf, for the prompt of rows.jsonl, line 3."),
        (lambda: "1", "returned '1', for the prompt of rows.jsonl, line 3."),
        (lambda: {}["key"], "failed with KeyError: 'key', for the prompt of rows.jsonl, line 3."),
    ],
    ids=["nan", "inf", "text", "raises"],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_bad_reward_is_named_with_its_row(for_line_3, message, is_async):
    def judge(line, **_):
        return [for_line_3() if each == 3 else 0 for each in line]

    async def awaited(line, **_):
        return judge(line)

    with pytest.raises(RewardError) as caught:
        scores(Rewards([awaited if is_async else judge], None))
    assert f"objective.rewards: {'awaited' if is_async else 'judge'} {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda **_: [1.0], "returned 1 values for 8 completions, for the prompts of rows.jsonl, line 1; "),
        (lambda **_: 1.0, "returned float, and not a list"),
        (lambda log_extra, line: log_extra("why", [1]) or line, "logged in 'why' 1 values for 8"),
    ],
    ids=["length", "scalar", "log_extra"],
)
def test_a_bad_result_is_refused(function, message):
    with pytest.raises(RewardError, match=message):
        scores(Rewards([function], None))


def test_a_logged_name_that_is_taken_gets_the_functions_in_front():
    def judge(line, log_metric, log_extra):
        for name in ("loss", "reward/judge", "eval_reward", "reward/part"):
            log_metric(name, 7)
        log_extra("step", line)
        return line

    scored = replace(group(1), scores=Rewards([judge], None).score([group(1)], ["line"], None)[0])
    theirs = dict.fromkeys(["judge/loss", "judge/reward/judge", "judge/eval_reward", "reward/part"], 7)
    assert reward_metrics([scored]) == {"reward": 1, "reward/judge": 1} | theirs
    assert {"step", "judge/step"} & scored.record(scaled=True).keys() == {"judge/step"}


def test_a_function_may_change_what_it_gets():
    def pops(line):
        return [each.pop() for each in line]

    (found,) = Rewards([pops, pops], None).score([group([1, 2])], ["line"], None)
    assert [each.rewards for each in found.values()] == [[2, 2], [2, 2]]


def test_a_column_that_would_not_reach_the_rewards_as_it_is_is_refused(tmp_path):
    source = {"path": [{"prompt": "a", "right": [Fraction(1, 3)]}]}
    with pytest.raises(UserError, match=r"data.train\[0\]\['right'\] holds a Fraction"):
        store_datasets(recipe_of(GRPO, data={"train": source, "cache_dir": tmp_path}))
    store_datasets(recipe_of(GRPO, data={"train": source | {"ignore": "right"}, "cache_dir": tmp_path}))


def test_a_timeout_that_is_no_exception_fails_by_name_and_does_not_hang():
    class TimedOut(BaseException):
        pass

    def plain(line):
        raise TimedOut

    async def awaited(line):
        raise TimedOut

    for function in (plain, awaited):
        with pytest.raises(RewardError, match=f"{function.__name__} failed with TimedOut"):
            scores(Rewards([function], None))


def test_functions_that_need_the_main_thread_keep_it_although_they_wait():
    def waits(line):
        time.sleep(0.06)
        return line

    def with_alarm(line):
        if threading.current_thread() is not threading.main_thread():
            return [None] * len(line)  # as a grader that catches the error of `signal.signal`
        signal.alarm(0)
        return waits(line)

    def with_database(line, log_extra):
        log_extra("seen", line)
        return waits([database.execute("select ?", [each]).fetchone()[0] for each in line])

    deadline = signal.getitimer(signal.ITIMER_REAL)
    with closing(sqlite3.connect(":memory:")) as database:
        rewards = Rewards([waits, with_alarm, with_database], None)
        assert scores(rewards) == scores(rewards) and not signal.setitimer(signal.ITIMER_REAL, *deadline)[0]


def test_the_functions_of_one_file_share_its_state_and_a_running_file_is_not_run_again(tmp_path):
    (file := tmp_path / "judges.py").write_text(
        "from distrain.recipe.classes import find_code\n"
        "seen = []\n"
        "def first(line): return seen.append(1) or line\n"
        "def second(line): return [len(seen)] * len(line)\n"
        "assert find_code(f'{__file__}:first', 'key') is first\n"
    )
    (tool,), rewards = find_all({"tools": [f"{file}:first"], "rewards": [f"{file}:first", f"{file}:second"]})
    tool([])
    assert scores(Rewards(rewards, None), groups=1)["second"] == [2, 2]


def test_async_functions_run_together_and_beside_plain_ones():
    together, has_begun = asyncio.Barrier(2), threading.Event()

    async def meets(line):
        has_begun.set()
        await asyncio.wait_for(together.wait(), DEADLINE)
        return line

    def waits_for_them(line):
        assert has_begun.wait(DEADLINE)
        return line

    threads = threading.active_count()
    assert len(scores(Rewards([waits_for_them, meets, meets], None))) == 3 and threading.active_count() == threads


def test_plain_functions_that_wait_run_together_and_the_first_of_them_keeps_the_main_thread():
    together, on_main = None, []

    def waits(line):
        on_main.append(threading.current_thread() is threading.main_thread())
        together.wait(DEADLINE) if together else time.sleep(0.1)
        return line

    rewards = Rewards([waits, waits], None)
    scores(rewards)
    together = threading.Barrier(2)
    scores(rewards)
    assert on_main[:2] == [True, True] and sorted(on_main[2:]) == [False, True]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("48 + 24 = 72 clips.", "She sold 48/2 = 24.\n#### 72", 1),
        ("72, so 71", 72, 0),
        ("It is $1,250.50.", 1250.5, 1),
        ("3,4", "4", 1),
        ("so 5-3", 3, 1),
        ("It fell to -3", "3", 0),
        (r"\boxed{\frac{1}{2}} in 3 steps", "0.5", 1),
        ("#### Steps\n<answer>7</answer> of 9", "7", 1),
        ([{"role": "tool", "content": "9"}, {"role": "assistant", "content": "8"}], 8, 1),
        ("no number", 0, 0),
        ("1/0", 1, 0),
        ("3", r"2\sqrt{3}", None),
        ("3", None, None),
    ],
)
def test_final_number(completion, answer, reward):
    assert final_number([completion], [answer]) == [reward]


def test_has_form():
    assert has_form(["So\n#### 1,200\n", r"It is \boxed{x}.", "#### 3 or so", "3"]) == [1, 1, 0, 0]
    assert has_form(["yes", "yes", "yes"], ["yes|no", r"\d", None]) == [1, 0, None]


def test_ties_and_cut_off_samples_are_said_once_after_a_streak(monkeypatch):
    notices, said = Notices(RolloutConfig(), steps=100), []
    monkeypatch.setattr(logging.getLogger(Notices.__module__), "warning", said.append)
    for tied, cut_off in [*[(1, 0.5)] * 9, (0.5, 1), (1, 1), (1, 0)]:
        notices.note({"tied_groups": tied, "cut_off": cut_off, "reward": 0})
    assert not said
    for _ in range(30):
        notices.note({"tied_groups": 1, "cut_off": 0.95, "reward": 0})
    cut, tied = said
    assert "rollout.max_new_tokens" in cut and "rollout.temperature" in tied and "objective.rewards" in tied


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rollouts.save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.slow
def test_a_function_gets_what_trl_gives_and_its_evaluation_chooses_the_best(tmp_path, model):
    calls = []

    def judge(trainer_state, log_extra, log_metric, **given):
        calls.append((trainer_state.global_step, trainer_state.max_steps, given))
        log_extra("first", [ids[0] for ids in given["completion_ids"]])
        log_metric("verdicts", 3)
        log_metric("steps", 9)
        return [ids[0] / 259 for ids in given["completion_ids"]]

    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": "Say 1", "Answer": 1}, {"prompt": chat, "tests": {"n": [2]}}]
    keys = {
        "output_dir": tmp_path,
        "model": {"path": model},
        "data": {"train": rows, "eval": {"path": [{"question": "Why?"}], "name": "why"}, "chat_template": "chatml"},
        "objective": {"name": "grpo", "rewards": [judge]},
        "rollout": {"samples": 2, "max_new_tokens": 5},
        "train": {"global_batch_size": 2, "steps": 2, "precision": "fp32", "best": {}},
    }
    keys["data"]["shuffle"] = False
    status = distrain.train(keys)
    assert [(step, steps, len(given["prompts"])) for step, steps, given in calls] == [
        (0, 2, 4),
        (1, 2, 1),
        (1, 2, 4),
        (2, 2, 1),
    ]
    given = calls[0][2]
    texts, chats = given.pop("completions")[::2], given.pop("completion_ids")
    assert isinstance(texts[0], str) and [message["role"] for message in texts[1]] == ["assistant"] and len(chats) == 4
    assert given == {
        "prompts": ["Say 1"] * 2 + [chat] * 2,
        "Answer": [1, 1, None, None],
        "tests": [None] * 2 + [{"n": [2]}] * 2,
    }
    first = json.loads((tmp_path / "rollouts.jsonl").read_text().splitlines()[0])
    assert first["first"] == [ids[0] for ids in chats[:2]] and status["verdicts"] == status["eval_verdicts"] == 3
    assert status["steps"] == 2
    greedy = calls[3][2]["completion_ids"][0][0] / 259
    assert status["eval_reward"] == status["eval_reward/judge"] == status["eval_reward/why"] == greedy
    assert status["best"]["value"] == max(calls[at][2]["completion_ids"][0][0] / 259 for at in (1, 3))


def fails_at_step_3(kind, folder, trainer_state, **others):
    if trainer_state.global_step == 2 and "ties" in kind and not Path(folder[0], "fixed").exists():
        raise ValueError("no judge")
    return rollouts.low_ids(kind=kind, folder=folder, trainer_state=trainer_state, **others)


@pytest.mark.slow
def test_a_reward_that_fails_on_one_rank_costs_no_step(tmp_path, model):
    trial = RolloutTrial(
        tmp_path, model, objective__rewards=[f"{__name__}:fails_at_step_3"], objective__reward_weights=None
    )
    started = trial.start(2)
    assert started.wait() == [1, 1] and trial.checkpoints() == [2] and trial.status()["status"] == "failed"
    assert (
        started.output.count(
            f"fails_at_step_3 failed with ValueError: no judge, for the prompt of {trial.data}, line 2"
        )
        == 1
    )
    (tmp_path / "fixed").touch()
    assert [line["step"] for line in trial.train().steps()] == [1, 2, 3]
    assert [line["step"] for line in trial.rollouts()] == [1] * 4 + [2] * 4 + [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"objective__rewards": "distrain.rewards:final_number", "objective__reward_weights": 1},
            "takes 'answer', but no row",
        ),
        ({"data__eval_rows": 1, "train__best__metric": "eval_loss"}, "They give: eval_reward"),
    ],
    ids=["column", "best"],
)
def test_mistakes_are_refused_before_step_1(tmp_path, model, capsys, keys, message):
    trial = RolloutTrial(tmp_path, model, **keys)
    assert message in trial.refusal(capsys) and not trial.lines()


GRPO = {"name": "grpo", "rewards": ["a.py:f"]}
ON_POLICY = {"name": "distill", "teacher": "t", "on_policy": True}


def recipe_of(objective, **sections):
    return distrain.load_recipe({"model": {"path": "m"}, "data": {"train": "d"}, "objective": objective} | sections)


def test_the_defaults_follow_the_objective():
    full, adapter = recipe_of(GRPO, train={"best": {}}), recipe_of(GRPO, model={"path": "m", "lora": {}})
    assert (full.optim.lr, adapter.optim.lr, full.objective.resolved_beta) == (1e-6, 1e-5, 0)
    assert (full.train.best.metric, full.train.best.mode, full.rollout.samples) == ("eval_reward", "max", 8)
    assert recipe_of(ON_POLICY).rollout.samples == 1
    assert distrain.load_recipe(recipe_of(ON_POLICY), ["objective.on_policy=false"]).optim.lr == 1e-4


@pytest.mark.parametrize(
    ("objective", "sections", "message"),
    [
        ({"name": "grpo"}, {}, "needs objective.rewards"),
        (GRPO | {"reward_weights": [1, 2]}, {}, "one number for each"),
        (GRPO | {"reference": "r"}, {}, "while objective.beta is 0"),
        (GRPO, {"rollout": {"samples": 1}}, "2 or more"),
        (GRPO, {"train": {"tokens": 1000}}, "train.steps or train.epochs"),
        (ON_POLICY | {"kl_weight": 1}, {}, "no effect with on_policy"),
        ({"name": "dpo", "beta": 0}, {}, "above 0"),
        ({"name": "lm"}, {"rollout": {"temperature": 0.5}}, "rollout.temperature has no effect"),
    ],
)
def test_keys_that_cannot_apply_are_refused(objective, sections, message):
    with pytest.raises(UserError, match=message):
        recipe_of(objective, **sections)
