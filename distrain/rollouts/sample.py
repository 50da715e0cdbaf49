"""The `Sample` that generation returns. `distrain` exports it, so no torch is imported."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One answer to a prompt, as plain Python values."""

    text: str
    """Without the stop token."""
    ids: list[int] = field(repr=False)
    """With the stop token, if the model stopped."""
    logprobs: list[float] = field(repr=False)
    """One for each id: at the sampling temperature, or at 1 if greedy, and before `top_p`."""
    is_cut_off: bool
    """Whether it ran out of tokens before the model stopped."""
    row: dict[str, Any] = field(repr=False)
    """`input_ids` and `labels` for training, which learn exactly `ids`; and the prompt's `images`, if it has any."""
