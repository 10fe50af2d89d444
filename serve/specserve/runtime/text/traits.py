"""What a chat template can take. Templates do not say, so each is tried on a few small conversations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..api.errors import InvalidRequest
from .chat import ChatTemplate
from .messages import Message

_ID = "probe1234"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "SEEN_TOOL", "parameters": _SCHEMA}}]
_PARTS = [{"type": "text", "text": "SEEN_ONE"}, {"type": "text", "text": "SEEN_TWO"}]


@dataclass(frozen=True)
class Traits:
    text_roles: frozenset[str]  # whose content may be a string
    part_roles: frozenset[str]  # whose content may be a list of parts
    shows_tools: bool
    needs_tools: bool  # It fails unless they are a list, if only an empty one.
    takes_object_arguments: bool
    takes_text_arguments: bool
    knows_results: bool
    has_one_system: bool  # It would silently lose one of two system messages.
    sample: str  # its rendering of a conversation with a call

    @property
    def shows_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments


def find_traits(template: ChatTemplate, variables: Mapping[str, Any]) -> Traits:
    def render(messages: list[Message], tools: list[Any] | None = None) -> str:
        try:
            return template.render(messages, {**variables, "tools": tools})
        except InvalidRequest:
            return ""

    def with_content(role: str, content: Any) -> str:
        """A template for requests with tools may fail without any."""
        messages = {
            "system": [_turn(role, content), _turn("user")],
            "user": [_turn(role, content)],
            "assistant": [_turn("user"), _turn(role, content), _turn("user")],
            "tool": _with_call({"key": "value"}, content),
        }[role]
        return render(messages) or render(messages, _TOOLS)

    roles = "system", "user", "assistant", "tool"
    sample, with_text = (render(_with_call(each), _TOOLS) for each in ({"key": "SEEN"}, '{"key": "SEEN"}'))
    later = render([_turn("system", "SEEN_ONE"), _turn("user"), _turn("system", "SEEN_TWO"), _turn("user")])
    return Traits(
        text_roles=frozenset(role for role in roles if "SEEN" in with_content(role, "SEEN")),
        # A template that only prints the list shows its keys too.
        part_roles=frozenset(role for role in roles if re.search(r"SEEN_ONE\s*SEEN_TWO", with_content(role, _PARTS))),
        shows_tools="SEEN_TOOL" in render([_turn("user")], _TOOLS),
        needs_tools=not render([_turn("user")]) and bool(render([_turn("user")], [])),
        takes_object_arguments=bool(re.search(r"SEEN(?!_TOOL)", sample)) and "{'key': 'SEEN'}" not in sample,
        takes_text_arguments='{"key": "SEEN"}' in with_text,
        knows_results=bool(re.search(r"""["']tool["']""", template.source)),
        has_one_system=bool(later) and not ("SEEN_ONE" in later and "SEEN_TWO" in later),
        sample=sample,
    )


def _turn(role: str, content: Any = "Hi") -> Message:
    return {"role": role, "content": content}


def _with_call(arguments: Any, result: Any = "Done") -> list[Message]:
    call = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    answer = _turn("tool", result) | {"tool_call_id": _ID, "name": "probe"}
    return [_turn("user"), _turn("assistant", "") | {"tool_calls": [call]}, answer]
