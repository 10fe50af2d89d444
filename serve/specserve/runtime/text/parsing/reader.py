"""Reads a text that is still arriving. A method yields while it needs more, and is called with `yield from`."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ..stop import start_of_partial

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_IN_STRING = re.compile(r'["\\]')


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.closed = False  # No more text will come.
        self.record: list[str] | None = None  # While this is a list, all that is read is added to it.

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not (self.unread or self.closed):
            yield
        return self.unread[:1]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of these that comes next, or nothing."""
        for literal in filter(None, literals):
            while len(self.unread) < len(literal) and literal.startswith(self.unread) and not self.closed:
                yield
            if self.unread.startswith(literal):
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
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

        Return False if the end or an ender cuts it short.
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
