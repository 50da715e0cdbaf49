"""The batch source of reinforcement learning: the model answers each step's prompts, and the answers are its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import numpy as np
import transformers

from distrain.data import EvalSet
from distrain.data.encode.findings import FOR_REWARDS
from distrain.data.prompt_examples import PromptRow
from distrain.data.prompt_rows import Prompt
from distrain.data.row import Row
from distrain.data.tool_prompts import find_tools
from distrain.errors import UserError
from distrain.objectives.on_policy import count_samples
from distrain.recipe.classes import find_all
from distrain.rollouts.episodes import run_episodes
from distrain.rollouts.groups import Group, reward_metrics, sample_metrics, spread_metrics
from distrain.rollouts.notices import Notices
from distrain.rollouts.prompting import require_generation, text_of
from distrain.rollouts.requests import Sampler, Sampling
from distrain.rollouts.rewards import RewardError, Rewards
from distrain.rollouts.tools import Tools
from distrain.training.batch_loader import RowList
from distrain.training.live_generation import LiveGenerator
from distrain.training.setup import Job
from distrain.training.sources import BatchSource, CorpusSource, GlobalBatch
from distrain.training.train_module import TrainModule

LOGGED_GROUPS = 4  # of a step, in rollouts.jsonl
_EVAL_PROMPTS_PER_RANK = 128  # at a time


def source_of(job: Job, module: TrainModule, generator: LiveGenerator, sampler: Sampler | None = None) -> BatchSource:
    """The batch source that the job's objective needs."""
    return RolloutSource(job, module, generator, sampler) if job.recipe.objective.takes_prompts else CorpusSource(job)


