"""Renders a checkpoint's chat template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context

from ..api.errors import InvalidRequest
from .messages import Message
from .sandbox import BUDGET, Budget, Sandbox


class TemplateRefusal(InvalidRequest):
    """The template may yet take the same conversation in another form."""


class ChatTemplate:
    """A template in the Jinja dialect that transformers defines for them."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern)
        )
        # The special tokens become globals only afterwards, since a variable may take the place of one.
        self.variables = meta.find_undeclared_variables(environment.parse(source))
        environment.globals.update(special_tokens)
        self.source = source
        self._template = environment.timed_template(source)

    def render(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None, budget: Budget | None = None
    ) -> str:
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        budget = budget or Budget()
        try:
            return budget.join(
                self._template.generate({**usual, **(variables or {}), "messages": messages, BUDGET: budget})
            )
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise TemplateRefusal(
                f"messages: the model's chat template refused them: {error}", param="messages"
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@pass_context
def _to_json(context: Context, value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML characters, which is not what models were trained on.
    encoder, budget = json.JSONEncoder(ensure_ascii=ensure_ascii, **options), context[BUDGET]
    if encoder.indent is None:
        return encoder.encode(value)
    budget.check_length(encoder.indent if isinstance(encoder.indent, int) else 0)
    return str(budget.join(encoder.iterencode(value)))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
