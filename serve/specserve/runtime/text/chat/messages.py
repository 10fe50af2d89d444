"""Checks chat messages, and normalizes the many shapes in which clients send them."""

import json
from typing import Any

from ...api.errors import InvalidRequest, brief
from ...api.limits import MESSAGES_LIMIT, count_marks, without_escaped_quotes

Message = dict[str, Any]

MAX_MESSAGES = 10_000
MAX_DEPTH = 32
MAX_DIGITS = 2**21  # This counts all whole numbers. Writing a long one takes quadratic time, and holds the GIL.

_BITS_PER_DIGIT = 3.33
_ROLES = {"developer": "system", "function": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type


def check_messages(messages: object) -> list[Message]:
    """Return the messages with content that came as text parts joined into one string."""
    return [message | {"content": text_of(message)} for message in read_messages(messages)]


def read_messages(messages: object) -> list[Message]:
    """Afterwards, content is a string or text parts, and a call's arguments are an object if they parse as one."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(
            f"messages is {brief(messages)}, but must be a list of 1 to {MAX_MESSAGES} objects "
            'such as {"role": "user", "content": "Hello"}.',
            param="messages",
        )
    check_values(messages, "messages")
    read = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    _read_arguments([call["function"] for message in read for call in message.get("tool_calls", ())])
    _link_results(read)
    return read


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def check_values(value: object, name: str, max_depth: int = MAX_DEPTH) -> None:
    """Refuse JSON data that a template or a tokenizer would fail on."""
    level, bits = [value], 0
    for _ in range(max_depth + 1):
        bits += sum([item.bit_length() for item in level if type(item) is int])
        if bits > MAX_DIGITS * _BITS_PER_DIGIT:
            raise InvalidRequest(f"{name} holds numbers of over {MAX_DIGITS} digits in all. Send fewer.", param=name)
        try:
            "".join([item for item in level if isinstance(item, str)]).encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"{name} holds a lone surrogate, which is not valid Unicode.", param=name) from error
        inner = [item for each in level if isinstance(each, (list, dict)) for item in each]
        if not (level := inner + [item for each in level if isinstance(each, dict) for item in each.values()]):
            return
    raise InvalidRequest(f"{name} is nested more than {max_depth} levels deep. Flatten it.", param=name)


def _message(given: object, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str) or not given["role"]:
        raise InvalidRequest(f'{where} is {brief(given)}, but must be an object with a "role" string.', param=where)
    # Clients send back whole replies, whose empty fields a template would take for tool calls.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    role = message["role"] = _ROLES.get(given["role"], given["role"])
    if "function_call" in message:
        message.setdefault("tool_calls", [{"function": message.pop("function_call")}])
    if "tool_calls" in message:
        calls = message["tool_calls"] if isinstance(message["tool_calls"], list) else [None]
        message["tool_calls"] = [_call(call, f"{where}.tool_calls", index) for index, call in enumerate(calls)]
    if reasoning := next((message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)), ""):
        message["reasoning_content"] = reasoning
    may_be_empty = role in ("assistant", "tool") or "tool_calls" in message or given.get("content") == []
    if "audio" in message and "content" not in message:
        raise InvalidRequest(f"{where} is audio, which is not supported. Send its transcript as content.", param=where)
    content = message.get("content", message.get("refusal", "") if may_be_empty else None)
    return message | {"content": _content(content, f"{where}.content")}


def _content(content: Any, where: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [None]
    texts = [part.get(_TEXT_KEYS.get(str(part.get("type")))) if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(f"{where} is {brief(content)}, but must be a string or a list of text parts.", param=where)
    return [{"type": "text", "text": str(text)} for text in texts]


def _call(call: Any, where: str, index: int) -> dict[str, Any]:
    function = call.get("function") or call.get("custom") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequest(
            f"{where} holds {brief(call)}, but must be a list of objects such as "
            '{"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}.',
            param=where,
        )
    arguments = {"input": function.get("input")} if call.get("custom") else function.get("arguments") or {}
    identity = str(call.get("id") or f"{where}[{index}]")
    return {"id": identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_arguments(functions: list[dict[str, Any]]) -> None:
    """Arguments that came as text were one value when `messages` was measured, so they are measured together here."""
    texts = [_closed(each["arguments"].encode()) for each in functions if isinstance(each["arguments"], str)]
    if excess := MESSAGES_LIMIT.excess(b",".join(texts)):
        raise InvalidRequest(
            f"messages has tool calls whose arguments hold {excess} in all. Leave out the oldest calls.",
            param="messages",
        )
    for function in functions:
        function["arguments"] = _arguments(function["arguments"])


def _closed(data: bytes) -> bytes:
    """Close any string that is left open, or else the next call's arguments would be counted as part of it."""
    data = without_escaped_quotes(data)
    return data + b' "' * (count_marks(data, b'"') % 2)


def _arguments(given: Any) -> dict[str, Any] | str:
    if not isinstance(given, str):
        return given if isinstance(given, dict) else json.dumps(given, ensure_ascii=False)
    digits = 0

    def whole(text: str) -> int:
        """Between two calls of this function, the parser lets other threads run."""
        nonlocal digits
        if (digits := digits + len(text)) > MAX_DIGITS:
            raise ValueError("too many digits")
        return int(text)

    try:
        check_values(parsed := json.loads(given, parse_int=whole), "arguments")
    except (ValueError, RecursionError, InvalidRequest):  # A model may have written them badly, or been cut short.
        return given
    return parsed if isinstance(parsed, dict) else given


def _link_results(messages: list[Message]) -> None:
    """Some templates know a result by its call's id, and others by its function's name, so each gets both."""
    calls: dict[str, str] = {}  # the function's name by call id, for the latest calls that have no result yet
    for message in messages:
        if "tool_calls" in message:
            calls = {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif message["role"] == "tool" and (calls or "tool_call_id" in message):
            identity = message["tool_call_id"] = str(message.get("tool_call_id") or next(iter(calls), ""))
            if identity in calls:
                message.setdefault("name", calls.pop(identity))
