"""The markers between which a family of models writes its reasoning, before the answer."""

import re
from dataclasses import dataclass
from typing import Self

from distrain.data.encode.content import Message
from distrain.data.read.fields import REASONING_FIELDS
from distrain.data.read.records import RowError

USUAL_TAGS = ("<think>", "</think>")  # as most data sets store reasoning, whatever model they are for
_NAMED_TAG = re.compile(r"</?([\w:]*(?:think|thought|reasoning)\w*)>")
_EMPTY_CHANNEL = re.compile(r"(<[^<>\s]+>(?:think|thought)\w*)(?:\\n|\s)*(<[^<>\s]+>)")  # named after its tag
_LAST_TAG = re.compile(r"[<\[][^<\[]*\Z")
_FIRST_TAG = re.compile(r"\s*[<\[][^>\]]*[>\]]\s*")


@dataclass(frozen=True)
class ReasoningFormat:
    """A block of reasoning is `opening`, the text and `closing`, which include their white space."""

    opening: str
    closing: str
    is_field: bool  # whether the template writes the block from a field of the message, or takes it in the content

    @classmethod
    def around(cls, prompt: str, before: str, after: str) -> Self:
        """From what a template renders before and after a reasoning field, and its generation prompt."""
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        if not opening.strip():  # the prompt has it too
            opening = tag[0] if (tag := _LAST_TAG.search(before)) else ""
        return cls(opening, tag[0] if (tag := _FIRST_TAG.match(after)) else after, is_field=True)

    @classmethod
    def mentioned_in(cls, source: str, header: str) -> Self | None:
        """From the source of a template that only opens, closes or cuts the block. `header` leads a plain answer."""
        if channel := _EMPTY_CHANNEL.search(source):
            return cls(f"{channel[1]}\n", f"\n{channel[2]}", is_field=False)
        if not (tag := _NAMED_TAG.search(source)):
            return None
        opening, closing = f"<{tag[1]}>", f"</{tag[1]}>"
        if header.endswith(closing):
            return cls(opening, closing, is_field=False)
        return cls(f"{opening}\n", f"\n{closing}\n\n", is_field=False)

    def store(self, message: Message, reasoning: str) -> Message:
        """The message with its reasoning, as the template takes it."""
        if self.is_field:
            return with_reasoning(message, reasoning)
        return message | {"content": self.opening + reasoning + self.closing + message["content"]}

    def split(self, content: str, place: str) -> tuple[str, str]:
        """The reasoning that a content spells out, and the answer after it."""
        own = (self.opening.strip(), self.closing.strip())
        for opening, closing in (USUAL_TAGS, own):
            is_opened = bool(opening) and content.lstrip().startswith(opening)
            is_closed = closing.startswith(("</", "[/")) and closing in content  # a prompt may have opened the block
            if is_opened or (is_closed and (closing in own or opening not in content)):
                reasoning, end, answer = content.lstrip().removeprefix(opening).partition(closing)
                if not end or opening in reasoning or closing in answer or answer.lstrip().startswith(opening):
                    raise _malformed(place, opening, closing)
                return reasoning.strip(), without_gap(answer)
        return "", content

    def unwrapped(self, reasoning: str, place: str) -> str:
        """A reasoning field's text, which some data sets store with the tags."""
        inner, rest = self.split(reasoning, place)
        if rest not in ("", reasoning):
            raise _malformed(place, self.opening.strip(), self.closing.strip())
        return inner or rest

    def is_open_after(self, prompt: str) -> bool:
        return _ends_in(prompt, self.opening)

    def is_closed_after(self, prompt: str) -> bool:
        return _ends_in(prompt, self.closing)

    def is_complete(self, prompt: str, written: str, reasoning: str) -> bool:
        """Whether `written` has the reasoning, and closes the one block that it or the prompt opens."""
        is_open = self.is_open_after(prompt)
        if is_open and written.lstrip().startswith(self.opening.strip()):
            return False
        if not reasoning and not is_open:
            return True
        return self.closing.strip() in written and reasoning in written.rpartition(self.closing.strip() or "\n")[0]

    def lead(self, prompt: str, reasoning: str) -> str:
        """What comes between the prompt and the answer."""
        if self.is_open_after(prompt):
            return reasoning + self.closing
        return self.opening + reasoning + self.closing if reasoning else ""

    def without_empty_block(self, header: str, whole: str) -> str | None:
        """What follows `header` in the rendering of an answer without reasoning, less any empty block."""
        opening, closing = re.escape(self.opening.strip()), re.escape(self.closing.strip())
        block = rf"(?:{opening}\s*(?:{closing})?|{closing})\s*"
        header = re.sub(rf"{block}\Z", "", header)
        return re.sub(rf"\A\s*{block}", "", whole[len(header) :]) if whole.startswith(header) else None


def spelled_out(reasoning: str, answer: str) -> str:
    """An answer with its reasoning, for a model that has no format of its own for that."""
    opening, closing = USUAL_TAGS
    reasoning = reasoning.strip().removeprefix(opening).removesuffix(closing)
    return answer if reasoning in answer.rpartition(closing)[0] else opening + reasoning + closing + answer


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Templates differ in the name of the field."""
    return message | dict.fromkeys(REASONING_FIELDS, reasoning)


def without_gap(answer: str) -> str:
    """An answer without the white space that set it off from the reasoning. An indent stays."""
    return re.sub(r"\A(\s*\n| (?! ))", "", answer)


def _malformed(place: str, opening: str, closing: str) -> RowError:
    return RowError(
        f"field {place!r} must have one block of reasoning, from {opening} at its start to {closing}. "
        "Correct it, or remove the row"
    )


def _ends_in(text: str, marker: str) -> bool:
    return bool(marker.strip()) and text.rstrip().endswith(marker.strip())
