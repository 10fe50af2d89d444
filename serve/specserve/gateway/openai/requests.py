"""The pydantic models that every route's body is built from. Each field is honoured, or refused by name."""

import difflib
import functools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from ...runtime.api.errors import brief
from ...runtime.api.limits import MAX_TOOLS
from ...runtime.api.options import GRAMMAR_OPTIONS, MAX_LOGPROBS
from ..errors import ApiError
from ..settings import SHARED_FIELDS, Json, Settings

_Body = TypeVar("_Body", bound=BaseModel)
_Item = TypeVar("_Item")

# What a value must be, for each of pydantic's types of error.
_EXPECTED = {
    "string_type": "a string",
    "string_unicode": "valid Unicode",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "list_type": "a list",
    "dict_type": "a JSON object",
    "model_type": "a JSON object",
}
# These fields are labels or hints. They cannot change the answer, so they are accepted and ignored.
_HINTS = {"metadata", "service_tier", "store", "guided_decoding_backend"}
_HINTS |= {"prompt_cache_options", "prompt_cache_retention"}
_VLLM_FORMATS = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choice"}
_FORMAT_FIELDS = {f"guided_{word}": option for word, option in _VLLM_FORMATS.items()} | {o: o for o in GRAMMAR_OPTIONS}
_ANY_OBJECT = {"type": "object"}


class Refusal(ValueError):
    """Raised by a validator. `fault` follows the field's path in the message, and `key` is added to that path."""

    def __init__(self, fault: str, code: str | None = None, key: str | None = None) -> None:
        super().__init__()
        self.fault, self.code, self.key = fault, code, key


def invalid(value: object, expected: str) -> Refusal:
    return Refusal(f"is {brief(value)}, but must be {expected}.")


def unsupported(value: object, advice: str, key: str | None = None) -> Refusal:
    return Refusal(f"is {brief(value)}, which is not supported. {advice}", "unsupported_value", key)


def read_body(kind: type[_Body], body: object) -> _Body:
    """Validate a body, and refuse it with its first fault."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        refusal = first.get("ctx", {}).get("error")
        if not isinstance(refusal, Refusal):
            refusal = invalid(first["input"], _EXPECTED.get(first["type"], "another value"))
        steps = [*first["loc"], *filter(None, [refusal.key])]
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
        subject = brief(path, 120) if refusal.code == "unsupported_parameter" else path or "The body"
        raise ApiError(400, f"{subject} {refusal.fault}", path or None, refusal.code) from error


def must_be(expected: str) -> WrapValidator:
    """Give a field one description, for whatever fault pydantic finds in or within its value."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            raise invalid(value, expected) from error

    return WrapValidator(check)


def only(*accepted: object, advice: str = "Leave it out.") -> AfterValidator:
    """Refuse any other value. For a feature that we lack, these are the values that turn it off."""

    def check(value: Any) -> Any:
        if value not in accepted:
            raise unsupported(value, advice)
        return value

    return AfterValidator(check)


def by_type(value: Any, models: Mapping[str, type[_Body]], advice: str, default: str | None = None) -> _Body:
    """Validate an object with the model that its `type` names."""
    if not isinstance(value, dict):
        raise invalid(value, "a JSON object")
    kind = default if value.get("type") is None else value["type"]
    if not isinstance(kind, str) or kind not in models:
        raise unsupported(kind, advice, "type")
    return models[kind].model_validate(value)


def _check_tool_count(tools: Any) -> Any:
    """The server would refuse too many as well, but only after each of them had been read here."""
    if isinstance(tools, list) and len(tools) > MAX_TOOLS:
        raise Refusal(f"has {len(tools)} functions; send at most {MAX_TOOLS}.")
    return tools


def check_is_function(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in ("function", None):
        raise unsupported(tool["type"], "Offer only tools of the type function, which the caller runs.", "type")
    return tool


# Without fail_fast, pydantic makes an error for every bad item, and a large body would stall the event loop.
ListOf = Annotated[list[_Item], Field(fail_fast=True)]
ToolList = Annotated[ListOf[_Item], BeforeValidator(_check_tool_count)]
# The server checks what is inside a message or a function, and its template needs them exactly as they came.
Messages = Annotated[ListOf[dict[Any, Any]], must_be("a list of objects")]
ChatTools = ToolList[Annotated[dict[Any, Any], BeforeValidator(check_is_function)]]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), must_be(f"a whole number from 0 to {MAX_LOGPROBS}")]
TokenLimit = Annotated[int, Field(ge=1), must_be("a whole number from 1")]
Unsupported = Annotated[Any, only()]


