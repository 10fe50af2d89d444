"""Renders a checkpoint's chat template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..api.errors import InvalidRequest
from .messages import Message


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
        self.source = source
        self._template = environment.from_string(source)

    def render(self, messages: list[Message], variables: Mapping[str, Any] | None = None) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**usual, **(variables or {}), "messages": messages})
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InvalidRequest(
                f"messages: the model's chat template refused them: {error}", param="messages"
            ) from error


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
