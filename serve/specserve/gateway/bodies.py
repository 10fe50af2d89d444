"""The bodies of requests, as far as the gateway reads them itself. The client checks the options."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..runtime.api.errors import brief
from ..runtime.api.options import MAX_LOGPROBS
from .errors import ApiError

AnyBody = TypeVar("AnyBody", bound=BaseModel)
_Item = TypeVar("_Item")
# Without fail_fast, pydantic makes an error for every bad item, and a large body would stall the event loop.
_List = Annotated[list[_Item], Field(fail_fast=True)]


def _switch() -> Any:
    return Field(default=False, description="true or false")


def _alternatives() -> Any:
    return Field(default=0, ge=0, le=MAX_LOGPROBS, description=f"a whole number from 0 to {MAX_LOGPROBS}")


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = _switch()
    continuous_usage_stats: bool | None = _switch()
    include_obfuscation: Any = None  # It only pads the events, so it is accepted and has no effect.


class _Addressed(BaseModel):
    """Each field's description finishes the sentence "It must be ...", for error messages."""

    model_config = ConfigDict(strict=True)

    model: str | None = Field(default=None, description="a string")


class _Generating(_Addressed):
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="a whole number that fits in 64 bits")
    ignore_eos: bool = _switch()
    stream: bool = _switch()


class Body(_Generating):
    n: int = Field(default=1, description="a whole number")
    max_completion_tokens: Any = None
    stream_options: dict[Any, Any] = Field(default={}, description="an object")
    echo: bool = _switch()


class ChatBody(Body):
    messages: _List[dict[Any, Any]] = Field(description="a list of objects")
    logprobs: bool = _switch()
    top_logprobs: int = _alternatives()


class TextBody(Body):
    prompt: str | _List[int] | _List[str | list[Any]] = Field(description="a text, token ids, or a list of either")
    logprobs: Any = None


class ResponsesBody(_Generating):
    instructions: str | None = Field(default=None, description="a string")
    include: _List[str] = Field(default=[], description="a list of strings")
    metadata: dict[Any, Any] = Field(default={}, description="an object")
    parallel_tool_calls: bool = Field(default=True, description="true or false")
    top_logprobs: int = _alternatives()


class TokenizeBody(_Addressed):
    prompt: str | None = Field(default=None, description="a string")
    messages: _List[dict[Any, Any]] | None = Field(default=None, description="a list of objects")


class DetokenizeBody(_Addressed):
    tokens: _List[int] = Field(description="a list of token ids")
    skip_special_tokens: bool = _switch()


def validated(kind: type[AnyBody], given: dict[str, Any]) -> AnyBody:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        meaning = kind.model_fields[name].description
        raise ApiError(400, f"{name} is {brief(given.get(name))}, but must be {meaning}.", name) from error