class OpenObject(BaseModel):
    """A JSON object whose other keys are ignored. A key whose value is null counts as left out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {name: item for name, item in value.items() if item is not None}
        cls._check_keys(given)
        # A required field that is missing becomes null, so that its error says what it must be.
        return dict.fromkeys(_declared(cls, only_required=True)) | given

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        pass

    def given(self) -> Json:
        """The fields that the request set."""
        return {name: value for name, value in self if name in self.model_fields_set}


class ClosedObject(OpenObject):
    """A JSON object that has only its declared fields, and those in `unchecked`, which may have any value."""

    model_config = ConfigDict(extra="allow")
    unchecked: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def _check_keys(cls, given: Json) -> None:
        """With `extra="forbid"`, pydantic would make an error for each of a huge number of unknown keys."""
        declared = _declared(cls, only_required=False)
        for name in given:
            if name not in declared and name not in cls.unchecked:
                near = difflib.get_close_matches(name[:60], declared | cls.unchecked, n=1)
                hint = f"Did you mean {near[0]}?" if near else "Leave it out."
                raise Refusal(f"is not a supported field. {hint}", "unsupported_parameter", name[:60])


@functools.cache
def _declared(kind: type[BaseModel], only_required: bool) -> frozenset[str]:
    fields = kind.model_fields.items()
    return frozenset(field.alias or name for name, field in fields if field.is_required() or not only_required)


class NamedSchema(ClosedObject):
    """A schema is always enforced, whatever `strict` says."""

    unchecked = frozenset({"name", "description", "strict"})
    content: Annotated[dict[Any, Any], must_be("a JSON Schema object")] = Field(_ANY_OBJECT, alias="schema")


class _PlainFormat(ClosedObject):
    type: str

    @property
    def content(self) -> Json | None:
        return _ANY_OBJECT if self.type == "json_object" else None


def schema_of_format(with_schema: Any, value: Any) -> Any:
    """The JSON Schema that one of OpenAI's output formats asks for. Each API has its own model for `json_schema`."""
    models = {"text": _PlainFormat, "json_object": _PlainFormat, "json_schema": with_schema}
    return by_type(value, models, "Use text, json_object or json_schema.").content


class _StructuredOutputs(ClosedObject):
    """vLLM's way to ask for an output format."""

    unchecked = frozenset(_VLLM_FORMATS)
    json_object: bool = False
    disable_fallback: Annotated[Any, only(False, True)] = None  # There is nothing to fall back to.
    disable_any_whitespace: Annotated[Any, only(False)] = None
    disable_additional_properties: Annotated[Any, only(False)] = None
    whitespace_pattern: Unsupported = None
    structural_tag: Unsupported = None


class GeneratingBody(ClosedObject):
    """The fields of every route that generates. Most are the client's options, and the client checks those."""

    unchecked = frozenset({*SHARED_FIELDS, *_FORMAT_FIELDS, *_HINTS})
    model: str = ""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), must_be("a whole number that fits in 64 bits")] = 0
    ignore_eos: bool = False
    stream: bool = False
    structured_outputs: _StructuredOutputs | None = None
    moderation: Unsupported = None


def set_output_format(settings: Settings, body: GeneratingBody, schema: Json | None, field: str) -> None:
    """`schema` is what OpenAI's own field asks for, and `field` is that field's path on this route."""
    formats = [("json_schema", schema, field)] * (schema is not None) + list(_other_formats(body))
    if len(formats) > 1:
        first, second = formats[0][2], formats[1][2]
        message = f"{first} and {second} are both set, but an answer can have only one format. Leave one out."
        raise ApiError(400, message, second)
    for each in formats:
        settings.set(*each)


def _other_formats(body: GeneratingBody) -> Iterator[tuple[str, Any, str]]:
    """Each format that vLLM's fields or our own ask for, as an option, its value and its field."""
    given = body.model_extra or {}
    yield from ((option, given[name], name) for name, option in _FORMAT_FIELDS.items() if name in given)
    if body.structured_outputs:
        inner = body.structured_outputs.given()
        for word in filter(inner.__contains__, _VLLM_FORMATS):
            yield _VLLM_FORMATS[word], inner[word], f"structured_outputs.{word}"
        if body.structured_outputs.json_object:
            yield "json_schema", _ANY_OBJECT, "structured_outputs.json_object"


def set_tools(settings: Settings, given: Json) -> None:
    """`given` has `tools`, `tool_choice` and `parallel_tool_calls` in the format of a chat completion."""
    if given.get("tools"):
        settings.options |= {key: given[key] for key in ("tools", "tool_choice", "parallel_tool_calls") if key in given}
    else:
        check_no_call_needed(given.get("tool_choice"), "tool_choice", "tools")


def check_no_call_needed(choice: object, field: str, missing: str) -> None:
    if choice not in (None, "none", "auto"):
        raise ApiError(400, f"{field} asks for a call, but there are no {missing}. Send some, or leave it out.", field)
