"""Errors as text, which is all that a gRPC stream can carry of them.

The form is `CODE: message`. A refused request adds its reason and its parameter as JSON at the end, where a
client of release 0.1 takes them for part of the message:

    INVALID_REQUEST: messages has 9000 tokens, ... {"reason": "context_length_exceeded", "param": "messages"}
"""

import json
import re

from .errors import (
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    ServerError,
    SpecserveError,
    Unavailable,
    UnsupportedOption,
)

_BY_CODE = {kind.code: kind for kind in (InvalidRequest, Unavailable, Overloaded, DeadlineExceeded, ServerError)}
_BY_REASON = {kind.reason: kind for kind in (ContextLengthExceeded, UnsupportedOption)}
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_FIELDS = re.compile(rf' (\{{"reason": "\w+", "param": (?:null|{_JSON_STRING})\}})\Z')


def write_error(error: SpecserveError) -> str:
    if not isinstance(error, InvalidRequest):
        return f"{error.code}: {error}"
    return f"{error.code}: {error} {json.dumps({'reason': error.reason, 'param': error.param})}"


def read_error(text: str) -> SpecserveError | None:
    """Return None if the text is not one of our errors, and so comes from Triton itself."""
    code, _, message = text.partition(": ")
    if code != InvalidRequest.code:
        return _BY_CODE[code](message) if code in _BY_CODE else None
    if not (found := _FIELDS.search(message)):
        return InvalidRequest(message)
    fields = json.loads(found[1])
    return _BY_REASON.get(fields["reason"], InvalidRequest)(message[: found.start()], param=fields["param"])
