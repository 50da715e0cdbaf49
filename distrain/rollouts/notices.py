"""Warnings for a run whose samples teach it nothing."""

import logging
import math
from collections import Counter
from collections.abc import Mapping

from distrain.recipe import RolloutConfig

log = logging.getLogger(__name__)

TIED_STEPS = 10
CUT_OFF_STEPS, NEARLY_ALL = 3, 0.9


class Notices:
    """Watches the steps of one start of a run, and says each thing once. A short run is judged by all its steps."""

    def __init__(self, settings: RolloutConfig, steps: int) -> None:
        self.settings, self.steps = settings, steps
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def note(self, metrics: Mapping[str, float]) -> None:
        settings = self.settings
        if steps := self._streak("tied", metrics.get("tied_groups") == 1, TIED_STEPS):
            reward = metrics["reward"]
            at = "as every reward is None" if math.isnan(reward) else f"at a mean reward of {reward:.3g}"
            log.warning(
                f"In the last {steps} step(s) every group has tied, {at}, so "
                "the rewards teach nothing. See rollouts.jsonl. Check objective.rewards, use easier or harder prompts, "
                f"or raise rollout.samples ({settings.samples}) or rollout.temperature ({settings.temperature:g})."
            )
        if steps := self._streak("cut off", metrics["cut_off"] >= NEARLY_ALL, CUT_OFF_STEPS):
            turns = f" or rollout.max_turns ({settings.max_turns})" if settings.tools else ""
            log.warning(
                f"In the last {steps} step(s) nearly all samples were cut off before they stopped "
                f"({metrics['cut_off']:.0%} now). Raise rollout.max_new_tokens ({settings.max_new_tokens:,})"
                f"{turns}, or ask for shorter answers."
            )

    def _streak(self, name: str, holds: bool, needed: int) -> int:
        """The steps in a row for which it has held, when they are first enough; else 0."""
        self._streaks[name] = self._streaks[name] + 1 if holds else 0
        if name in self._said or self._streaks[name] < min(needed, self.steps):
            return 0
        self._said.add(name)
        return self._streaks[name]
