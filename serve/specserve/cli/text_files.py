"""Turns the files and the standard input that users give into text."""

import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..runtime.api.errors import brief


class NotText(OSError):
    exit_status = 2


def read_text(path: Path) -> str:
    """The file's text without a byte order mark, and with Unix line ends."""
    return text_of(path.read_bytes(), str(path))


def text_of(data: bytes, name: str, keep_line_ends: bool = False, first_line: int = 1) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte order mark. Errors quote no bytes, which may be a secret."""
    encoding = json.detect_encoding(data)
    if encoding.endswith(("-le", "-be")):  # These are guesses, made when there is no byte order mark.
        raise _not_text(name, first_line, "")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(name, first_line, error.object[: error.start].decode(error.encoding)) from None
    if "\0" in text:  # Unmarked UTF-16 and binary files can both be valid UTF-8.
        raise _not_text(name, first_line, text.partition("\0")[0], "has a zero byte, so it is")
    return text if keep_line_ends else _with_unix_line_ends(text)


def lines_of(stream: BinaryIO, name: str) -> Iterator[str]:
    """Yield each line as it arrives, since a program may wait for the answer before it writes the next."""
    for number, data in enumerate(stream, 1):
        if number == 1 and not json.detect_encoding(data).startswith("utf-8"):
            data += stream.read()  # UTF-16 cannot be split at line feeds, whose byte occurs in other characters.
        yield from text_of(data, name, first_line=number).removesuffix("\n").split("\n")


def without_fence(text: str, keep_line_numbers: bool = True) -> str:
    """Unwrap a file that is one Markdown code block, as chat models write them."""
    opening = re.match(r"(?i)(\s*)```(|[ct]sv|jsonl?|ya?ml|te?xt|lark|jinja2?) *\n", text)
    if not opening:
        return text
    inner, fence, rest = text[opening.end() :].partition("\n```")
    above = f"{opening[1]}\n" if keep_line_numbers else ""
    return f"{above}{inner}\n" if fence and not rest.strip() else text


def json_fault(error: json.JSONDecodeError) -> str:
    """Describe a syntax error. Unlike the parser's message, this quotes the text and says what JSON forbids."""
    if not error.doc.strip():
        return "it is empty"
    rest = error.doc[error.pos :].partition("\n")[0]
    return (
        f"{error.msg.removesuffix(' at')} at {brief(rest, 40) if rest else 'the end of the line'}. "
        "JSON has straight double quotes, and no title, comments or comma before a closing bracket"
    )


def _with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(name: str, first_line: int, before: str, verb: str = "is") -> NotText:
    line = first_line + _with_unix_line_ends(before).count("\n")
    return NotText(errno.EILSEQ, f"line {line} {verb} not UTF-8 text. Save it as UTF-8", name)
