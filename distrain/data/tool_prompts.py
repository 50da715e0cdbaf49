"""The functions of `rollout.tools`, and how prompts offer them to the model."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils import chat_template_utils as docstrings

from distrain.data.encode.call_format import CallFormat
from distrain.data.encode.content import Message
from distrain.data.encode.template import OTHER_TEMPLATE, ChatTemplate
from distrain.errors import UserError
from distrain.recipe import DataConfig
from distrain.recipe.classes import find_all, reference_to


def offering(tools: Sequence[Any], data: DataConfig) -> DataConfig:
    """`data` with the tools as a variable of the chat template, for the rows that list none of their own."""
    if data.prompt_format or data.prompt_style not in ("auto", "chat"):
        raise UserError(
            "rollout.tools needs prompts in the chat template. Remove data.prompt_format and data.prompt_style."
        )
    variables = data.chat_template_kwargs | {"tools": [schema_of(each) for each in find_tools(tools).values()]}
    return data.model_copy(update={"prompt_style": "chat", "chat_template_kwargs": variables})


def call_format_of(tokenizer: Any, data: DataConfig, first_prompt: Sequence[int] | None) -> CallFormat:
    """`data` is from `offering`. Some templates list no tools, and leave that to the system prompt."""
    schemas = data.chat_template_kwargs["tools"]
    call_format = CallFormat(ChatTemplate(tokenizer, data.chat_template_kwargs), schemas)
    prompt = None if first_prompt is None else tokenizer.decode(first_prompt)
    if prompt is not None and not any(each["function"]["name"] in prompt for each in schemas):
        raise UserError(
            "rollout.tools: the first prompt names none of the tools, so the model would not know of them. Describe "
            f"them in a system message, or, if the chat template does not list tools, {OTHER_TEMPLATE}."
        )
    return call_format


def find_tools(references: Sequence[Any]) -> dict[str, Callable[..., Any]]:
    """The functions of `rollout.tools`, by the names under which the model calls them."""
    tools: dict[str, Callable[..., Any]] = {}
    for function in find_all({"rollout.tools": references})[0]:
        if not getattr(function, "__name__", "").isidentifier():
            raise UserError(f"rollout.tools: {reference_to(function)} has no name to call it by. Define it with def.")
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
