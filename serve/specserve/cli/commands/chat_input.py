"""Reads the messages of `chat`: with an editor on a terminal, and line by line from a pipe."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ..progress import say
from ..text_files import lines_of


def questions(commands: Sequence[str], history: Path | None) -> Iterator[str]:
    """Each message, until the input ends. Ctrl-C drops the one that is being typed."""
    line = input if sys.stdin.isatty() else partial(_piped_line, lines_of(sys.stdin.buffer, "standard input"))
    read: Callable[[], str] = partial(_continued_line, line)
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
        yield text.strip()


def _continued_line(line: Callable[[str], str]) -> str:
    lines = [line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], line(". ")]
    return "\n".join(lines)


def _piped_line(lines: Iterator[str], _prompt: str) -> str:
    if (line := next(lines, None)) is None:
        raise EOFError
    return line
