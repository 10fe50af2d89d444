"""The fields that offer functions to the model. The server checks the functions themselves."""

from typing import Any

from ..runtime.text.tools import MAX_TOOLS
from .errors import ApiError
from .fields import Json, listed, present, screened, unsupported
from .settings import Settings

TOOL_FIELDS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})
LEGACY_TOOL_FIELDS = frozenset({"functions", "function_call"})
NO_CALL_NEEDED = ("none", "auto")


def set_tools(settings: Settings, given: Json) -> None:
    """From the fields of a chat completion."""
    tools = offered(given.get("tools", []), "tools")
    for index, tool in enumerate(tools):
        check_is_function(tool, f"tools[{index}]")
    if tools:
        settings.options |= {name: given[name] for name in TOOL_FIELDS if name in given}
    else:
        _check_no_call_needed(given, "tool_choice", "tools")


def set_legacy_tools(settings: Settings, given: Json) -> bool:
    """Return whether the request has `functions`, and so expects at most one call, as `function_call`."""
    functions = offered(given.get("functions", []), "functions")
    if not functions:
        _check_no_call_needed(given, "function_call", "functions")
        return False
    if "tools" in settings.options:
        raise ApiError(400, "functions and tools are both set. Send only tools.", "functions")
    settings.set("tools", [{"type": "function", "function": function} for function in functions], "functions")
    settings.names |= {f"tools[{index}].function": f"functions[{index}]" for index in range(len(functions))}
    settings.set("parallel_tool_calls", False, "functions")
    if (choice := given.get("function_call", "auto")) not in NO_CALL_NEEDED:
        choice = {"type": "function", "function": screened(choice, ["name"], where="function_call")}
    settings.set("tool_choice", choice, "function_call")
    return True


def offered(value: object, where: str) -> list[Any]:
    """The server would refuse too many as well, but only after each had been rewritten here."""
    tools = listed(value, where)
    if len(tools) > MAX_TOOLS:
        raise ApiError(400, f"{where} has {len(tools)} functions; send at most {MAX_TOOLS}.", where)
    return tools


def check_is_function(tool: object, where: str) -> None:
    if (kind := present(tool, where).get("type", "function")) != "function":
        raise unsupported(f"{where}.type", kind, "Offer only tools of the type function, which the caller runs.")


def _check_no_call_needed(given: Json, name: str, needs: str) -> None:
    if given.get(name, "auto") not in NO_CALL_NEEDED:
        raise ApiError(400, f"{name} asks for a call, but there are no {needs}. Send some, or leave it out.", name)
