"""The recipe's `rollout` keys. The docstrings are the text of docs/reference.md."""

from typing import Annotated

from distrain.recipe.section import Function, OneOrMany, PositiveAmount, PositiveCount, Section


class RolloutConfig(Section):
    """The `rollout` keys: how the model answers each step's prompts, under `grpo` and on-policy `distill`."""

    samples: PositiveCount = 8
    """Samples for each prompt, which make its group. For `distill` the default is 1."""
    max_new_tokens: PositiveCount = 1024
    """The most tokens in a sample, with any results of tools. `data.max_length` bounds the prompt."""
    temperature: PositiveAmount = 1.0
    """Of the sampling, and of the loss's log-probabilities. Nothing else shapes the distribution."""
    tools: Annotated[tuple[Function, ...], OneOrMany] = ()
    """Functions, or `"file.py:function"`, that the model may call. Their results are context, and never learned."""
    max_turns: PositiveCount = 8
    """With `tools`, the most answers in a sample. The calls in the last one are not made."""
