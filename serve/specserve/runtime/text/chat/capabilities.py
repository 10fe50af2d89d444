"""Finds out what a chat template can take, and fits a conversation to it, so that nothing is lost or garbled."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ...api.errors import InvalidRequest
from ..formats import CHANNELS, TOOL_FORMATS, ToolFormat
from .messages import Message, text_of
from .template import ChatTemplate

_ID = "probe1234"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "SEEN_TOOL", "parameters": _SCHEMA}}]
_PARTS = [{"type": "text", "text": "SEEN_ONE"}, {"type": "text", "text": "SEEN_TWO"}]
_BLANK = " "  # This fills a turn that only keeps the roles alternating. Some templates refuse an empty one.
_INSTRUCTIONS = """You have access to the following functions:
<tools>{tools}</tools>

To call a function, answer in exactly this format, with no other text:
{example}

Once a function has returned its result, or if no function is needed, answer the user in plain words."""


@dataclass(frozen=True)
class Capabilities:
    """Templates do not declare what they can take, so each is tried on a few small conversations."""

    text_roles: frozenset[str]  # the roles whose content may be a string
    part_roles: frozenset[str]  # the roles whose content may be a list of parts
    shows_tools: bool
    needs_tools: bool  # It fails unless `tools` is a list, even if an empty one.
    takes_object_arguments: bool
    takes_text_arguments: bool
    knows_results: bool  # It has a role for the results of calls.
    has_one_system: bool  # It would silently lose one of two system messages.
    sample: str  # its rendering of a conversation with a call

    @property
    def shows_calls(self) -> bool:
        return self.takes_object_arguments or self.takes_text_arguments


def find_capabilities(template: ChatTemplate, variables: Mapping[str, Any]) -> Capabilities:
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
    return Capabilities(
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


def fitted(messages: list[Message], capabilities: Capabilities, calls: ToolFormat | None) -> list[Message]:
    """Rewrite the system messages, calls and results that the template could not show as they are."""
    if calls and calls.between is None and capabilities.shows_calls:
        messages = _one_call_at_a_time(messages)
    if capabilities.has_one_system:
        messages = _with_one_system_message(messages)
    messages = [_with_calls_fitted(message, capabilities, calls) for message in messages]
    if calls and not (capabilities.shows_calls or capabilities.knows_results):
        messages = _with_results_as_turns(messages)
    return messages


def with_tools_described(messages: list[Message], tools: list[Any], calls: ToolFormat) -> list[Message]:
    """Describe the tools in the system message, for a template that has no place for them."""
    example = calls.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_schema_requested(messages: list[Message], schema: str) -> list[Message]:
    """Our instructions ask for plain words after a result. Where a schema forbids those, the model would call again."""
    request = f"{text_of(messages[-1])}\nNow give your answer as JSON that fits this schema: {schema}"
    return [*messages[:-1], messages[-1] | {"content": request}]


def with_content_fitted(message: Message, capabilities: Capabilities) -> Message:
    role, content = message["role"], message["content"]
    if role not in capabilities.part_roles:
        return message | {"content": text_of(message)}
    if isinstance(content, str) and role not in capabilities.text_roles:
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def without_system_role(messages: list[Message]) -> list[Message]:
    has_system = any(message["role"] == "system" for message in messages)
    return [*_in_alternating_turns(messages)][-1] if has_system else messages


def simpler_versions(messages: list[Message]) -> Iterator[list[Message]]:
    """Rearrange a conversation that a template has refused. The versions with the fewest changes come first."""
    yield from _in_alternating_turns(messages)
    written = [_with_calls_written(message, TOOL_FORMATS["hermes"]) for message in messages]
    yield from _in_alternating_turns(_with_results_as_turns(written))  # for a template without tools


def _in_alternating_turns(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield one version with the system message on its own, and one where it begins the user's message."""
    messages = _with_one_system_message(messages)
    system, turns = (messages[:1], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
    opening = [{"role": "user", "content": _BLANK}] if not turns or turns[0]["role"] == "assistant" else []
    yield system + _alternating(opening + turns)
    if system:
        yield _alternating([system[0] | {"role": "user"}, *turns])


def _with_calls_fitted(message: Message, capabilities: Capabilities, calls: ToolFormat | None) -> Message:
    message, made = dict(message), message.get("tool_calls", [])
    if calls and made and not capabilities.shows_calls:
        return _with_calls_written(message, calls)
    if made:
        message["tool_calls"] = [
            call | {"id": _id(call["id"], calls), "function": _function(call["function"], capabilities)}
            for call in made
        ]
    if "tool_call_id" in message:
        message["tool_call_id"] = _id(str(message["tool_call_id"]), calls)
    if calls and calls.name == CHANNELS:  # gpt-oss calls reasoning `thinking`, and treats a call's text as reasoning.
        message.pop("thinking", None)
        if "reasoning_content" in message and not (made and text_of(message)):
            message["thinking"] = message["reasoning_content"]
    return message


def _with_calls_written(message: Message, calls: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    written = calls.write(call["function"] for call in message.pop("tool_calls"))
    return message | {"content": "\n".join(filter(None, (text_of(message), written)))}


def _function(function: dict[str, Any], capabilities: Capabilities) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str) and not capabilities.takes_text_arguments:
        return function | {"arguments": {"arguments": arguments}}
    if isinstance(arguments, dict) and capabilities.takes_text_arguments and not capabilities.takes_object_arguments:
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    return function


def _id(given: str, calls: ToolFormat | None) -> str:
    if calls and calls.has_short_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Give each of several calls a turn of its own, followed by its result."""
    turns: list[list[Message]] = []
    waiting: dict[str, list[Message]] = {}  # the turn of each call that has no result yet, by the call's id
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            firsts = [message, *[{"role": message["role"], "content": ""}] * (len(calls) - 1)]
            turns += [[first | {"tool_calls": [call]}] for first, call in zip(firsts, calls, strict=True)]
            waiting = {turn[0]["tool_calls"][0]["id"]: turn for turn in turns[-len(calls) :]}
        elif message["role"] == "tool" and message.get("tool_call_id") in waiting:
            waiting.pop(message["tool_call_id"]).append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _with_results_as_turns(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{text_of(message)}\n</tool_response>" for message in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += group
    return turns


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    system = _merged([message for message in messages if message["role"] == "system"])
    return [system, *(message for message in messages if message["role"] != "system")]


def _alternating(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": _BLANK})
        run = list(group)
        turns += run if role == "tool" else [_merged(run)]
    return turns


def _merged(messages: list[Message]) -> Message:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    merged = messages[-1] | {"content": "\n\n".join(filter(None, map(text_of, messages)))}
    return merged | {"tool_calls": calls} if calls else merged
