"""`train.eval_tasks`: benchmarks of lm-evaluation-harness, on the live model.

Only rank 0 loads the tasks and runs the harness. It sends the harness's requests to all ranks, which share the work.
"""

import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from distrain.errors import RunError, UserError
from distrain.recipe.metric_names import Mode
from distrain.rollouts.requests import Request, Sampling
from distrain.runtime import failures
from distrain.runtime.seeds import derive
from distrain.runtime.world import World
from distrain.training.eval_tasks.continuations import score_continuations
from distrain.training.eval_tasks.requests import Continuations, Generations, Work
from distrain.training.live_generation import LiveGenerator
from distrain.training.setup import Job
from distrain.training.train_module import TrainModule

log = logging.getLogger(__name__)

_AT_A_TIME_PER_RANK = {Continuations: 512, Generations: 128}


class EvalTasks:
    """A job's tasks. They are loaded and tried at once, so that a mistake shows before the weights load.

    All ranks create it and call it alike.
    """

    def __init__(self, job: Job, world: World) -> None:
        self._job, self._world = job, world
        self.modes: dict[str, Mode | None] = world.on_rank0(self._load)  # by each metric's name

    def _load(self) -> dict[str, Mode | None]:
        job, settings = self._job, self._job.recipe.train
        if not importlib.util.find_spec("lm_eval"):
            raise UserError("train.eval_tasks and --tasks need lm-evaluation-harness: pip install 'distrain[eval]'")
        if job.corpus.tokenizer is None:
            raise UserError("train.eval_tasks and --tasks need a tokenizer. Set model.tokenizer.")
        log.info("loading the evaluation tasks %s", ", ".join(settings.eval_tasks))
        from distrain.training.eval_tasks.harness import Harness

        self._harness = Harness(settings.eval_tasks, settings.eval_task_limit, job.corpus.tokenizer, job.spec.config)
        return self._harness.modes()

    def evaluate(
        self, module: TrainModule, generator: LiveGenerator, between: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """The scores, as `eval/TASK/METRIC`. `between` is called before each part of the work, and may raise."""

        def answer(work: Work) -> list[Any]:
            return [each for part in self._parts(work, between) for each in _answers(part, module, generator)]

        if self._world.rank == 0:
            return self._lead(answer)
        message: Any
        while isinstance(message := self._world.on_rank0(lambda: None), Work):
            answer(message)
        return message

    def _lead(self, answer: Callable[[Work], list[Any]]) -> dict[str, float]:
        """An error of the harness is sent to the other ranks, which wait for work. One in that work is not."""
        is_at_work = False

        def ask_all(work: Work) -> list[Any]:
            nonlocal is_at_work
            is_at_work = True
            answers = answer(self._world.on_rank0(lambda: work))
            is_at_work = False
            return answers

        try:
            outcome: Any = self._harness.scores(ask_all)
        except Exception as error:
            if is_at_work:
                raise
            outcome = RunError(f"An evaluation task failed with {failures.one_line(error)}")
            outcome.__cause__ = error
        return self._world.on_rank0(lambda: outcome)

    def _parts(self, work: Any, between: Callable[[], None]) -> Iterator[Work]:
        size = _AT_A_TIME_PER_RANK[type(work)] * self._world.size
        for first in range(0, len(work.items), size):
            between()
            yield replace(work, items=work.items[first : first + size])


def _answers(work: Work, module: TrainModule, generator: LiveGenerator) -> Sequence[Any]:
    if isinstance(work, Continuations):
        return score_continuations(module, work.items)
    seed, sampler = generator.job.recipe.seed, generator.sampler(module.engine, work.generation_keys)
    requests = [Request(ids, work.max_new_tokens, derive(seed, "eval task", place)) for place, ids in work.items]
    sampling = Sampling(work.temperature, obeys_generation_config=True, stop_strings=work.stop_strings)
    return [completion.ids for (completion,) in sampler.sample(requests, sampling)]
