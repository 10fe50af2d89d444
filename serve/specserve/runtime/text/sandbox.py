"""Jinja's sandbox, with a bound on the work of rendering one request.

A template is a program. Some published ones read all earlier messages for each message, and some indent JSON, which
makes a deep schema hundreds of times as long.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType
from typing import Any, TypeVar

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ..api.errors import ContextLengthExceeded, InvalidRequest

T = TypeVar("T")

MAX_RENDER_SECONDS = 2.0  # of CPU time
BUDGET = "the budget"  # the variable that holds it. No template can spell this name.

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Budget:
    """For one request on one thread. All attempts to render the request share its time."""

    def __init__(self, characters: int = sys.maxsize) -> None:
        self.characters = characters  # in any one text
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_look = time.monotonic() + MAX_RENDER_SECONDS

    def timed(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if time.monotonic() >= self._next_look:  # This clock is far cheaper to read, and never runs slower.
                self._look()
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

    def _look(self) -> None:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise InvalidRequest(
                f"The chat template takes more than {MAX_RENDER_SECONDS:g} s to render this request. "
                "Send fewer messages or tools.",
                param="messages",
            )
        self._next_look = time.monotonic() + left


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's checks take most of a template's time, so the commonest steps that they always allow go around them."""

    intercepted_binops = frozenset("*")

    def timed_template(self, source: str) -> Template:
        """Each turn of its loops checks the `Budget` that it is given as the variable `BUDGET`."""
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
        """A request's variable may say how often to repeat a text."""
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, (str, list)) and isinstance(times, int):
                context[BUDGET].check_length(len(repeated) * times)
        return super().call_binop(context, operator, left, right)


@pass_context
def _timed(context: Context, items: Iterable[T]) -> Iterable[T]:
    budget: Budget = context[BUDGET]
    return budget.timed(items)
