"""A parser's input, which is text that is still arriving, and its output, which is the parts of an answer."""

import re
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ...api.results import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
_IN_STRING = re.compile(r'["\\]')


class Reader:
    """Its methods yield while they need more text, so call them with `yield from`."""

    def __init__(self) -> None:
        self.unread = ""
        self.closed = False  # No more text will come.
        self.record: list[str] | None = None  # While this is a list, all that is read is added to it.

    def peek(self) -> Reading[str]:
        """Return the next character without reading it, or "" at the end."""
        while not (self.unread or self.closed):
            yield
        return self.unread[:1]

    def sees(self, *literals: str) -> Reading[str]:
        """Return the first of the literals that comes next, without reading it. Return "" if none does."""
        for literal in filter(None, literals):
            while len(self.unread) < len(literal) and literal.startswith(self.unread) and not self.closed:
                yield
            if self.unread.startswith(literal):
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
        """Like `sees`, but read the literal too."""
        return self._read(len((yield from self.sees(*literals))))

    def spaces(self) -> Reading[str]:
        found = []
        while (yield from self.peek()).isspace():
            found.append(self._read(len(self.unread) - len(self.unread.lstrip())))
        return "".join(found)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Pass text on, up to the first of the markers or the end. Return that marker, which is left unread."""
        while True:
            hits = [(index, marker) for marker in markers if (index := self.unread.find(marker)) >= 0]
            if hits or self.closed:
                index, found = min(hits, default=(len(self.unread), ""))
                sink(self._read(index))
                return found
            sink(self._read(min((start_of_partial(self.unread, each) for each in markers), default=len(self.unread))))
            yield

    def json_value(self, sink: Sink, enders: Sequence[str], depth: int = 0) -> Reading[bool]:
        """Pass on the string, object or list that comes next, or the rest of one that is open to this depth.

        Return False if the text ends first, or one of the `enders` comes first.
        """
        in_string = False
        while (yield from self.peek()):
            if not in_string and (yield from self.sees(*enders)):
                return False
            character = self._read(1)
            sink(character)
            if character == "\\" and in_string:
                sink(self._read(len((yield from self.peek()))))
            elif character == '"':
                in_string = not in_string
            elif not in_string:
                depth += (character in "{[") - (character in "}]")
            if not (depth or in_string):
                return True
            if in_string:  # Most of a long value is strings, which are passed on in runs.
                found = _IN_STRING.search(self.unread)
                sink(self._read(found.start() if found else len(self.unread)))
        return False

    def _read(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(text)
        return text


def start_of_partial(text: str, marker: str, earliest: int = 0) -> int:
    """Find where the text ends with the start of `marker`. If it does not, return the text's length."""
    start = text.find(marker[0], max(earliest, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


@dataclass
class Piece:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Parts:
    """Collects what a parser finds, until it is taken for a chunk.

    Whitespace around reasoning and calls is only layout, so it is held back until more text follows it.
    """

    def __init__(self, spellings: Mapping[int, str], expects_calls: bool, short_ids: bool) -> None:
        """`spellings` is a table for `str.translate`. It turns the marks of control tokens back into text."""
        self.calls = 0
        self._spellings, self._expects_calls, self._short_ids = spellings, expects_calls, short_ids
        self._piece, self._call = Piece(), ToolCall("", "", "")
        self._has_reasoning = self._has_text = self._follows_call = False
        self._reasoning_space, self._text_space = list[str](), list[str]()

    def take(self) -> Piece:
        piece, self._piece = self._piece, Piece()
        return piece

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def reasoning(self, text: str) -> None:
        text = self.spelled(text)
        if body := _without_last_space(text if self._has_reasoning else text.lstrip(), self._reasoning_space):
            self._piece.reasoning += body
            self._has_reasoning = True

    def text(self, text: str) -> None:
        text = self.spelled(text)
        if body := _without_last_space(text, self._text_space) if self._expects_calls else text:
            self._piece.text += body.lstrip() if self._follows_call and not self._has_text else body
            self._has_text, self._follows_call = True, False

    def start_call(self, name: str) -> None:
        identity = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
        self._call = ToolCall(identity, name, "", self.calls)
        self._piece.tool_calls.append(self._call)
        self._text_space, self._follows_call = [], True
        self.calls += 1

    def arguments(self, text: str) -> None:
        calls = self._piece.tool_calls
        if text := self.spelled(text):
            before = calls.pop().arguments if calls else ""
            calls.append(replace(self._call, arguments=before + text))

    def finish(self) -> None:
        if not self._follows_call:
            self._piece.text += "".join(self._text_space)
        self._text_space = []


def _without_last_space(text: str, held: list[str]) -> str:
    """Hold back the space that ends the text. What was held is not read again until more than space follows it."""
    if not (body := text.rstrip()):
        held.append(text)
        return ""
    before = "".join(held)
    held[:] = [text[len(body) :]]
    return before + body
