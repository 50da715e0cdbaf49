"""Loads tasks and scores them with lm-evaluation-harness, which is an optional dependency."""

import difflib
import io
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from distrain.errors import UserError
from distrain.recipe.metric_names import Mode
from distrain.runtime import failures
from distrain.training.eval_tasks.harness_model import Ask, HarnessModel
from distrain.training.eval_tasks.requests import Work

_YAML = (".yaml", ".yml")
_GROUP = re.compile(r"""^group: *["']?([^\s"'#]+)""", re.MULTILINE)
_TRIED_DOCUMENTS = 2


class _Tried(Exception):
    """A trial has come as far as the model."""


class Harness:
    """Tasks with their data, loaded once for all of a run's evaluations."""

    def __init__(self, names: Sequence[str], limit: int | None, tokenizer: Any, config: Any) -> None:
        self._limit, self._tokenizer, self._config = limit, tokenizer, config
        with _isolated():
            self._loaded = _load(list(names))
            for name, task in self._loaded["tasks"].items():
                self._try(name, task)

    def _try(self, name: str, task: Any) -> None:
        """Makes the first requests of a task."""
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(f"The task {name} runs code that the model writes. Run it on an export, in a sandbox.")

        def stop(_: Work) -> list[Any]:
            raise _Tried

        try:
            with suppress(_Tried):
                self._evaluate({"tasks": {name: task}}, stop, _TRIED_DOCUMENTS)
        except Exception as error:
            raise UserError(f"The task {name} cannot run: {failures.one_line(error).rstrip('.')}.") from error

    def _evaluate(self, loaded: dict[str, Any], ask: Ask, limit: int | None) -> dict[str, Any]:
        for task in loaded["tasks"].values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        model = HarnessModel(self._tokenizer, self._config, ask)
        return evaluate(model, loaded, limit=limit, bootstrap_iters=0, log_samples=False)["results"]

    def scores(self, ask: Ask) -> dict[str, float]:
        with _isolated():
            results = self._evaluate(self._loaded, ask, self._limit)
        scores: dict[str, float] = {}
        for task, values in results.items():
            for key, value in values.items():
                metric, is_score, filter_name = key.partition(",")
                if is_score and isinstance(value, Real) and not metric.endswith("_stderr"):
                    name = f"eval/{task}/{metric}"
                    scores[f"{name}/{filter_name}" if name in scores else name] = float(value)
        return scores

    def modes(self) -> dict[str, Mode | None]:
        """The names that `scores` will give, each with the direction that its task states."""
        members = {name: [task] for name, task in self._loaded["tasks"].items()}
        members |= {name: group.get_all_tasks() for name, group in self._loaded["groups"].items()}
        modes: dict[str | bool | None, Mode] = {True: "max", False: "min"}
        return {
            f"eval/{name}/{metric}{suffix}": modes.get(is_higher_better)
            for name, tasks in members.items()
            for task in tasks
            for metric, is_higher_better in task.higher_is_better().items()
            for suffix in ["", *(f"/{each['name']}" for each in (task.config.filter_list or ())[1:])]
        }


def _load(named: list[str]) -> dict[str, Any]:
    files = {name: Path(name).expanduser() for name in named if name.endswith(_YAML)}
    for name in (name for name, file in files.items() if not file.is_file()):
        raise UserError(f"There is no task file {name}.")
    # The harness loads a group only by its name, and finds its tasks by theirs.
    groups = {
        name: found[1] for name, file in files.items() if (found := _GROUP.search(file.read_text("utf-8", "replace")))
    }
    needs_index = bool(groups) or len(files) < len(named)  # indexing the harness's own tasks takes seconds
    manager = TaskManager(include_path=list({files[name].parent for name in groups}), include_defaults=needs_index)
    for name in (name for name in named if name not in files and name not in manager.task_index):
        near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, manager.all_tasks, 1))
        raise UserError(f"lm-evaluation-harness has no task {name}.{near} A task of your own is a .yaml file.")
    try:
        return manager.load([groups.get(name, name) for name in named])
    except Exception as error:
        raise UserError(f"Cannot load the tasks {', '.join(named)}: {failures.one_line(error)}") from error


@contextmanager
def _isolated() -> Iterator[None]:
    """With the seeds of the harness's command and without its progress bars. The run's generators stay as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), redirect_stderr(io.StringIO()):
            random.seed(DEFAULT_RANDOM_SEED)
            np.random.seed(DEFAULT_OTHER_SEED)
            torch.default_generator.manual_seed(DEFAULT_OTHER_SEED)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
