"""Runs the tools that a model calls."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.content import Message
from distrain.rollouts.concurrency import ConcurrentCalls
from distrain.runtime.secrets import redact
from distrain.runtime.world import World


@dataclass(frozen=True)
class Tools:
    """The functions that a model may call, and how it calls them."""

    functions: Mapping[str, Callable[..., Any]]
    call_format: CallFormat
    max_turns: int
    world: World

    def results(self, answers: Sequence[Message]) -> list[list[Message]]:
        """For each answer, a message for each of its calls. One rank makes an answer's calls, and all get the results.

        Async tools are awaited together. The others run one after another, as they may not be safe in threads.
        """
        rank, size = self.world.rank, self.world.size
        calls = {
            f"{at}.{number}": functools.partial(self._call, call["function"])
            for at in range(rank, len(answers), size)
            for number, call in enumerate(answers[at]["tool_calls"])
        }
        own = {place: _as_text(outcome) for place, outcome in ConcurrentCalls().run(calls).items()}
        texts = {place: text for of_rank in self.world.gather(own) for place, text in of_rank.items()}
        return [
            [
                {"role": "tool", "name": call["function"]["name"], "content": texts[f"{at}.{number}"]}
                for number, call in enumerate(answer["tool_calls"])
            ]
            for at, answer in enumerate(answers)
        ]

    def _call(self, call: Message) -> Any:
        if (function := self.functions.get(call["name"])) is None:
            raise ValueError(f"There is no tool {call['name']}. The tools are: {', '.join(self.functions)}.")
        return function(**copy.deepcopy(call["arguments"]))  # so that the log has what the model wrote


def _as_text(outcome: Any) -> str:
    """An exception has TRL's form, without any secret that it quotes, such as a key in a URL."""
    if isinstance(outcome, BaseException):
        outcome = {"error": redact(str(outcome)) or type(outcome).__name__}
    return str(outcome).encode(errors="replace").decode()
