"""Errors as OpenAI's API words them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..runtime.api.errors import (
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    SpecserveError,
    Unavailable,
    UnsupportedOption,
)

# Our names for fields that the API calls something else.
_RENAMED = {"text_input": "prompt", "input_ids": "prompt", "prompts": "prompt", "stop_words": "stop"}
_CODES = {ContextLengthExceeded.reason: "context_length_exceeded", UnsupportedOption.reason: "unsupported_value"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = (
            "rate_limit_error"
            if self.status == 429
            else "server_error"
            if self.status >= 500
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_large(message: str, param: str | None = None) -> ApiError:
    return ApiError(413, message, param, "request_too_large")


@contextmanager
def in_own_words(names: Mapping[str, str]) -> Iterator[None]:
    """A refusal from within names the request's fields, and not the options that they became."""
    try:
        yield
    except InvalidRequest as error:
        raise translated(error, names) from error


def translated(error: SpecserveError, names: Mapping[str, str] | None = None) -> ApiError:
    if isinstance(error, InvalidRequest) and error.param == "model":
        return ApiError(404, "No model server has this model now. See /v1/models.", "model", "model_not_found")
    if isinstance(error, InvalidRequest):
        message, names = str(error), {**_RENAMED, **(names or {})}
        if error.param and message.startswith(error.param):
            message = _renamed(message, names)
        if "json_schema" in names and error.param != "json_schema":  # It is named as the cause of another's refusal.
            message = message.replace(" json_schema ", f" {names['json_schema']} ")
        return ApiError(400, message, error.param and _renamed(error.param, names), _CODES.get(error.reason))
    if isinstance(error, Overloaded):
        return ApiError(429, str(error), code="rate_limit_exceeded")
    # The other errors' messages may name the replicas, so they are not passed on.
    if isinstance(error, Unavailable):
        return ApiError(503, "No model server is available. Try again.", code="service_unavailable")
    if isinstance(error, DeadlineExceeded):
        return ApiError(504, "The model server did not finish in time. Ask for less.", code="timeout")
    return ApiError(500, "The model server failed on this request. See the gateway's log.")


def _renamed(text: str, names: Mapping[str, str]) -> str:
    """The text starts with a path such as `tools[0].function.name`. Its longest start that has a name is replaced."""
    path = text[:100].partition(" ")[0]
    for end in reversed([step.end() for step in re.finditer(r"\w+\]?", path)]):
        if path[:end] in names:
            return names[path[:end]] + text[end:]
    return text
