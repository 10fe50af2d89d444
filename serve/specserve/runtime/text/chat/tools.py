"""Checks a request's tools, and works out which of them its answer may or must call."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ...api.errors import InvalidRequest, UnsupportedOption, brief
from ...api.limits import MAX_TOOLS
from ...api.options import Options
from .messages import check_values

MAX_SCHEMA_DEPTH = 100

_NAME = re.compile(r"[\w.:/-]{1,128}")
_FIELDS = {
    "parameters": (dict, "a JSON Schema object"),
    "description": (str, "a string"),
    "strict": (bool, "true or false"),
}
_OTHER_APIS_SCHEMAS = ("input_schema", "inputSchema")  # Anthropic's and MCP's
_EXAMPLE = '{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}'


@dataclass(frozen=True)
class ToolUse:
    shown: list[dict[str, Any]] = field(default_factory=list)  # the tools that the prompt describes
    functions: dict[str, dict[str, Any]] = field(default_factory=dict)  # the functions that the answer may call
    required: bool = False
    parallel: bool = True

    @property
    def has_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())


def read_tools(options: Options) -> ToolUse:
    given, choice = json.loads(options.tools or "[]"), options.tool_choice or "auto"
    if len(given) > MAX_TOOLS:
        raise InvalidRequest(f"tools has {len(given)} functions; send at most {MAX_TOOLS}.", param="tools")
    check_values(given, "tools", MAX_SCHEMA_DEPTH)
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(given)]
    functions: dict[str, dict[str, Any]] = {}
    for function in (tool["function"] for tool in tools):
        if functions.setdefault(function["name"], function) is not function:
            raise InvalidRequest(f"tools has {brief(function['name'])} twice. Rename one.", param="tools")
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse()  # A model that was shown the tools would write calls as text.
    if not tools:
        raise InvalidRequest(f"tool_choice is {brief(choice)}, but there are no tools. Send some.", param="tool_choice")
    if choice in ("auto", "required"):
        return ToolUse(tools, functions, choice == "required", options.parallel_tool_calls)
    named = json.loads(choice)
    if named.get("type") != "allowed_tools":
        return ToolUse(tools, _chosen([named], functions), required=True, parallel=False)
    allowed = named.get("allowed_tools", named)
    mode, listed = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
    if mode not in ("auto", "required") or not isinstance(listed, list) or not listed:
        raise InvalidRequest(
            f"tool_choice allows {brief(allowed)}, but must have a mode of auto or required, and a list of tools.",
            param="tool_choice",
        )
    return ToolUse(tools, _chosen(listed, functions), mode == "required", options.parallel_tool_calls)


def _tool(tool: Any, where: str) -> dict[str, Any]:
    """A function may also be given bare, without the object around it."""
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise UnsupportedOption(f"{where} has the type {brief(tool['type'])}, but must be a function.", param="tools")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"{where} is {brief(tool)}, but must be an object such as {_EXAMPLE}.", param="tools")
    if not _NAME.fullmatch(function["name"]):
        raise InvalidRequest(
            f"{where} is named {brief(function['name'])}, but a name has 1 to 128 letters, digits and _ . : / -.",
            param="tools",
        )
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    beside = [key for key in _FIELDS if "function" in tool and tool.get(key) not in (None, function.get(key))]
    if beside:
        raise InvalidRequest(f"{where} has {beside[0]} beside its function. Move it inside.", param="tools")
    if foreign := [key for key in _OTHER_APIS_SCHEMAS if key in tool | function and "parameters" not in function]:
        raise InvalidRequest(f"{where} has {foreign[0]}. Send it as the function's parameters.", param="tools")
    for key, (kind, meaning) in _FIELDS.items():
        if not isinstance(function.get(key, kind()), kind):
            raise InvalidRequest(f"{where} has {key} {brief(function[key])}, which must be {meaning}.", param="tools")
    # A template writes the keys in the order that they came in.
    return (tool if "function" in tool else {}) | {"type": "function", "function": function}


def _chosen(choices: list[Any], functions: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    chosen = {}
    for choice in choices:
        function = choice.get("function", choice) if isinstance(choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in functions:
            raise InvalidRequest(
                f"tool_choice names {brief(name or choice)}, which is not among the tools. "
                f"Name one of {brief(list(functions))}.",
                param="tool_choice",
            )
        chosen[name] = functions[name]
    return chosen
