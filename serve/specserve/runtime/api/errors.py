"""The exception tree, and how an error crosses a gRPC stream, which can carry only text.

On the stream, an error is `CODE: message`. A refused request adds its reason and its parameter as JSON at the end:

    INVALID_REQUEST: messages has 9000 tokens, ... {"reason": "context_length_exceeded", "param": "messages"}
"""

import json
import re


class SpecserveError(Exception):
    """The root of every error that specserve raises on purpose."""

    code = "INTERNAL"
    exit_status = 1  # A command that fails with this error exits with this status.


class InvalidRequest(SpecserveError):
    """The request cannot be served as it stands. Sending it again will not help."""

    code = "INVALID_REQUEST"
    reason = "invalid_value"  # All subclasses share `code`, and `reason` says which one it is.
    exit_status = 2

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param  # the option or input at fault, if there is one


class ContextLengthExceeded(InvalidRequest):
    """The prompt leaves no room for an answer within the server's `limits.max_seq_len`."""

    reason = "context_length_exceeded"


class UnsupportedOption(InvalidRequest):
    """The request asks for something that this server cannot do."""

    reason = "unsupported_option"


class Unavailable(SpecserveError):
    """No server took the request, or the connection to it broke."""

    code = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The server's queue is full. It did no work on the request, which may be sent again."""

    code = "OVERLOADED"


class AccessDenied(SpecserveError):
    """The server requires a secret, and the request had none or the wrong one."""

    code = "ACCESS_DENIED"


class DeadlineExceeded(SpecserveError):
    """The request did not finish within its timeout."""

    code = "DEADLINE_EXCEEDED"


class ServerError(SpecserveError):
    """The server failed while it was working on a valid request."""

    code = "SERVER_ERROR"


_BY_CODE = {kind.code: kind for kind in (Unavailable, Overloaded, DeadlineExceeded, ServerError)}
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


def drop_tracebacks(error: BaseException | None) -> None:
    """Call this once a request's error has been reported, so that the request is freed at once.

    A traceback's frames hold the request, and also the task or future that holds the error. Such a cycle waits for
    Python's collector, which counts objects and not bytes.
    """
    while error and error.__traceback__:
        error.__traceback__ = None
        drop_tracebacks(error.__cause__)
        error = error.__context__


def brief(value: object, limit: int = 60) -> str:
    """Quote a user's value in a message without echoing all of a huge one."""
    text = repr(value[:limit] if isinstance(value, (str, bytes, list, tuple)) else value)
    return text if len(text) <= limit else text[:limit] + "..."
