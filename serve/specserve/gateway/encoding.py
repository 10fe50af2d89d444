"""Writes JSON in pieces. `json.dumps` holds the GIL throughout, and an answer with logprobs can take it seconds."""

import json
from collections.abc import Iterator
from typing import Any

_SLICE = 32  # of a list, which is as many as a request has choices
_DEPTH = 7  # The deepest long list is that of the logprobs, in the last event of /v1/responses.

_dumps = json.JSONEncoder(separators=(",", ":")).encode


def encoded(data: Any, size: int = 0) -> bytes:
    """`size` is about how long it will be.

    It is in ASCII, since it may quote a lone surrogate, and some clients split lines at U+2028 too.
    """
    return _dumps(data).encode() if size < 2**20 else b"".join(piece.encode() for piece in _pieces(data, _DEPTH))


def _pieces(value: Any, depth: int) -> Iterator[str]:
    if depth and isinstance(value, dict) and 0 < len(value) <= _SLICE:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_dumps(key)}:"
            yield from _pieces(item, depth - 1)
        yield "}"
    elif depth and isinstance(value, list) and value:
        is_long = len(value) > _SLICE
        for index in range(0, len(value), _SLICE if is_long else 1):
            yield "," if index else "["
            yield from [_dumps(value[index : index + _SLICE])[1:-1]] if is_long else _pieces(value[index], depth - 1)
        yield "]"
    else:
        yield _dumps(value)
