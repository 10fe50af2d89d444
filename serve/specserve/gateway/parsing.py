"""Parses a body, if it is within the limits that keep the parser from holding the GIL for long."""

import gc
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..runtime.api.errors import brief
from ..runtime.api.json_size import JsonLimit, count_marks
from .errors import ApiError, too_large
from .limits import MAX_FLOATS, MAX_NUMBER_LENGTH

_BYTES_PER_VALUE = 48
_DIGITS_TO_ZEROS = bytes.maketrans(b"-123456789", b"0" * 10)
_LONG_NUMBER = b"0" * (MAX_NUMBER_LENGTH + 1)
_ADVICE = "Every field counts, at any depth. Send less, and leave out what the model does not read."


def measured(data: bytes, limit: JsonLimit) -> int:
    """About how many bytes of memory the body will take once it is parsed."""
    if not json.detect_encoding(data).startswith("utf-8"):  # In UTF-16, half of a character can pass for a quote.
        data = _text(data).encode()
    if excess := limit.excess(data):
        raise too_large(f"The body has {excess}. {_ADVICE}")
    # One emoji makes Python keep four bytes for every character of its string.
    width = 1 if data.isascii() and b"\\u" not in data else 4
    return width * len(data) + _BYTES_PER_VALUE * min(count_marks(data, b",:[{"), limit.values)


def parsed(data: bytes) -> Any:
    """The body must have been measured."""
    floats = itertools.count(1)

    def fraction(text: str) -> float:
        if next(floats) > MAX_FLOATS:
            raise too_large(f"The body has more than {MAX_FLOATS} floating-point numbers. {_ADVICE}")
        if len(text) > MAX_NUMBER_LENGTH:
            raise _too_long(text)
        return float(text)

    text = _text(data)
    # Checking every whole number is slow, so that is done only if there is a long run of digits somewhere.
    whole = _whole if _LONG_NUMBER in text.encode().translate(_DIGITS_TO_ZEROS) else None
    try:
        with _collector_paused():
            return json.loads(text, parse_int=whole, parse_float=fraction)
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from error


@contextmanager
def _collector_paused() -> Iterator[None]:
    """JSON has no cycles, but its many new lists would start several passes over every object in the process."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _text(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _not_json(error) from error


def _not_json(error: Exception) -> ApiError:
    return ApiError(400, f"The body is not valid JSON: {error}.")


def _whole(text: str) -> int:
    """The time to read or write a whole number grows with the square of its length."""
    if len(text) > MAX_NUMBER_LENGTH:
        raise _too_long(text)
    return int(text)


def _too_long(number: str) -> ApiError:
    return too_large(
        f"The body has the number {brief(number, 20)}, of {len(number)} characters. Use at most {MAX_NUMBER_LENGTH}."
    )
