"""Sends a run's metrics to Weights & Biases and TensorBoard. Whatever goes wrong there, training continues."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from distrain.recipe import Recipe
from distrain.runtime.secrets import redact, redact_all
from distrain.trackers import wandb_account
from distrain.trackers.tensorboard import TensorBoard
from distrain.trackers.wandb import WeightsAndBiases

logger = logging.getLogger(__name__)


class Tracker(Protocol):
    """A service or file format that receives a run's metrics."""

    def log(self, line: dict[str, Any]) -> None: ...

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None: ...

    def log_rollouts(self, step: int, samples: list[dict[str, Any]]) -> None: ...

    def close(self, summary: dict[str, Any]) -> None: ...


class Trackers:
    """The run's open trackers. One that fails is reported once and then left out."""

    def __init__(self) -> None:
        self._working: dict[str, Tracker] = {}

    @property
    def names(self) -> list[str]:
        return list(self._working)

    def add(self, name: str, start: Callable[[], Tracker]) -> None:
        with self._dropped_on_failure(name):
            self._working[name] = start()

    def log(self, line: dict[str, Any]) -> None:
        """`line` is a step or evaluation line of metrics.jsonl."""
        for name in self.names:
            with self._dropped_on_failure(name):
                self._working[name].log(line)

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        """Each is a prompt and what was generated."""
        for name in self.names:
            with self._dropped_on_failure(name):
                self._working[name].log_samples(step, [(redact(prompt), redact(text)) for prompt, text in samples])

    def log_rollouts(self, step: int, groups: list[dict[str, Any]]) -> None:
        """Each group is a line of rollouts.jsonl. A tracker gets its samples one by one."""
        for name in self.names:
            with self._dropped_on_failure(name):
                samples = [sample for group in groups for sample in _samples_in(group)]
                self._working[name].log_rollouts(step, redact_all(samples))

    def close(self, summary: dict[str, Any]) -> None:
        """`summary` is what status.json holds."""
        for name in self.names:
            with self._dropped_on_failure(name):
                self._working.pop(name).close(redact_all(summary))

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._working.pop(name, None)
            cause = redact(f"{type(error).__name__}: {error}")
            logger.warning("%s failed (%s). The run continues without it; metrics.jsonl has every step.", name, cause)


def _samples_in(group: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """With chats as JSON text, since a table's column has one type."""
    singular = {"completions": "completion", "rewards": "reward", "advantages": "advantage"}
    for at in range(len(group["completions"])):
        sample = {singular.get(key, key): each if key in ("row", "prompt") else each[at] for key, each in group.items()}
        yield {key: _as_cell(value) for key, value in sample.items()}


def _as_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def open_trackers(recipe: Recipe, run_id: str, first_step: int) -> Trackers:
    """For rank 0 only. `run_id` is the same at every resume, and `first_step` is the first that this start logs."""
    by_default = ["wandb"] if wandb_account.is_set_up() else []
    wanted = by_default if recipe.log.to is None else recipe.log.to
    trackers = Trackers()
    if "wandb" in wanted and not wandb_account.is_disabled():
        trackers.add("wandb", lambda: WeightsAndBiases(recipe, run_id, first_step))
    elif "wandb" in (recipe.log.to or ()):
        logger.info("log.to names wandb, but WANDB_MODE=disabled turns it off.")
    if "tensorboard" in wanted:
        trackers.add("tensorboard", lambda: TensorBoard(recipe, run_id, first_step))
    return trackers
