"""Checks chat messages."""

from typing import Any

from ..api.errors import InvalidRequest, brief

Message = dict[str, Any]

MAX_MESSAGES = 10_000
MAX_DEPTH = 32


def check_messages(messages: object) -> list[Message]:
    """Return the messages with content that came as text parts joined into one string."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(
            f"messages is {brief(messages)}, but must be a list of 1 to {MAX_MESSAGES} objects "
            'such as {"role": "user", "content": "Hello"}.',
            param="messages",
        )
    _check_values(messages, depth=0)
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: object, where: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequest(f'{where} is {brief(message)}, but must be an object with a "role" string.', param=where)
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequest(
            f"{where}.content is {brief(content)}, but must be a string or a list of text parts.",
            param=f"{where}.content",
        )
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _check_values(value: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"messages is nested more than {MAX_DEPTH} levels deep. Flatten it.", param="messages")
    if isinstance(value, (list, dict)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                "messages holds a lone surrogate, which is not valid Unicode.", param="messages"
            ) from error
