"""Reads the messages of `chat`: with an editor on a terminal, and line by line from a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..progress import say


def questions(commands: Sequence[str], history: Path | None) -> Iterator[str]:
    """Each message, until the input ends. Ctrl-C drops the one that is being typed."""
    read: Callable[[], str] = _continued_line
    if sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty()):
        from .chat_editor import Editor

        read = Editor(commands, history).read
    while True:
        try:
            text = read()
        except KeyboardInterrupt:
            say("")
            continue
        except EOFError:
            return
        yield text.removeprefix("\ufeff").strip()


def _continued_line() -> str:
    lines = [input("> " * sys.stdin.isatty())]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], input(". " * sys.stdin.isatty())]
    return "\n".join(lines)
