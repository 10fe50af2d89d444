"""The form of the answer, in OpenAI's spellings, vLLM's and our own."""

from collections.abc import Iterator
from typing import Any

from ..runtime.api.options import GRAMMAR_OPTIONS
from .errors import ApiError
from .fields import Json, invalid, present, screened, unsupported
from .settings import Settings

Form = tuple[str, Any, str]  # an option, its value, and the field that asked for it

_VLLM_WORDS = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "choice"}
_FLAT_FIELDS = {f"guided_{word}": option for word, option in _VLLM_WORDS.items()} | {o: o for o in GRAMMAR_OPTIONS}
FORMAT_FIELDS = frozenset({*_FLAT_FIELDS, "structured_outputs"})

_ANY_OBJECT = {"type": "object"}
_SCHEMA_FIELDS = ("schema", "name", "description", "strict")  # A schema is always enforced, strict or not.
_STRUCTURED_LACKING = {
    "disable_fallback": (False, True),  # There is nothing to fall back to.
    "disable_any_whitespace": (False,),
    "disable_additional_properties": (False,),
    "whitespace_pattern": (),
    "structural_tag": (),
}


def set_format(settings: Settings, given: Json, standard: object, where: str) -> None:
    """`standard` is the value of OpenAI's field for it, which is at `where`."""
    forms = [*_openai_forms(standard, where), *_other_forms(given)]
    if len(forms) > 1:
        first, second = forms[0][2], forms[1][2]
        raise ApiError(400, f"{first} and {second} are both set, but an answer has one form. Leave one out.", second)
    for form in forms:
        settings.set(*form)


def _openai_forms(value: object, where: str) -> Iterator[Form]:
    if value is None:
        return
    given = present(value, where)
    kind = given.pop("type", None)
    if kind in ("text", "json_object"):
        screened(given, (), where=where)
        if kind == "json_object":
            yield "json_schema", _ANY_OBJECT, where
    elif kind == "json_schema":
        # Chat completions have these fields one level further down than the Responses API has.
        path = f"{where}.json_schema" if where == "response_format" else where
        inner = screened(given, ["json_schema"], where=where).get("json_schema") if path != where else given
        schema = screened(inner, _SCHEMA_FIELDS, where=path).get("schema", _ANY_OBJECT)
        if not isinstance(schema, dict):
            raise invalid(f"{path}.schema", schema, "a JSON Schema object")
        yield "json_schema", schema, where
    else:
        raise unsupported(f"{where}.type", kind, "Use text, json_object or json_schema.")


def _other_forms(given: Json) -> Iterator[Form]:
    yield from ((option, given[name], name) for name, option in _FLAT_FIELDS.items() if name in given)
    where = "structured_outputs"
    inner = screened(given.get(where, {}), [*_VLLM_WORDS, "json_object"], _STRUCTURED_LACKING, where)
    yield from ((option, inner[word], f"{where}.{word}") for word, option in _VLLM_WORDS.items() if word in inner)
    if not isinstance(any_object := inner.get("json_object", False), bool):
        raise invalid(f"{where}.json_object", any_object, "true or false")
    if any_object:
        yield "json_schema", _ANY_OBJECT, f"{where}.json_object"
