"""Errors in the format of OpenAI's API."""

import logging
from collections.abc import Mapping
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

log = logging.getLogger("specserve.gateway")

# On every route, these inputs of the model come from a field that has another name.
_FIELDS = {"text_input": "prompt", "input_ids": "prompt", "prompts": "prompt", "stop_words": "stop"}
_CODES = {ContextLengthExceeded.reason: "context_length_exceeded", UnsupportedOption.reason: "unsupported_value"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_large(message: str, param: str | None = None) -> ApiError:
    return ApiError(413, message, param, "request_too_large")


def api_error(error: SpecserveError, fields: Mapping[str, str] | None = None, request_id: str = "") -> ApiError:
    """What to tell the caller of an error from the client. `fields` has the request's field behind each option."""
    if isinstance(error, InvalidRequest) and error.param in ("model", "adapter"):
        return ApiError(404, "No model server has this model now. See /v1/models.", "model", "model_not_found")
    if isinstance(error, InvalidRequest):
        field = error.param and {**_FIELDS, **(fields or {})}.get(error.param, error.param)
        message = str(error) if field == error.param else f"{field} was refused: {error}"
        return ApiError(400, message, field, _CODES.get(error.reason))
    if isinstance(error, Overloaded):
        return ApiError(429, str(error), code="rate_limit_exceeded")
    # The other errors' messages may name the replicas, so they go to the log and not to the caller.
    log.warning("%s%s", request_id and f"{request_id}: ", error)
    if isinstance(error, Unavailable):
        return ApiError(503, "No model server is available. Try again.", code="service_unavailable")
    if isinstance(error, DeadlineExceeded):
        return ApiError(504, "The model server did not finish in time. Ask for less.", code="timeout")
    return ApiError(500, "The model server failed on this request. See the gateway's log.")
