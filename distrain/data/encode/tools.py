"""The tools that a row offers, in OpenAI's form, which chat templates expect."""

from typing import Any

from distrain.data.encode.content import Message
from distrain.data.encode.values import as_list, from_json_text, wrong_type


def standard_tools(offered: Any, field: str) -> list[Message]:
    offered = from_json_text(offered)
    if isinstance(offered, dict) and any(key == "tools" or key.endswith("Config") for key in offered):
        offered = offered.get("tools", [])  # Bedrock's `toolConfig` has the tools; Gemini's has only settings
    tools = []
    for at, tool in enumerate(map(from_json_text, as_list(offered, field))):
        declared = isinstance(tool, dict) and (tool.get("functionDeclarations") or tool.get("function_declarations"))
        for function in as_list(declared, f"{field}[{at}]") if declared else [tool]:  # Gemini lists several in one
            if not isinstance(function, dict):
                raise wrong_type(f"{field}[{at}]", function, "an object (a JSON schema)")
            tools.append(_wrapped(function))
    return tools


def _wrapped(tool: Message) -> Message:
    """OpenAI's older `functions`, and most others, have no wrapper. Anthropic and Bedrock rename the parameters."""
    if isinstance(spec := tool.get("toolSpec"), dict):
        tool = spec
    if "function" in tool or "name" not in tool or tool.get("type", "function") not in ("function", "custom"):
        return tool
    function = {}
    for key, value in tool.items():
        if key in ("input_schema", "inputSchema"):
            function["parameters"] = value.get("json", value) if isinstance(value, dict) else value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return {"type": "function", "function": function}


def function_of(call_or_tool: Message) -> Message:
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool
