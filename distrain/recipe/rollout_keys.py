"""The recipe's `rollout` keys. The docstrings are the text of docs/reference.md."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from distrain.recipe.section import Function, OneOrMany, PathText, PositiveAmount, PositiveCount, Section
from distrain.runtime.local_paths import local_path


def _web_address(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # its message may quote a password
        is_whole = False
    if not is_whole:
        raise ValueError("needs a URL such as http://node-7:8000, with any / in a password written as %2F")
    return text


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
    server: Annotated[str, AfterValidator(_web_address)] | None = None
    """The URL of a vLLM or SGLang server that samples in place of the training ranks."""
    weights_dir: Annotated[PathText, AfterValidator(local_path)] | None = None
    """Where each step's weights are put for the server. It and all ranks must see this path. Null: `output_dir`."""
    concurrency: PositiveCount = 256
    """The most requests that are at the server at once. Each is one sample."""
    max_sampler_gap: PositiveAmount = 0.15
    """With a server, a `sampler_gap` above this ends the run."""
