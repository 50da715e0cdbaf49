"""The four ways in which chat templates write one tool call: as JSON, as Python, with quote tokens, or in tags.

A syntax is found from how a template renders a probe call, so no template is known by name.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

NAME = r"[\w.\-]+"
# The probe call: its tool, and two arguments that are strings and one that is a number. The keys sort in this order.
TOOL, CALL_ID, NUMBER = "QzXtoolXzQ", "QzXcallXzQ", 8642086420
ARGUMENTS: dict[str, Any] = {"QzXaXzQ": "QzXfirstXzQ", "QzXbXzQ": "QzXsecondXzQ", "QzXcXzQ": NUMBER}

_TAG = re.compile(r"\s*<[^<>]*>")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class RawText:
    """An argument whose type the markup does not tell."""

    text: str


# Reads the call that starts at a place in a text: its tool's name, its arguments, and where it ends. Raises ValueError.
Reader = Callable[[str, int], tuple[str, dict[str, Any], int]]


def loosely(markup: str) -> str:
    """A pattern for a probe's markup, with any white space, tool and call id."""
    pattern = r"\s*".join(["", *map(re.escape, markup.split())])
    return pattern.replace(TOOL, NAME).replace(CALL_ID, NAME)


def literal(text: str) -> Any:
    """The value of JSON or of a Python literal. Raises ValueError."""
    with suppress(ValueError):
        return json.loads(text, strict=False)
    return _value_of(_expression(text.strip()))


def candidates(written: str) -> Iterator[tuple[int, Reader]]:
    """Each syntax that may have written the first probe call in `written`, with the place where that call starts."""
    (key, value), (second_key, second_value), (third_key, number) = ARGUMENTS.items()
    marks = (TOOL, key, value, second_key, second_value, third_key, str(number))
    if not (found := re.search(f"{TOOL}((?:(?!{TOOL}).)*?)" + "(.*?)".join(marks[1:]), written, re.DOTALL)):
        return
    before_key, before_text, after_value, _, _, before_number = found.groups()
    if (start := written.rfind("{", 0, found.start())) >= 0:
        with suppress(ValueError, StopIteration):
            whole = _json_object(written, start)[0]
            name_key, arguments_key = (next(k for k in whole if whole[k] == each) for each in (TOOL, ARGUMENTS))
            yield start, _whole_json(name_key, arguments_key)
    yield found.start(), _json_arguments
    yield found.start(), _python
    if quote := before_text.removeprefix(":").strip():
        yield found.start(), _quoted_by(quote)
    if closing := _TAG.match(after_value):
        yield found.start(), _tags(before_key, (before_text, before_number), closing[0], after_value[closing.end() :])


def _match(pattern: str, text: str, start: int) -> re.Match[str]:
    if found := re.compile(pattern, re.DOTALL).match(text, start):
        return found
    raise ValueError(f"no {pattern}")


def _json_object(text: str, start: int) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder(strict=False).raw_decode(text, _match(r"\s*(?=\{)", text, start).end())


def _whole_json(name_key: str, arguments_key: str) -> Reader:
    """`{"name": "add", "arguments": {"a": 1}}`"""

    def read(text: str, start: int) -> tuple[str, dict[str, Any], int]:
        call, end = _json_object(text, start)
        name, arguments = call.get(name_key), call.get(arguments_key)
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("no call")
        return name, arguments, end

    return read


def _json_arguments(text: str, start: int) -> tuple[str, dict[str, Any], int]:
    """`add[ARGS]{"a": 1}`. Models do not always write between the two what their templates do."""
    name = _match(rf"\s*({NAME})[^{{(]{{0,80}}(?=\{{)", text, start)
    return name[1], *_json_object(text, name.end())


def _python(text: str, start: int) -> tuple[str, dict[str, Any], int]:
    """`add(a=1)`. Some templates leave the line breaks in a string as they are."""
    name = _match(rf"\s*({NAME})(?=\()", text, start)
    for closing in re.compile(r"\)").finditer(text, name.end()):
        arguments = text[name.end() : closing.end()]
        for source in dict.fromkeys([arguments, arguments.replace("\n", r"\n")]):
            with suppress(ValueError):
                call = _expression(f"f{source}")
                if isinstance(call, ast.Call) and not call.args and all(each.arg for each in call.keywords):
                    return name[1], {str(each.arg): _value_of(each.value) for each in call.keywords}, closing.end()
    raise ValueError("no call")


def _quoted_by(quote: str) -> Reader:
    """`add{a:1,unit:<quote>cm<quote>}`"""
    pieces = re.compile(rf"{re.escape(quote)}(.*?){re.escape(quote)}|({NAME})(?=\s*:)|{NAME}|.", re.DOTALL)

    def read(text: str, start: int) -> tuple[str, dict[str, Any], int]:
        name, source, depth = _match(rf"\s*({NAME})(?=\{{)", text, start), [], 0
        for piece in pieces.finditer(text, name.end()):
            source.append(
                piece[0] if piece.lastindex is None else json.dumps(piece[piece.lastindex], ensure_ascii=False)
            )
            depth += {"{": 1, "}": -1}.get(piece[0], 0)
            if not depth and isinstance(arguments := literal("".join(source)), dict):
                return name[1], arguments, piece.end()
        raise ValueError("no call")

    return read


def _tags(before_key: str, before_values: tuple[str, str], after_value: str, opening: str) -> Reader:
    """`add<key>a</key><value>1</value>`. White space beyond the template's own is part of a value."""
    after_name = loosely(before_key.rstrip().removesuffix(opening.strip()))
    before_value = "|".join(loosely(each) + _spacing(each[len(each.rstrip()) :]) for each in before_values)
    closing = _spacing(after_value.removesuffix(after_value.lstrip())) + re.escape(after_value.strip())
    argument = re.compile(rf"{loosely(opening)}\s*({NAME})(?:{before_value})(.*?){closing}", re.DOTALL)

    def read(text: str, start: int) -> tuple[str, dict[str, Any], int]:
        name, arguments = _match(rf"\s*({NAME}){after_name}", text, start), {}
        end = name.end()
        while found := argument.match(text, end):
            arguments[found[1]], end = RawText(found[2]), found.end()
        return name[1], arguments, end

    return read


def _spacing(blank: str) -> str:
    return f"(?:{re.escape(blank)})?"


def _expression(source: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.parse(source, mode="eval").body
    except (SyntaxError, MemoryError) as error:  # the second is for one that is nested too deeply
        raise ValueError(source) from error


def _value_of(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(_WithJsonConstants().visit(node))
    except TypeError as error:  # such as a list for a key
        raise ValueError("no literal") from error


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
