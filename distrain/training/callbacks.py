"""The read-only `Step` that callbacks get. `distrain` exports it, so no torch is imported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Generate = Callable[[Sequence[Any], int], list[str]]


@dataclass(frozen=True)
class Step:
    """A training step that has just ended, as a callback gets it on every rank."""

    number: int
    metrics: Mapping[str, Any]
    """The step's line in metrics.jsonl, its evaluation's if it had one, and what earlier callbacks returned."""
    rank: int
    model: Any = field(repr=False)
    """The live model, to read and to call. Under FSDP and ZeRO-3 its parameters are this rank's shards."""
    _generate: Generate = field(repr=False)
    _requests: set[str] = field(repr=False)

    def generate(self, prompts: Any, max_new_tokens: int = 256) -> list[str]:
        """Greedy answers, in the training prompt format. A prompt is text, a list of messages, or a row.

        All ranks must call it with the same prompts. They share the work, and each gets all the answers.
        """
        return self._generate([prompts] if isinstance(prompts, str) else list(prompts), max_new_tokens)

    def save(self) -> None:
        """Saves a checkpoint after this step."""
        self._requests.add("save")

    def stop(self) -> None:
        """Finishes the run after this step, with an evaluation and `final/`."""
        self._requests.add("stop")
