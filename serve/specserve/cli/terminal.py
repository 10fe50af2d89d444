"""Everything that a command prints goes through here, so that text from a user or a model cannot drive a terminal.

A control character is shown as JSON would escape it, so JSON that is shown this way still has the same value.
"""

import codecs
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ..runtime.api.files import writing_to

# The last two ranges reorder the text around them. The direction marks and joiners of ordinary text are not escaped.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_ESCAPE = "specserve.escape"


def visible(text: str) -> str:
    """The text with every control character escaped, apart from tabs and the ends of lines."""
    return _CONTROLS.sub(lambda match: _escaped(match[0]), text.replace("\r\n", "\n"))


def show(text: str = "", *, err: bool = False, nl: bool = True, **style: Any) -> None:
    """Print text for a person. It is escaped in a pipe or a log too, since those are read on terminals."""
    with printing():
        click.echo(click.style(visible(text), **style) if style else visible(text), nl=nl, err=err)


def show_in_colour(text: str, colour: str | None, *, err: bool = False) -> None:
    """Print in a colour that the user asked for, which is kept in a pipe too."""
    click.echo(click.style(visible(text), fg=colour), nl=False, err=err, color=True)


def output(data: str | Path, *, nl: bool = True) -> None:
    """Print what a program may read, such as an answer. A pipe or a file gets it unchanged."""
    if sys.stdout.isatty():
        show(str(data), nl=nl)
    else:
        with printing():  # Without color=True, Click would remove whatever looks like a colour.
            click.echo(os.fsencode(data) if isinstance(data, Path) else data, nl=nl, color=True)


@contextmanager
def printing() -> Iterator[None]:
    """If a write fails because standard output is on a full disk, name that folder in the error."""
    try:
        yield
    except OSError:
        file = Path("/dev/stdout").resolve()
        with writing_to(file.parent if file.is_file() else file):
            raise


class LineEnds:
    """Holds back a carriage return that ends a piece of a stream, since the next piece may begin with its line feed."""

    def __init__(self) -> None:
        self._held = ""

    def joined(self, piece: str) -> str:
        text = self._held + piece
        self._held = "\r" * text.endswith("\r")
        return text.removesuffix("\r")

    def rest(self) -> str:
        held, self._held = self._held, ""
        return held


def prepare_streams() -> None:
    """Make every character printable whatever the encoding, and escape what libraries log."""
    codecs.register_error(_ESCAPE, _escape_unencodable)
    for stream in (sys.stdin, sys.stdout):  # On Windows, pipes and files default to the ANSI code page.
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8" and not stream.isatty():
            stream.reconfigure(encoding="utf-8")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors=_ESCAPE)
    if logging.lastResort:
        logging.lastResort.setFormatter(_VisibleFormatter())


class _VisibleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _escaped(error.object[error.start : error.end]), error.end


def _escaped(characters: str) -> str:
    return json.dumps(characters)[1:-1]
