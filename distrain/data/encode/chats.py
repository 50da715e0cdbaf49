"""A chat as rows of text spans, such that each answer follows exactly the prompt that inference would send."""

import inspect
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from distrain.data.encode.images import ReadImage
from distrain.data.encode.messages import Chat
from distrain.data.encode.template import MARK, ChatTemplate, shared_start
from distrain.data.encode.text import TextEncoder
from distrain.data.encode.turns import Answer, Turn, TurnRenderer
from distrain.data.read.records import MAX_MESSAGES, RowError

_ALWAYS_RENDERED = 16  # messages; measuring a chat this short would cost more than it can save
_ANSWERS_IN_EXCERPT = 6
_MOST_RENDERERS = 64
_TOKENS_PER_TURN = 16  # a generous guess at a message's markers; it only decides where to measure first


class Span(NamedTuple):
    """A stretch of a row's text that is all learned, or all context."""

    text: str
    learned: bool


class RenderedChat(NamedTuple):
    """The rows that one chat becomes, not yet tokenized."""

    rows: list[list[Span]]
    stops: list[str]  # the tokens that close its answers, the last answer's first
    cut_messages: int = 0  # those that lie past `max_length`, and were not rendered
    group: int | None = None  # the key of the rows' group
    images: Sequence[ReadImage] = ()  # each row has the first so many


class Renderers:
    """A renderer for each `chat_template_kwargs` that records have. Each probes the template once."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self._made: dict[str, TurnRenderer] = {}

    def of(self, variables: dict[str, Any]) -> TurnRenderer:
        """`variables` are a record's own."""
        if (key := repr(variables)) not in self._made:
            arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
            for name in arguments & variables.keys():
                raise RowError(f"field 'chat_template_kwargs' has {name!r}, which is no template variable. Remove it")
            if len(self._made) > _MOST_RENDERERS:
                self._made.clear()
            self._made[key] = TurnRenderer(ChatTemplate(self.tokenizer, self.variables | variables))
        return self._made[key]


def render_chat(chat: Chat, turns: TurnRenderer, encoder: TextEncoder, learn: str, max_length: int) -> RenderedChat:
    if len(chat.messages) > MAX_MESSAGES:  # under some templates each answer is a row with all before it
        raise RowError(f"the chat has more than {MAX_MESSAGES:,} messages, which is the limit. Split it")
    said = turns.prepare(chat)
    # An assistant's greeting before any prompt is context: inference never asks for it.
    asked = next(
        (at for at, message in enumerate(chat.messages) if at not in said and message["content"].strip()), None
    )
    learned = [at for at in said if asked is not None and at > asked and at not in chat.unlearned]
    learned = learned[-1:] if learn == "last_answer" else learned
    cut_messages = 0
    if last := _first_answer_past(max_length, chat, said, turns.template, encoder):
        # That answer stays, so that its row is counted as too long like any other.
        learned = list(dict.fromkeys(min(at, last) for at in learned))
        cut_messages = len(chat.messages) - last - 1
        del chat.messages[last + 1 :]
    if learn == "all":
        rendered = _everything(chat, said, turns) if chat.messages else RenderedChat([], [])
    else:
        rendered = _answers(chat, {at: said[at] for at in learned}, turns, encoder)
    return rendered._replace(cut_messages=cut_messages)


def _first_answer_past(
    max_length: int, chat: Chat, said: dict[int, Answer], template: ChatTemplate, encoder: TextEncoder
) -> int | None:
    """An early answer whose prompt alone fills a row. Reasoning is not counted, as later prompts may drop it."""
    if len(chat.messages) <= _ALWAYS_RENDERED:
        return None
    guesses = itertools.accumulate(len(message["content"]) / 4 + _TOKENS_PER_TURN for message in chat.messages)
    worth_trying = max(_ALWAYS_RENDERED, sum(guess < max_length for guess in guesses))
    for at in said:
        if worth_trying <= at < len(chat.messages) - 2:
            messages = [said[n].message if n in said else chat.messages[n] for n in range(at)]
            tokens = len(encoder.encode(template.render(messages, chat.tools, prompt=True)))
            if tokens >= max_length:
                return at
            worth_trying = int(at * min(4, max(1.1, max_length / max(tokens, 1))))
    return None


class _Rows:
    """The rows of a chat, as its answers are added in turn."""

    def __init__(self, encoder: TextEncoder) -> None:
        self.rows: list[list[Span]] = []
        self.stops: list[str] = []
        self._encoder = encoder

    def continues(self, earlier: Turn | None, turn: Turn) -> bool:
        """A turn shares the row of the one before only if its prompt, in text and in ids, continues that row."""
        if earlier is None or not turn.prompt.startswith(earlier.prompt + earlier.answer):
            return False
        return self._encoder.joins_cleanly(earlier.prompt, earlier.answer)

    def add(self, turn: Turn, after: Turn | None) -> None:
        """To the last row, which ends with `after`; else as a new row."""
        spans = [Span(turn.answer, True), Span(turn.tail, False)]
        if after:
            self.rows[-1][-1:] = [Span(turn.prompt[len(after.prompt) + len(after.answer) :], False), *spans]
        else:
            self.rows.append([Span(turn.prompt, False), *spans])
        self.stops.append(turn.stop)

    @property
    def text(self) -> str:
        """The last row, up to and with its last answer."""
        return "".join(span.text for span in self.rows[-1][:-1])


def _answers(chat: Chat, learned: dict[int, Answer], turns: TurnRenderer, encoder: TextEncoder) -> RenderedChat:
    rows = None
    if len(learned) > 2 * _ANSWERS_IN_EXCERPT:
        with suppress(RowError):  # a template may fail only on an excerpt
            rows = _from_excerpts(chat, learned, turns, _Rows(encoder))
    rows = rows or _from_whole_prompts(chat, learned, turns, _Rows(encoder))
    if learned and max(learned) < len(chat.messages) - 1:
        so_far, whole = rows.text, turns.template.render(chat.messages, chat.tools)
        if whole.startswith(so_far):
            rows.rows[-1][-1] = Span(whole[len(so_far) :], False)
    return RenderedChat(rows.rows, list(dict.fromkeys(reversed(rows.stops))))


def _from_whole_prompts(chat: Chat, learned: dict[int, Answer], turns: TurnRenderer, rows: _Rows) -> _Rows:
    turn: Turn | None = None
    for at, said in learned.items():
        earlier, turn = turn, turns.turn(chat, at, said)
        rows.add(turn, earlier if rows.continues(earlier, turn) else None)
    return rows


def _from_excerpts(chat: Chat, learned: dict[int, Answer], turns: TurnRenderer, rows: _Rows) -> _Rows | None:
    """The same rows in linear time: what a turn adds to its row is rendered after the chat's start and a few turns.

    Each row is then compared with the whole rendering of its last turn. None if one differs, as under a template
    that numbers the turns.
    """
    places = list(learned)
    roles = [message["role"] for message in chat.messages]
    head = roles.index("assistant", roles.index("user") if "user" in roles[: places[0]] else 0)
    whole: Turn | None  # the last turn, if it was rendered whole
    rows.add(whole := turns.turn(chat, places[0], learned[places[0]]), None)

    def is_exact(at: int) -> bool:
        turn = whole or turns.turn(chat, at, learned[at])
        return rows.text == turn.prompt + turn.answer

    for first in range(0, len(places) - 1, _ANSWERS_IN_EXCERPT):
        some = places[first : first + _ANSWERS_IN_EXCERPT + 1]
        excerpt, skipped = chat.excerpt(head, some[0], some[-1] + 1), some[0] - head
        rendered = [turns.turn(excerpt, at - skipped, learned[at]) for at in some]
        for (before, earlier), (at, turn) in itertools.pairwise(zip(some, rendered, strict=True)):
            if rows.continues(earlier, turn):
                rows.add(turn, earlier)
                whole = None
            elif is_exact(before):
                rows.add(whole := turns.turn(chat, at, learned[at]), None)
            else:
                return None
    return rows if is_exact(places[-1]) else None


def _everything(chat: Chat, said: dict[int, Answer], turns: TurnRenderer) -> RenderedChat:
    template = turns.template
    whole = rendering = template.render(chat.messages, chat.tools)
    for at in (at for at in said if at < len(chat.messages)):
        turns.check_prompt(chat, at, whole)
        turns.check_answer(chat, at, said[at], whole)
    stop = template.stop
    if stop is None or (template.next_turn_opener(False) and chat.messages[-1]["role"] == "assistant"):
        whole, stop, _ = template.split_at_stop(whole, "tool_calls" in chat.messages[-1])
    spans, done = [], 0
    for at in sorted(at for at in chat.unlearned if at < len(chat.messages)):
        start, end = (max(done, place) for place in _place_of(chat, at, template, rendering))
        if (stop_at := whole.find(stop, end, end + max(len(template.closing), len(stop)))) >= 0:
            end = stop_at + len(stop)
        spans += [Span(whole[done:start], True), Span(whole[start:end], False)]
        done = end
    return RenderedChat([[*spans, Span(whole[done:], True)]], [stop])


def _place_of(chat: Chat, at: int, template: ChatTemplate, whole: str) -> tuple[int, int]:
    """Where all that a message says lies in `whole`, found by rendering the chat with another text in its place."""
    message, other = chat.messages[at], "\u2603" + MARK
    bare = {"role": "assistant"} if message["role"] == "assistant" else message  # no reasoning, and no calls
    before, after = chat.messages[:at], chat.messages[at + 1 :]
    rendered = template.try_render([*before, bare | {"content": other}, *after], chat.tools)
    rendered = rendered or template.render([*before, message | {"content": other}, *after], chat.tools)
    start = min(len(shared_start(whole, rendered)), len(rendered.partition(other)[0]))
    return start, max(start, len(whole) - len(rendered.partition(other)[2]))
