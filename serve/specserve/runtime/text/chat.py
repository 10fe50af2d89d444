"""Chat messages: checking them, and rendering a checkpoint's chat template."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InvalidRequest, brief

Message = dict[str, Any]

MAX_MESSAGES = 10_000
MAX_DEPTH = 32


class ChatTemplate:
    """A template in the Jinja dialect that transformers defines for them."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
        )
        self._template = environment.from_string(source)

    def render(self, messages: list[Message]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InvalidRequest(f"messages: the model's chat template refused them: {error}") from error


def check_messages(messages: object) -> list[Message]:
    """Return the messages with content that came as text parts joined into one string."""
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(
            f"messages is {brief(messages)}, but must be a list of 1 to {MAX_MESSAGES} objects "
            'such as {"role": "user", "content": "Hello"}.'
        )
    _check_values(messages, depth=0)
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked(message: object, where: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequest(f'{where} is {brief(message)}, but must be an object with a "role" string.')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequest(f"{where}.content is {brief(content)}, but must be a string or a list of text parts.")
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _check_values(value: object, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"messages is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, (list, dict)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest("messages holds a lone surrogate, which is not valid Unicode.") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML characters, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
