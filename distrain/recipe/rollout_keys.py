"""The recipe's `rollout` keys. The docstrings are the text of docs/reference.md."""

from distrain.recipe.section import PositiveAmount, PositiveCount, Section


class RolloutConfig(Section):
    """The `rollout` keys: how the model answers each step's prompts, under `grpo` and on-policy `distill`."""

    samples: PositiveCount = 8
    """Samples for each prompt, which make its group. For `distill` the default is 1."""
    max_new_tokens: PositiveCount = 1024
    """The most tokens in a sample. `data.max_length` bounds the prompt."""
    temperature: PositiveAmount = 1.0
    """Of the sampling, and of the loss's log-probabilities. Nothing else shapes the distribution."""
