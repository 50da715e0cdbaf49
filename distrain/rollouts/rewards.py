"""The user's reward functions: calls them as TRL does, and checks what they return."""

import functools
import inspect
import json
import math
import pickle
import traceback
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from distrain.data.prompt_examples import REWARD_ARGUMENTS, PromptRow
from distrain.errors import RunError, UserError
from distrain.rollouts.concurrency import ConcurrentCalls
from distrain.rollouts.groups import Group, Scores

KEY = "objective.rewards"
_FRAMES_SHOWN = 4
_ROWS_NAMED = 3


class RewardError(RunError):
    """A reward function has failed."""


class _Call:
    """One call of a reward function on some groups, and what it logs."""

    def __init__(self, reward: "Reward", groups: Sequence[Group], columns: Collection[str], state: Any) -> None:
        self.reward, self.groups, self.columns, self.state = reward, groups, columns, state
        self.rows = [group.prompt for group in groups for _ in group.episodes]
        self._extras: dict[str, list[Any]] = defaultdict(list)
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def __call__(self) -> Any:
        """Its result may have to be awaited."""
        self._extras.clear()  # of an earlier try
        self._metrics.clear()
        columns = self.reward.columns_among(self.columns, {row.prompt_field for row in self.rows})
        given = {name: [row.columns.get(name) for row in self.rows] for name in columns}
        given |= {
            "prompts": [row.prompt for row in self.rows],
            "completions": [each for group in self.groups for each in group.completions],
            "completion_ids": [episode.ids for group in self.groups for episode in group.episodes],
        }
        arguments: dict[str, Any] = {name: list(map(_own, given[name])) for name in given if self.reward.takes(name)}
        arguments |= {"log_extra": self._log_extra, "log_metric": self._log_metric, "trainer_state": self.state}
        return self.reward.function(**{name: arguments[name] for name in arguments if self.reward.takes(name)})

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._extras[str(column)] += json.loads(json.dumps(list(values), default=_plain), parse_constant=lambda _: None)

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[str(name)].append(float(value))

    def scores(self, result: Any) -> list[Scores]:
        """The function's result, checked and divided among the groups."""
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, Collection) or isinstance(values, str | dict | set):
            raise self.error(f"returned {type(result).__name__}, and not a list with a number or None for each sample")
        for what, listed in [("returned", values), *((f"logged in {n!r}", v) for n, v in self._extras.items())]:
            if len(listed) != len(self.rows):
                raise self.error(f"{what} {len(listed):,} values for {len(self.rows):,} completions")
        rewards = [self._number(value, row) for value, row in zip(values, self.rows, strict=True)]
        metrics = {name: float(np.mean(logged)) for name, logged in self._metrics.items()}
        ends = np.cumsum([len(group.episodes) for group in self.groups]).tolist()
        return [
            Scores(
                rewards[part], self.reward.weight, {name: each[part] for name, each in self._extras.items()}, metrics
            )
            for part in map(slice, [0, *ends], ends)
        ]

    def _number(self, value: Any, row: PromptRow) -> float:
        if value is None:
            return math.nan
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"returned {value!r:.60}", [row], "Return a finite number, or None for no score.\n")
        return number

    def error(self, problem: str, rows: Sequence[PromptRow] = (), more: str = "") -> RewardError:
        places = list(dict.fromkeys(row.place for row in rows or self.rows))
        others = f" and {len(places) - _ROWS_NAMED:,} more" if len(places) > _ROWS_NAMED else ""
        where = f"prompt{'s' if len(places) > 1 else ''} of {'; '.join(places[:_ROWS_NAMED])}{others}"
        return RewardError(
            f"{KEY}: {self.reward.name} {problem}, for the {where}.\n{more}"
            "No finished step is lost. Fix it, and run the same command."
        )

    def failure(self, error: BaseException) -> RewardError:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/distrain/rollouts/" not in frame[0]]
        shown = "".join(traceback.format_list(frames[-_FRAMES_SHOWN:]))
        return self.error(f"failed with {type(error).__name__}: {error}", more=shown)


class Reward:
    """One reward function, and the keywords that it takes."""

    def __init__(self, function: Any, name: str, weight: float) -> None:
        self.function, self.name, self.weight = function, name, weight
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._named = {each.name for each in named}
        self._needed = [each.name for each in named if each.default is each.empty]
        self._bound = function.keywords if isinstance(function, functools.partial) else {}

    def columns_among(self, columns: Collection[str], prompt_fields: Collection[str | None]) -> list[str]:
        """Those that it gets. The one that holds the prompt is `prompts`, unless it is also asked for by its name."""
        asked_for = [*self._needed, *self._named.intersection(prompt_fields)]
        return [name for name in dict.fromkeys([*columns, *asked_for]) if name not in self._bound]

    def takes(self, keyword: str) -> bool:
        return self._takes_any or keyword in self._named

    def require_columns(self, columns: Collection[str], rows: str) -> None:
        """Refuses a function that needs a column which none of these rows has."""
        for name in self._needed:
            if name not in columns and name not in REWARD_ARGUMENTS:
                raise UserError(
                    f"{KEY}: {self.name} takes {name!r}, but no row of {rows} has that column. It can take "
                    f"{', '.join([*REWARD_ARGUMENTS, *columns])}. Rename that argument, or give it a default."
                )


class Rewards:
    """A recipe's reward functions. Each is called once on the groups that it is given, and all of them at once."""

    def __init__(self, functions: Sequence[Any], weights: Sequence[float] | None) -> None:
        names = _distinct(list(map(_name_of, functions)))
        self.functions = list(map(Reward, functions, names, weights or [1.0] * len(names)))
        self._concurrent = ConcurrentCalls(dict(zip(names, functions, strict=True)))

    def score(self, groups: Sequence[Group], columns: Collection[str], state: Any) -> list[dict[str, Scores]]:
        """Each group's, by function. None stands where a row lacks one of `columns`. `state` is `trainer_state`."""
        if not groups:
            return []
        calls = {reward.name: _Call(reward, groups, columns, state) for reward in self.functions}
        outcomes = self._concurrent.run(calls)
        by_function = [self._checked(call, outcomes[name]) for name, call in calls.items()]
        return [dict(zip(calls, scores, strict=True)) for scores in zip(*by_function, strict=True)]

    def _checked(self, call: _Call, outcome: Any) -> list[Scores]:
        if not isinstance(outcome, BaseException):
            return call.scores(outcome)
        narrowed, error = self._narrowed(call, outcome)
        raise narrowed.failure(error) from error

    def _narrowed(self, call: _Call, error: BaseException) -> tuple[_Call, BaseException]:
        """The fewest groups on which the function fails again, found by halving: an exception does not tell its row."""
        half = len(call.groups) // 2
        for groups in (call.groups[:half], call.groups[half:]) if half else ():
            again = _Call(call.reward, groups, call.columns, call.state)
            outcome = self._concurrent.run({call.reward.name: again})[call.reward.name]
            if type(outcome) is type(error):
                return self._narrowed(again, outcome)
        return call, error


def _own(value: Any) -> Any:
    """A copy for one sample, which a function may change, as in TRL. Pickling is much faster than `deepcopy`."""
    return pickle.loads(pickle.dumps(value)) if isinstance(value, list | dict) else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _name_of(function: Any) -> str:
    while not hasattr(function, "__name__") and isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _distinct(names: list[str]) -> list[str]:
    """The second `correct` is `correct_2`."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct
