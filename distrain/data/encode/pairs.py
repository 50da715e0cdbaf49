"""A preference record as two chats, the prompt with each answer, in which only the answers are learned."""

import json
import re

from distrain.data.encode.content import Message
from distrain.data.encode.findings import DOUBT
from distrain.data.encode.messages import Chat, add_answer, chat_of, holds_messages, listed_answer, prompt_chat
from distrain.data.encode.transcripts import dialogue_messages, shared_dialogue
from distrain.data.encode.values import Values
from distrain.data.read.fields import CHAT_FIELDS, PAIR_FIELDS, REASONING_FIELDS, fold, is_blank
from distrain.data.read.records import RowError

_PROMPT_FIELDS = (*CHAT_FIELDS, "prompt", "instruction", "input")
_LONGEST_GREETING, _MOST_GREETING_WORDS = 24, 2  # the first counts characters
_LIKE_A_PROMPT = re.compile(r"context|task|\w+_prompt|prompt_text")


def prompt_field(values: Values) -> str | None:
    """None if the prompt is only the answers' common start."""
    present = {name for name in _PROMPT_FIELDS if name in values.values}
    if values.values.get("prompt") == "":
        present.remove("prompt")
    return next((name for name in (*values.names.columns, *_PROMPT_FIELDS) if name in present), None)


def has_messages(values: Values) -> bool:
    """Whether the prompt or an answer is messages. An answer that is one message is made a list."""
    for side in PAIR_FIELDS:
        values.values[side] = listed_answer(values.values[side])
    asked = prompt_field(values)
    return asked in CHAT_FIELDS or any(holds_messages(values.values.get(name)) for name in ("prompt", *PAIR_FIELDS))


def drop_repeated_prompt(values: Values, prompt: str) -> None:
    """Answers of text that both start with the prompt are whole texts, and the row has the prompt once."""
    answers = [values.values[side] for side in PAIR_FIELDS]
    if not prompt.strip() or not all(isinstance(answer, str) and answer.startswith(prompt) for answer in answers):
        return
    is_long = len(prompt) > _LONGEST_GREETING or len(prompt.split()) > _MOST_GREETING_WORDS
    if is_long or prompt.rstrip(" ").endswith(("?", "？", ":", "：", "\n")):
        values.values.update(zip(PAIR_FIELDS, (answer.removeprefix(prompt) for answer in answers), strict=True))
    else:  # two answers to "Hello" may well start with it
        cause = "have answers that both start with the prompt. If they are whole texts, add that field to ignore"
        values.findings.add(DOUBT, "", cause)


def find_dialogue(values: Values) -> bool:
    """Whether the answers are whole dialogues, as in hh-rlhf. Their shared turns are then made the prompt."""
    prompt = shared_dialogue(*(values.text(side) for side in PAIR_FIELDS))
    if not dialogue_messages(prompt):
        return False
    values.values["prompt"], values.theirs["prompt"] = prompt, values.theirs["chosen"]
    for side in PAIR_FIELDS:
        values.values[side] = values.values[side].removeprefix(prompt).removeprefix(" ")
    return True


def refuse_unread_prompt(values: Values) -> None:
    """Two answers to a question in another field may begin alike by chance."""
    for name, value in values.record.items():
        if _LIKE_A_PROMPT.fullmatch(fold(name)) and not is_blank(value):
            columns = json.dumps({"prompt": name})
            values.findings.refuse(name, f"looks like the pair's prompt. Set the source's columns to {columns}")


def no_prompt() -> RowError:
    return RowError(
        "the pair has no prompt, and its answers have no common start to take as one. "
        'Add a prompt, or name its field in the source: "columns": {"prompt": "question"}'
    )


def both_chats(values: Values) -> list[Chat]:
    (chosen, given), (rejected, _) = (_with_answer(values, side) for side in PAIR_FIELDS)
    shared = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    same = [_said(first) == _said(second) for first, second in shared]
    start = [*same, False].index(False)
    if given is not None and given < start and chosen.messages[given]["role"] == "assistant":
        start = given
    for chat in (chosen, rejected):
        if chat.messages[start]["role"] != "assistant":
            raise RowError(
                f"field {chat.places[start]!r} is where an answer should begin, but is of role "
                f"{chat.messages[start]['role']!r}. A pair is one prompt and two answers. Correct it, or remove the row"
            )
        chat.unlearned |= set(range(start))
    if all(message["role"] == "system" for message in chosen.messages[:start]):
        raise no_prompt()
    return [chosen, rejected]


def _with_answer(values: Values, side: str) -> tuple[Chat, int | None]:
    """The chat of one side, and how many of its messages the record gives as the prompt."""
    name = prompt_field(values)
    if not holds_messages(values.values[side]):
        # ms-swift has the chosen answer as the end of a chat, and the rejected one as text.
        name = name or next((other for other in PAIR_FIELDS if holds_messages(values.values[other])), None)
    elif not values.items(side):
        raise RowError(f"field {values.theirs[side]!r} has no messages. Fill it in, or remove the row")
    chat = prompt_chat(values, name)
    own = chat_of(values, side) if holds_messages(values.values[side]) else None
    if own and _has_the_prompt(own, chat):
        return own, None
    if own and name and _begins_with_a_prompt(own):
        if chat.messages[-1]["role"] == "user":
            cause = "is the pair's prompt, but the answers are whole chats with another one. Put it in those chats"
            values.findings.refuse(values.theirs[name], cause)
            return own, None
    elif name and chat.messages and chat.messages[-1]["role"] == "assistant":
        _drop_copy_of_chosen(chat, values, name)
    given = len(chat.messages)
    add_answer(chat, values, side)
    return chat, given


def _questions(chat: Chat) -> set[str]:
    return {message["content"].strip() for message in chat.messages if message["role"] != "assistant"}


def _has_the_prompt(own: Chat, prompt: Chat) -> bool:
    """Whether an answer's own messages hold the prompt's. A whole chat may have added to them."""
    asked, held = _questions(prompt), _questions(own)
    return asked <= held or (_begins_with_a_prompt(own) and all(any(a in text for text in held) for a in asked))


def _begins_with_a_prompt(chat: Chat) -> bool:
    return next((message["role"] for message in chat.messages if message["role"] != "system"), "user") != "assistant"


def _drop_copy_of_chosen(chat: Chat, values: Values, name: str) -> None:
    chosen = chat_of(values, None)
    add_answer(chosen, values, "chosen")
    if name not in PAIR_FIELDS and _said(chosen.messages[-1]) != _said(chat.messages[-1]):
        raise RowError(f"field {values.theirs[name]!r} is the pair's prompt, but ends with an answer. Remove that one")
    chat.messages.pop()
    chat.places.pop()
    chat.unlearned.discard(len(chat.messages))


def _said(message: Message) -> list[object]:
    return [message.get(key) or None for key in ("role", "content", "tool_calls", *REASONING_FIELDS)]
