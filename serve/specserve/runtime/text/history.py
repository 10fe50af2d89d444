"""Fits a conversation to one chat template, so that the template neither loses nor garbles any of it."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .formats import CHANNELS, TOOL_FORMATS, ToolFormat
from .messages import Message, text_of
from .traits import Traits

_BLANK = " "  # for a turn that only keeps the order. Some templates refuse an empty one.
_INSTRUCTIONS = """You have access to the following functions:
<tools>{tools}</tools>

To call a function, answer in exactly this format, with no other text:
{example}

Once a function has returned its result, or if no function is needed, answer the user in plain words."""


def fitted(messages: list[Message], traits: Traits, calls: ToolFormat | None) -> list[Message]:
    if calls and calls.between is None and traits.shows_calls:
        messages = _one_call_at_a_time(messages)
    if traits.has_one_system:
        messages = _with_one_system_message(messages)
    messages = [_with_calls_fitted(message, traits, calls) for message in messages]
    if calls and not (traits.shows_calls or traits.knows_results):
        messages = _with_results_as_turns(messages)
    return messages


def with_tools_described(messages: list[Message], tools: list[Any], calls: ToolFormat) -> list[Message]:
    """For a template that has no place for tools."""
    example = calls.write([{"name": "function_name", "arguments": {"argument_name": "value"}}])
    text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_schema_requested(messages: list[Message], schema: str) -> list[Message]:
    """Our instructions ask for plain words after a result. Where a schema forbids those, the model would call again."""
    request = f"{text_of(messages[-1])}\nNow give your answer as JSON that fits this schema: {schema}"
    return [*messages[:-1], messages[-1] | {"content": request}]


def with_content_fitted(message: Message, traits: Traits) -> Message:
    role, content = message["role"], message["content"]
    if role not in traits.part_roles:
        return message | {"content": text_of(message)}
    if isinstance(content, str) and role not in traits.text_roles:
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def without_system_role(messages: list[Message]) -> list[Message]:
    has_system = any(message["role"] == "system" for message in messages)
    return [*_in_alternating_turns(messages)][-1] if has_system else messages


def plainer_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation for a template that refused it, with as little changed as possible first."""
    yield from _in_alternating_turns(messages)
    written = [_with_calls_written(message, TOOL_FORMATS["hermes"]) for message in messages]
    yield from _in_alternating_turns(_with_results_as_turns(written))  # for one that knows nothing of tools


def _in_alternating_turns(messages: list[Message]) -> Iterator[list[Message]]:
    """With the system message on its own, and then as the start of the user's."""
    messages = _with_one_system_message(messages)
    system, turns = (messages[:1], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
    opening = [{"role": "user", "content": _BLANK}] if not turns or turns[0]["role"] == "assistant" else []
    yield system + _alternating(opening + turns)
    if system:
        yield _alternating([system[0] | {"role": "user"}, *turns])


def _with_calls_fitted(message: Message, traits: Traits, calls: ToolFormat | None) -> Message:
    message, made = dict(message), message.get("tool_calls", [])
    if calls and made and not traits.shows_calls:
        return _with_calls_written(message, calls)
    if made:
        message["tool_calls"] = [
            call | {"id": _id(call["id"], calls), "function": _function(call["function"], traits)} for call in made
        ]
    if "tool_call_id" in message:
        message["tool_call_id"] = _id(str(message["tool_call_id"]), calls)
    if calls and calls.name == CHANNELS:  # Its template has another name for reasoning, and takes a call's text for it.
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


def _function(function: dict[str, Any], traits: Traits) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str) and not traits.takes_text_arguments:
        return function | {"arguments": {"arguments": arguments}}
    if isinstance(arguments, dict) and traits.takes_text_arguments and not traits.takes_object_arguments:
        return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    return function


def _id(given: str, calls: ToolFormat | None) -> str:
    if calls and calls.has_short_ids and not re.fullmatch("[A-Za-z0-9]{9}", given):
        return hashlib.sha256(given.encode()).hexdigest()[:9]
    return given


def _one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Give each of several calls a turn of its own, followed by its result."""
    turns: list[list[Message]] = []
    waiting: dict[str, list[Message]] = {}  # by a call's id, its turn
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
