"""A chat as rows of text spans, such that each answer follows exactly the prompt that inference would send."""

import itertools
from typing import NamedTuple

from distrain.data.encode.messages import Chat
from distrain.data.encode.template import ChatTemplate, Turn, shared_start
from distrain.data.encode.text import TextEncoder


class Span(NamedTuple):
    text: str
    learned: bool


def chat_rows(
    chat: Chat, template: ChatTemplate, encoder: TextEncoder, learn: str
) -> tuple[list[list[Span]], list[str]]:
    """The rows, and the tokens that close their answers, the last answer's first."""
    template.prepare(chat)
    # An assistant's greeting before any prompt is context: inference never asks for it.
    answers = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant" and at > 0]
    if learn == "all":
        return _everything(chat, template) if chat.messages else ([], [])
    learned = [at for at in answers if at not in chat.unlearned]
    turns = [template.turn(chat, at) for at in (learned[-1:] if learn == "last_answer" else learned)]
    if not turns:
        return [], []
    rows = _join(turns, encoder)
    so_far = turns[-1].prompt + turns[-1].answer
    whole = (
        so_far + turns[-1].tail if learned[-1] == len(chat.messages) - 1 else template.render(chat.messages, chat.tools)
    )
    rows[-1].append(Span(whole[len(so_far) :] if whole.startswith(so_far) else turns[-1].tail, False))
    return rows, list(dict.fromkeys(turn.stop for turn in reversed(turns)))


def _join(turns: list[Turn], encoder: TextEncoder) -> list[list[Span]]:
    """A turn shares the row of the one before only if its prompt, in text and in ids, continues that row."""
    rows = [[Span(turns[0].prompt, False), Span(turns[0].answer, True)]]
    for earlier, turn in itertools.pairwise(turns):
        so_far = earlier.prompt + earlier.answer
        if turn.prompt.startswith(so_far) and encoder.joins_cleanly(earlier.prompt, earlier.answer):
            rows[-1] += [Span(turn.prompt[len(so_far) :], False), Span(turn.answer, True)]
        else:
            rows[-1].append(Span(earlier.tail, False))
            rows.append([Span(turn.prompt, False), Span(turn.answer, True)])
    return rows


def _everything(chat: Chat, template: ChatTemplate) -> tuple[list[list[Span]], list[str]]:
    whole = template.render(chat.messages, chat.tools)
    template.check_tools_are_rendered(chat.tools, whole, chat.messages, whole)
    if template.stop is None:
        whole, stop, _ = template.split_at_stop(whole)
    else:
        stop = template.stop
    spans, done = [], 0
    for at in sorted(chat.unlearned):
        start, end = _place_of(chat, at, template, whole, done)
        spans += [Span(whole[done:start], True), Span(whole[start:end], False)]
        done = end
    return [[*spans, Span(whole[done:], True)]], [stop]


def _place_of(chat: Chat, at: int, template: ChatTemplate, whole: str, earliest: int) -> tuple[int, int]:
    """Where a message's content and stop token lie in `whole`: from where other content would first differ."""
    message = chat.messages[at]
    other = "\u2603" if not message["content"].startswith("\u2603") else "x"
    changed = [*chat.messages[:at], {**message, "content": other}, *chat.messages[at + 1 :]]
    rendered = template.render(changed, chat.tools)
    start = max(earliest, len(shared_start(whole, rendered)))
    end = max(start, len(whole) - (len(rendered) - start - len(other)))
    stop_at = whole.find(template.stop, end) if template.stop and message["role"] == "assistant" else -1
    if template.stop and whole.startswith(template.stop, end):
        stop_at = end
    return start, end if stop_at < 0 else stop_at + len(template.stop or "")
