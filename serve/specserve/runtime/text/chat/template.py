"""Renders a checkpoint's chat template in Jinja's sandbox, with a bound on the work for each request."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn, TypeVar

from jinja2 import Template, TemplateError, meta, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ...api.errors import ContextLengthExceeded, InvalidRequest
from .messages import Message

T = TypeVar("T")
Clock = Callable[[], datetime]

MAX_RENDER_SECONDS = 2.0  # of CPU time
_BUDGET = "the budget"  # This variable holds the `Budget`. Because of the space, no template can name it.

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Budget:
    """Bounds the work of rendering one request, over all attempts. Only one thread may use it.

    A template is a program. Some published ones read all earlier messages for each message, and some indent JSON, which
    makes a deep schema hundreds of times as long.
    """

    def __init__(self, characters: int = sys.maxsize) -> None:
        self.characters = characters  # the most that any one text may have
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = time.monotonic() + MAX_RENDER_SECONDS

    def timed(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if time.monotonic() >= self._next_check:  # This clock is far cheaper to read, and never runs slower.
                self._check_time()
            yield item

    def join(self, pieces: Iterable[str]) -> str:
        kept, length = [], 0
        for piece in self.timed(pieces):
            self.check_length(length := length + len(piece))
            kept.append(piece)
        return "".join(kept)

    def check_length(self, length: int) -> None:
        if length > self.characters:
            raise ContextLengthExceeded(
                f"The chat template makes more than {self.characters} characters of the messages, tools and "
                "variables, which cannot fit this server's context. Shorten them.",
                param="messages",
            )

    def _check_time(self) -> None:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise InvalidRequest(
                f"The chat template takes more than {MAX_RENDER_SECONDS:g} s to render this request. "
                "Send fewer messages or tools.",
                param="messages",
            )
        self._next_check = time.monotonic() + left


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks take most of a template's time, so this skips them for common steps that they always allow."""

    intercepted_binops = frozenset("*")

    def timed_template(self, source: str) -> Template:
        """Compile a template that checks its `Budget` in every iteration of a loop."""
        self.filters["_timed"] = _timed
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno, environment=self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if (kind := type(obj)) is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute == "get":
                return obj.get
        elif kind in (Namespace, LoopContext) and attribute[0] != "_" and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and kwargs.keys() <= {"_loop_vars", "_block_vars"}:
            return function(*args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Check the length of a repeated text first, since a request's variable may set the count."""
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, (str, list)) and isinstance(times, int):
                context[_BUDGET].check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


@pass_context
def _timed(context: Context, items: Iterable[T]) -> Iterable[T]:
    budget: Budget = context[_BUDGET]
    return budget.timed(items)


class TemplateRefusal(InvalidRequest):
    """The template refused a conversation, but may accept it once it has been rearranged."""


class ChatTemplate:
    """A template in the Jinja dialect that transformers defines for them."""

    def __init__(self, source: str, special_tokens: dict[str, str], now: Clock = datetime.now) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: now().strftime(pattern))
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
                self._template.generate({**usual, **(variables or {}), "messages": messages, _BUDGET: budget})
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
    encoder, budget = json.JSONEncoder(ensure_ascii=ensure_ascii, **options), context[_BUDGET]
    if encoder.indent is None:
        return encoder.encode(value)
    budget.check_length(encoder.indent if isinstance(encoder.indent, int) else 0)
    return str(budget.join(encoder.iterencode(value)))


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
