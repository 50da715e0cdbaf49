"""TensorBoard event files, in which a resume replaces the steps that it repeats."""

import json
import textwrap
from typing import Any

from distrain.recipe import Recipe
from distrain.recipe.saved import shareable_form
from distrain.runtime.run_folder import RunFolder
from distrain.runtime.secrets import redact_all
from distrain.trackers.history import scalars_of


class TensorBoard:
    """The TensorBoard tracker. Its files end in the run id, so that `--overwrite` can tell them from another run's."""

    def __init__(self, recipe: Recipe, run_id: str, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(
            str(RunFolder(recipe.output_dir).tensorboard),
            filename_suffix=f".{run_id}",
            purge_step=first_step,
            max_queue=10_000,  # the default of 10 events would make a step wait for a slow disk
            flush_secs=10,
        )
        self._step = first_step
        self._add_json("recipe", redact_all(shareable_form(recipe)))

    def log(self, line: dict[str, Any]) -> None:
        self._step = line["step"]
        for name, value in scalars_of(line).items():
            self._writer.add_scalar(name, value, self._step)
        for layer, load in enumerate(line.get("expert_load") or []):
            self._add_load(f"expert_load/layer_{layer}", load)

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        self._step = step
        for index, (prompt, generated) in enumerate(samples):
            self._add_text(f"samples/{index}", f"{prompt}\n\n{generated}")

    def log_rollouts(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._step = step
        self._add_json("rollouts", {"samples": samples})

    def close(self, summary: dict[str, Any]) -> None:
        self._add_json("summary", summary)
        self._writer.close()

    def _add_load(self, name: str, load: list[float]) -> None:
        """A histogram with a bar for each expert."""
        self._writer.add_histogram_raw(
            name,
            min=0,
            max=len(load),
            num=sum(load),
            sum=sum(expert * share for expert, share in enumerate(load)),
            sum_squares=sum(expert**2 * share for expert, share in enumerate(load)),
            bucket_limits=list(range(1, len(load) + 1)),
            bucket_counts=load,
            global_step=self._step,
        )

    def _add_json(self, name: str, content: dict[str, Any]) -> None:
        self._add_text(name, json.dumps(content, indent=2, ensure_ascii=False))

    def _add_text(self, name: str, text: str) -> None:
        self._writer.add_text(name, textwrap.indent(text, "    "), self._step)  # as Markdown code, which stays text
