"""A chat as rows of text spans, such that each answer follows exactly the prompt that inference would send."""

from typing import NamedTuple

from distrain.data.encode.messages import Chat
from distrain.data.encode.template import ChatTemplate, Turn, shared_start
from distrain.data.encode.text import TextEncoder
from distrain.data.read.records import MAX_MESSAGES, RowError


class Span(NamedTuple):
    text: str
    learned: bool


class RenderedChat(NamedTuple):
    rows: list[list[Span]]
    stops: list[str]  # the tokens that close its answers, the last answer's first


def render_chat(chat: Chat, template: ChatTemplate, encoder: TextEncoder, learn: str) -> RenderedChat:
    if len(chat.messages) > MAX_MESSAGES:  # each answer's prompt is rendered, so the time is quadratic
        raise RowError(f"the chat has more than {MAX_MESSAGES:,} messages, which is the limit. Split it")
    template.prepare(chat)
    if learn == "all":
        return _everything(chat, template) if chat.messages else RenderedChat([], [])
    # An assistant's greeting before any prompt is context: inference never asks for it.
    answers = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant" and at > 0]
    learned = [at for at in answers if at not in chat.unlearned]
    rows: list[list[Span]] = []
    stops: list[str] = []
    turn: Turn | None = None
    for at in learned[-1:] if learn == "last_answer" else learned:
        earlier, turn = turn, template.turn(chat, at)
        _add_turn(rows, turn, earlier, encoder)
        stops.append(turn.stop)
    if turn and learned[-1] < len(chat.messages) - 1:
        so_far, whole = turn.prompt + turn.answer, template.render(chat.messages, chat.tools)
        if whole.startswith(so_far):
            rows[-1][-1] = Span(whole[len(so_far) :], False)
    return RenderedChat(rows, list(dict.fromkeys(reversed(stops))))


def _add_turn(rows: list[list[Span]], turn: Turn, earlier: Turn | None, encoder: TextEncoder) -> None:
    """A turn shares the row of the one before only if its prompt, in text and in ids, continues that row."""
    so_far = earlier.prompt + earlier.answer if earlier else ""
    spans = [Span(turn.answer, True), Span(turn.tail, False)]
    if earlier and turn.prompt.startswith(so_far) and encoder.joins_cleanly(earlier.prompt, earlier.answer):
        rows[-1][-1:] = [Span(turn.prompt[len(so_far) :], False), *spans]
    else:
        rows.append([Span(turn.prompt, False), *spans])


def _everything(chat: Chat, template: ChatTemplate) -> RenderedChat:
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
    return RenderedChat([[*spans, Span(whole[done:], True)]], [stop])


def _place_of(chat: Chat, at: int, template: ChatTemplate, whole: str, earliest: int) -> tuple[int, int]:
    """Where a message's content and stop token lie in `whole`: from where other content would first differ."""
    message = chat.messages[at]
    other = "\u2603" if not message["content"].startswith("\u2603") else "x"
    changed = [*chat.messages[:at], {**message, "content": other}, *chat.messages[at + 1 :]]
    rendered = template.render(changed, chat.tools)
    start = max(earliest, len(shared_start(whole, rendered)))
    end = max(start, len(whole) - (len(rendered) - start - len(other)))
    if template.stop and (message["role"] == "assistant" or whole.startswith(template.stop, end)):
        stop_at = whole.find(template.stop, end)
        return start, stop_at + len(template.stop) if stop_at >= 0 else end
    return start, end