class RolloutSource:
    """Takes prompts in the order of `data.train`, samples from the current weights, and scores the samples.

    A step's samples follow from the weights, the seed and the step, so nothing of them is saved. All ranks call its
    methods alike, and each has every sample.
    """

    may_read_ahead = False

    def __init__(self, job: Job, module: TrainModule, generator: LiveGenerator, sampler: Sampler | None = None) -> None:
        """Without `sampler`, the training ranks sample."""
        self.job, self.world, self.generator = job, module.world, generator
        self.objective, self.settings = job.recipe.objective, job.recipe.rollout
        self.prompts = CorpusSource(job)
        require_generation(job.lazy_model.model_class)
        self.sampler = sampler or generator.sampler(module.engine)
        rewards, tools = find_all({"objective.rewards": self.objective.rewards, "rollout.tools": self.settings.tools})
        self.rewards = Rewards(rewards, self.objective.reward_weights)
        self.tools: Tools | None = None
        if call_format := job.corpus.call_format:
            self.tools = Tools(find_tools(tools), call_format, self.settings.max_turns, self.world)
        self.columns = [name for roles in job.corpus.fields.values() for name in roles.get(FOR_REWARDS, ())]
        self.notices = Notices(self.settings, job.length.steps)
        self._check_rewards()

    def _check_rewards(self) -> None:
        for rows, columns in self.job.corpus.columns.items():
            self._require_columns(columns, rows)
        for name in {each.name for each in self.job.corpus.eval} & {each.name for each in self.rewards.functions}:
            raise UserError(f"eval_reward/{name} would be both a source's and a function's. Rename the source.")

    def _require_columns(self, columns: list[str], rows: str) -> None:
        for reward in self.rewards.functions:
            reward.require_columns(columns, rows)

    def batch(self, step: int, cursor: int) -> GlobalBatch:
        prompts = self.prompts.batch(step, cursor)
        rows = [prompts.rows.row(id) for id in prompts.ids.tolist()]
        return replace(self.batch_of(rows, step), taken=prompts.taken)

    def batch_of(self, rows: Sequence[Row], step: int) -> GlobalBatch:
        """Samples that give no gradient are left out of the rows, and still count in the divisors."""
        sampling, scaled = Sampling(self.settings.temperature), self.objective.scale_rewards
        groups = self._scored(self._sampled(rows, self.settings.samples, sampling, step), step - 1)
        by_group = [group.rows(scaled=scaled) for group in groups]
        learns_from_ties = self.objective.traits.live_model is not None
        kept = [
            row
            for group, own in zip(groups, by_group, strict=True)
            if learns_from_ties or not group.is_tied
            for row in own
        ]
        metrics: dict[str, Any] = reward_metrics(groups) | spread_metrics(groups) if self.objective.rewards else {}
        metrics |= sample_metrics(groups)
        self.notices.note(metrics)
        if self.job.recipe.log.logs(step, self.job.length.steps):
            metrics["rollouts"] = [group.record(scaled=scaled) for group in groups[:LOGGED_GROUPS]]
        counts = count_samples([row for own in by_group for row in own])
        return GlobalBatch(RowList(kept), np.arange(len(kept)), 0, counts, metrics)

    def size(self, step: int, cursor: int) -> int:
        return self.prompts.size(step, cursor)

    def position(self, cursor: int) -> dict[str, Any]:
        return self.prompts.position(cursor)

    def evaluate(
        self, module: TrainModule, sets: Sequence[EvalSet], step: int, between: Callable[[], None]
    ) -> dict[str, Any]:
        """On one greedy sample of each prompt: its rewards, or without any, the objective's loss."""
        by_set = [(rows.name, list(self._evaluated(rows, step, between))) for rows in sets]
        groups = [group for _, own in by_set for group in own]
        of_samples = {f"eval_{name}": value for name, value in sample_metrics(groups).items()}
        if not self.objective.rewards:
            answered = [RowList([row for group in own for row in group.rows()], name) for name, own in by_set]
            return module.evaluate(answered, between) | of_samples
        line = {f"eval_{name}": value for name, value in reward_metrics(groups).items()}
        for source in filter(None, dict(by_set)):
            own = [group for name, some in by_set if name == source for group in some]
            line[f"eval_reward/{source}"] = reward_metrics(own)["reward"]
        return line | of_samples | {"eval_tokens": sum(sum(group.episodes[0].is_sampled) for group in groups)}

    def _evaluated(self, rows: EvalSet, step: int, between: Callable[[], None]) -> Iterator[Group]:
        at_a_time = _EVAL_PROMPTS_PER_RANK * self.world.size
        for first in range(0, len(rows), at_a_time):
            if first:
                between()
            prompts = [rows.row(index) for index in range(first, min(first + at_a_time, len(rows)))]
            yield from self._scored(self._sampled(prompts, 1, Sampling(temperature=0), step), step)

    def _sampled(self, rows: Sequence[Row], samples: int, sampling: Sampling, step: int) -> list[Group]:
        prompts = [Prompt("", row.input_ids.tolist(), images=row.images) for row in rows]
        requests = self.generator.requests(
            prompts, self.settings.max_new_tokens, samples, (self.job.recipe.seed, step - 1, 0)
        )
        by_prompt = run_episodes(self.sampler, requests, sampling, self.tools, self.generator.positions)
        tokenizer, stops = self.job.corpus.tokenizer, self.generator.stop_tokens
        return [
            Group(
                cast(PromptRow, row),
                episodes,
                [text_of(each.ids, tokenizer, stops, special=False) for each in episodes],
            )
            for row, episodes in zip(rows, by_prompt, strict=True)
        ]

    def _scored(self, groups: list[Group], steps_done: int) -> list[Group]:
        """Each rank scores its share of the groups. The others wait for it without the ranks' timeout."""
        if not self.objective.rewards:
            return groups
        world, columns = self.world, [*self.columns, *(name for each in groups for name in each.prompt.other_columns)]
        known = chain(*self.job.corpus.columns.values(), *(each.prompt.columns for each in groups))
        self._require_columns(list(dict.fromkeys(known)), "those given")
        try:
            own: Any = self.rewards.score(groups[world.rank :: world.size], columns, self._trainer_state(steps_done))
        except RewardError as error:
            own = error
        shares = world.gather(own)
        for failure in (share for share in shares if isinstance(share, RewardError)):
            raise failure
        return [replace(group, scores=shares[at % world.size][at // world.size]) for at, group in enumerate(groups)]

    def _trainer_state(self, steps_done: int) -> Any:
        job, steps = self.job, self.job.length.steps
        epochs = job.length.rows / job.corpus.train.rows_per_epoch
        return transformers.TrainerState(
            epoch=epochs * steps_done / steps,
            global_step=steps_done,
            max_steps=steps,
            logging_steps=job.recipe.log.every,
            is_local_process_zero=self.world.rank % self.world.local_size == 0,
            is_world_process_zero=self.world.rank == 0,
        )
