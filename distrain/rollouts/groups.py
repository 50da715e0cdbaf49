"""A group: the samples of one prompt, with their rewards. It gives the rows to train on, and what is logged of them."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from distrain.data.prompt_examples import PromptRow
from distrain.data.row import IGNORE_INDEX, Fields, Row
from distrain.objectives.base import STEP_FIELDS
from distrain.objectives.on_policy import ADVANTAGE, SAMPLER_LOG_PROB
from distrain.rollouts.episodes import Episode

_EPSILON = 1e-4  # added to a group's standard deviation
_OUR_METRICS = {*STEP_FIELDS, "skipped_because", "balance_loss", "expert_load", "expert_load_max", "rollouts"}
_OUR_METRICS |= {"reward", "reward_std", "completion_tokens", "cut_off", "tied_groups", "sampler_gap", "kl"}


@dataclass(frozen=True)
class Scores:
    """What one reward function made of one group."""

    rewards: list[float]  # NaN stands for None
    weight: float
    extras: dict[str, list[Any]]  # from `log_extra`: a value for each sample
    metrics: dict[str, float]  # from `log_metric`, in the call that had this group


@dataclass(frozen=True)
class Group:
    """A prompt and its samples. An array `_S` has an entry for each sample."""

    prompt: PromptRow
    episodes: list[Episode]
    texts: list[str]  # of each episode, without special tokens
    scores: Mapping[str, Scores] = field(default_factory=dict)  # by the name of the reward function

    @functools.cached_property
    def completions(self) -> list[Any]:
        """As reward functions get them: text, or a list of messages where the prompt is one."""
        if isinstance(self.prompt.prompt, str):
            return self.texts
        pairs = zip(self.episodes, self.texts, strict=True)
        return [episode.messages or [{"role": "assistant", "content": text}] for episode, text in pairs]

    @functools.cached_property
    def rewards_S(self) -> np.ndarray:
        """The weighted sum over the functions that scored a sample; NaN if none did."""
        weighted = [np.multiply(each.rewards, each.weight) for each in self.scores.values()]
        weighted_FS = np.reshape(weighted, (-1, len(self.episodes)))
        return np.where(np.isnan(weighted_FS).all(0), np.nan, np.nansum(weighted_FS, axis=0))

    @property
    def is_tied(self) -> bool:
        """Whether no sample is better than another, so that every advantage is 0."""
        return len(np.unique(_scored(self.rewards_S))) < 2

    def advantages(self, *, scaled: bool) -> np.ndarray:
        if self.is_tied:  # their mean may differ from equal rewards by rounding
            return np.zeros(len(self.episodes))
        scored = _scored(self.rewards_S)
        centred_S = np.nan_to_num(self.rewards_S - scored.mean())
        return centred_S / (scored.std(ddof=1) + _EPSILON) if scaled else centred_S

    def rows(self, *, scaled: bool = True) -> list[Row]:
        """A row for each sample, which learns exactly the sampled ids."""
        return list(map(self._row, self.episodes, self.advantages(scaled=scaled).tolist()))

    def _row(self, episode: Episode, advantage: float) -> Row:
        prompt = self.prompt
        labels = np.where(episode.is_sampled, episode.ids, IGNORE_INDEX)
        sampled: Fields = {ADVANTAGE: advantage, SAMPLER_LOG_PROB: np.append(np.zeros(len(prompt)), episode.logprobs)}
        return replace(
            prompt,
            input_ids=np.append(prompt.input_ids, episode.ids),
            labels=np.append(prompt.labels, labels),
            fields={**prompt.fields, **sampled},
        )

    def record(self, *, scaled: bool) -> dict[str, Any]:
        """Its line in rollouts.jsonl. Each list has an entry for each sample."""
        record = {"row": self.prompt.place, "prompt": self.prompt.prompt, "completions": self.completions}
        record |= {"tokens": [sum(each.is_sampled) for each in self.episodes]}
        record |= {"cut_off": [each.is_cut_off for each in self.episodes]}
        if self.scores:
            record |= {"rewards": _with_nulls(self.rewards_S), "advantages": self.advantages(scaled=scaled).tolist()}
            record |= {f"reward/{name}": _with_nulls(each.rewards) for name, each in self.scores.items()}
        for function, scores in self.scores.items():
            taken = {"step", "completion", "reward", "advantage", *record}  # with the columns of a tracker's table
            record |= {f"{function}/{name}" if name in taken else name: each for name, each in scores.extras.items()}
        return record


def sample_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    return {
        "completion_tokens": float(np.mean([sum(episode.is_sampled) for episode in episodes])),
        "cut_off": float(np.mean([episode.is_cut_off for episode in episodes])),
    }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the samples that were scored. Those of `log_metric` are over the groups of its calls."""
    values: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        values["reward"] += group.rewards_S.tolist()
        taken = _OUR_METRICS | {f"reward/{function}" for function in group.scores}
        for function, scores in group.scores.items():
            values[f"reward/{function}"] += scores.rewards
            for name, value in scores.metrics.items():
                values[f"{function}/{name}" if name in taken or name.startswith("eval_") else name].append(value)
    return {name: float(scored.mean()) if len(scored := _scored(each)) else math.nan for name, each in values.items()}


def spread_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """`reward_std` is over all of a step's samples, as in TRL."""
    scored = _scored(np.concatenate([group.rewards_S for group in groups]))
    return {
        "reward_std": float(scored.std(ddof=1)) if len(scored) > 1 else 0.0,
        "tied_groups": float(np.mean([group.is_tied for group in groups])),
    }


def _scored(rewards: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.asarray(rewards)[~np.isnan(rewards)]


def _with_nulls(rewards: Sequence[float] | np.ndarray) -> list[float | None]:
    return [None if math.isnan(reward) else float(reward) for reward in rewards]
