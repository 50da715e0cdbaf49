"""Saves a run's steps, each of them once."""

import time

from distrain.checkpoint.format import Progress
from distrain.checkpoint.writer import CheckpointWriter
from distrain.engines.base import Engine


class Saver:
    """An engine's checkpoint writer, with the step and the time of the last save. All ranks call it alike."""

    def __init__(
        self, writer: CheckpointWriter, engine: Engine, saved_step: int | None, *, has_room_for_copy: bool
    ) -> None:
        self.writer, self.saved_step = writer, saved_step
        self._engine, self._has_room_for_copy = engine, has_room_for_copy
        self._saved_at = time.perf_counter()

    @property
    def minutes_are_up(self) -> bool:
        """By this rank's clock."""
        minutes = self.writer.config.every_minutes
        return bool(minutes and time.perf_counter() - self._saved_at >= 60 * minutes)

    def save(self, progress: Progress, *, background: bool = False) -> None:
        """In the background only where the host has room for a copy."""
        background = background and self._has_room_for_copy
        if self.saved_step != progress.step:
            self.writer.save(self._engine.state_to_save(), progress, background=background)
            self.saved_step, self._saved_at = progress.step, time.perf_counter()
        if not background:
            self.writer.wait()

    def amend(self, progress: Progress) -> None:
        """Brings the progress in this step's checkpoint up to date, if there is one."""
        if self.saved_step == progress.step:
            self.writer.amend(progress)
