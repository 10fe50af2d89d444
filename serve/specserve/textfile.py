"""Reads a text file however an editor or a shell happened to save it."""

import errno
import functools
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from .progress import say

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_UNICODE = ["utf_8", "utf_16", "utf_32"]
# What Notepad and Excel call "ANSI", which depends on the language of Windows. ASCII is left out because UTF-8 covers
# it, and because charset-normalizer would then stop at the first East Asian code page that fits.
_CODE_PAGES = [*(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))), "gb18030"]
_MOST_CHAOS = 1.0  # Western text scores up to 0.8 as cp1252, and Russian prose about 2.


def read_text(path: Path) -> str:
    """The file's text without a byte order mark, and with Unix line ends. Bytes that are not text raise OSError."""
    return text_of(path.read_bytes(), str(path))


def text_of(data: bytes, name: str, keep_line_ends: bool = False) -> str:
    """`name` stands for the bytes in messages."""
    from charset_normalizer import from_bytes

    # Any lower threshold would reject valid UTF-8 for what it says, such as emoji or source code.
    matches = from_bytes(data, cp_isolation=_UNICODE + _CODE_PAGES, threshold=math.inf, preemptive_behaviour=False)
    match = min((each for each in matches if _is_unicode(each) or each.chaos < _MOST_CHAOS), key=_rank, default=None)
    if match is None:
        raise OSError(errno.EILSEQ, "it is not a text file, or its encoding is damaged. Save it as UTF-8", name)
    text = str(match) if keep_line_ends else str(match).replace("\r\n", "\n").replace("\r", "\n")
    if not _is_unicode(match):
        encoding = "cp1252" if "cp1252" in match.could_be_from_charset else match.encoding
        sample = " ".join(re.findall(r"[^\0-\x7f]{1,12}", text)[:5])  # It has no ASCII, and so nothing of a secret.
        say_once(
            f"Note: {name} is not valid Unicode, so it was read as {encoding}, which gives {sample!r}. "
            "If that looks wrong, the file has a stray byte or another encoding. Save it as UTF-8."
        )
    return text


def without_fence(text: str) -> str:
    """Unwrap a file that is one Markdown code block, as chat models write them. Lines keep their numbers."""
    opening = re.match(r"(\s*)```(|[ct]sv|jsonl?|ya?ml|te?xt)(?=\n)", text)
    if not opening:
        return text
    inner, fence, rest = text[opening.end() :].partition("\n```")
    return f"{opening[1]}{inner}\n" if fence and not rest.strip() else text


@functools.cache
def say_once(message: str) -> None:
    """A command may read the same file several times."""
    say(message)


def _is_unicode(match: "CharsetMatch") -> bool:
    return match.encoding in _UNICODE


def _rank(match: "CharsetMatch") -> tuple[bool, bool]:
    """A few accents fit many code pages equally well, and release 0.1 read them as cp1252."""
    return not _is_unicode(match), "cp1252" not in match.could_be_from_charset
