"""`distrain.Trainer`: a run whose loop is the user's."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from os import PathLike
from types import TracebackType
from typing import Any, Self

import torch

from distrain.commands.open_run import FINISHED, LeaveBlock, OpenRun
from distrain.errors import UserError
from distrain.recipe import Recipe, load_recipe
from distrain.rollouts.prompting import check_counts
from distrain.rollouts.requests import Sampling
from distrain.rollouts.sample import Sample
from distrain.training import user_rows
from distrain.training.run import Run
from distrain.training.trainer import take_steps


class Trainer:
    """Starts the run in the recipe's `output_dir`, or resumes it, and takes the steps that you give it.

    Use it in a `with` block, which saves when it is left. Under a launcher, every rank makes the same calls with the
    same arguments, and gets the same results. After a stop signal, the next call saves and then raises
    `KeyboardInterrupt` for Ctrl-C, and else `SystemExit(0)`.
    """

    def __init__(self, recipe: Recipe | dict[str, Any] | str | PathLike[str], *, overwrite: bool = False) -> None:
        checked = load_recipe(recipe)
        if not checked.data.train and (checked.train.epochs or checked.train.tokens):
            raise UserError("train.epochs and train.tokens need data.train to measure. Set train.steps instead.")
        self._open = OpenRun(checked, overwrite=overwrite)
        weakref.finalize(self, self._open.release).atexit = False
        self._progress, self._tokenizer = self._open.run.progress, self._open.run.job.corpus.tokenizer
        self._generate_calls: Counter[int] = Counter()  # by step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None) -> bool:
        self._open.close(error)
        return isinstance(error, LeaveBlock)

    def close(self) -> None:
        """Saves, and frees the model and the folder, as leaving the `with` block does."""
        self._open.close(None)

    @property
    def steps_done(self) -> int:
        """Those of earlier starts included."""
        return self._progress.step

    @property
    def tokenizer(self) -> Any:
        """With the recipe's tokens and chat template. None if the model has none."""
        return self._tokenizer

    @property
    def model(self) -> Any:
        """The live model, to read and to call, without gradients. Under FSDP and ZeRO-3 it has this rank's shards."""
        return self._open.model

    def step(
        self,
        rows: Any,
        loss: Callable[..., Any] | str | None = None,
        lr: float | None = None,
        *,
        metrics: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        """Takes one optimizer step on `rows`, the whole global batch, and returns its line in metrics.jsonl.

        `rows` is a list of dicts or a DataFrame, in any shape that training reads. `loss` is a function as in
        `objective.name`, and `lr` takes the place of the schedule's. `metrics` are your own numbers for the line.
        """
        read = partial(user_rows.read_step, rows=rows, loss=loss, lr=lr, metrics=metrics)
        with self._open.call("step", read, "trains") as given:
            line = user_rows.take_given_step(self._open.run, given)
        if line is None:
            raise given.loss.error  # type: ignore[union-attr, misc]
        return line

    def logprobs(self, rows: Any) -> list[torch.Tensor]:
        """For each row, a 1-D tensor on the CPU: the log-probabilities of its learned tokens."""
        with self._open.call("logprobs", partial(user_rows.read_for_logprobs, rows=rows), "reads") as read:
            return user_rows.logprobs_of(self._open.run, read)

    def evaluate(self, rows: Any = None) -> dict[str, Any]:
        """The fields of an evaluation's line, on `rows` or else on the recipe's. Nothing is logged."""
        with self._open.call("evaluate", partial(user_rows.read_for_evaluation, rows=rows), "reads") as read:
            return user_rows.evaluate_given(self._open.run, read)

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 256,
        n: int = 1,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> list[Sample]:
        """`n` samples for each prompt, which is text, messages or a row. They come prompt by prompt.

        The draws follow from `seed` (by default the recipe's), the step, and the number of this call within the step.
        """

        def read(run: Run) -> dict[str, Any]:
            if not isinstance(seed, Integral | None):
                raise UserError(f"seed must be a whole number, not {seed!r}.")
            check_counts(max_new_tokens, n)
            key = (
                run.recipe.seed if seed is None else int(seed),
                self.steps_done,
                self._generate_calls[self.steps_done],
            )
            counts = {"max_new_tokens": max_new_tokens, "n": n}
            return {
                "prompts": run.generator.read(prompts),
                "sampling": Sampling(temperature, top_p),
                "key": key,
            } | counts

        with self._open.call("generate", read, "reads") as arguments:
            self._generate_calls[self.steps_done] += 1
            return self._open.run.generator.generate(self._open.run.module.engine, **arguments)

    def save(self) -> None:
        """Saves a checkpoint of this step, and returns once it is whole."""
        with self._open.call("save", lambda _: None, "saves"):
            if not self._open.ended_by:
                self._open.run.save()

    def finish(self) -> None:
        """Evaluates and saves the last step, and writes `final/`. The model can still be used, but not trained."""
        with self._open.call("finish", lambda _: None, "saves"):
            if not self._open.ended_by:
                self._open.run.end_here()
        reason = self._open.ended_by or self._open.run.stopped_by or FINISHED
        if reason != FINISHED:
            self._open.stop(reason)
        self._open.end(FINISHED)

    def fit(self) -> dict[str, Any]:
        """The recipe's own loop over `data.train`, as `distrain.train`. Returns what `status.json` then holds."""
        with self._open.call("fit", lambda run: run.recipe.data.require_train(), "saves"):
            reason = self._open.ended_by or take_steps(self._open.run)
        self._open.end(reason or FINISHED)
        return self._open.world.on_rank0(self._open.run.folder.status)
