"""What a prompt says of a Python function that the model may call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils import chat_template_utils as docstrings

from distrain.data.encode.content import Message
from distrain.errors import UserError
from distrain.recipe.classes import find_code, reference_to


def find_tools(references: Sequence[Any]) -> dict[str, Callable[..., Any]]:
    """The functions of `rollout.tools`, by the names under which the model calls them."""
    tools: dict[str, Callable[..., Any]] = {}
    for reference in references:
        function = find_code(reference, "rollout.tools")
        if not getattr(function, "__name__", "").isidentifier():
            raise UserError(f"rollout.tools: {reference_to(reference)} has no name to call it by. Define it with def.")
        if tools.setdefault(function.__name__, function) is not function:
            raise UserError(f"rollout.tools has two functions named {function.__name__}. Rename one.")
    return tools


def schema_of(function: Callable[..., Any]) -> Message:
    """In OpenAI's form, from its type hints and its docstring, as transformers makes it."""
    try:
        try:
            return docstrings.get_json_schema(function)
        except docstrings.DocstringParsingException:
            return docstrings.get_json_schema(_with_every_argument_described(function))
    except (docstrings.DocstringParsingException, docstrings.TypeHintParsingException, NameError, ValueError) as error:
        raise UserError(
            f"rollout.tools: {function.__name__} cannot be described to the model ({error}). Give each argument a type "
            "hint such as int, str or list[float]."
        ) from None


def _with_every_argument_described(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers wants a docstring with a line for each. Where there is none, the name stands in."""
    summary, described, _ = docstrings.parse_google_format_docstring(inspect.getdoc(function) or "")
    lines = [f"    {name}: {described.get(name, name)}" for name in inspect.signature(function).parameters]
    copy = functools.wraps(function)(lambda: None)
    copy.__doc__ = "\n".join([summary or function.__name__, "", *(["Args:", *lines] if lines else [])])
    return copy
