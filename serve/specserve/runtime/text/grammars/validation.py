"""Checks finished JSON against its schema, since a grammar cannot enforce every rule, such as distinct keys.

The jsonschema package does the checking, with some keywords replaced. Its own would run a request's patterns in
Python's `re`, which has another syntax and can hold the GIL for hours, and would divide decimals as doubles.
"""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from jsonschema import Draft201909Validator, Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from referencing import Registry

from ...api.errors import brief
from .compiler import cause
from .schemas import Schema, narrowed, rewritten
from .trial_process import ByteVocabulary

MAX_SECONDS = 2.0  # of CPU time

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Schema], Errors | None]  # given the validator, its value, the data and its schema

_BYTES = LLTokenizer(TokenizerWrapper(ByteVocabulary(0, [])), slices=[])


class _Work:
    """The deadline and the caches of one check."""

    def __init__(self) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.verdicts: dict[tuple[int, int], bool] = {}  # by the identities of a branch and of the data
        self.matchers: dict[tuple[str, str], Any] = {}


_work: ContextVar[_Work] = ContextVar("work")


def schema_fault(schema: Schema, text: str) -> str | None:
    """Return a clause that says why the text does not fit the schema, or None."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return "it cannot be read as JSON"
    working = _work.set(_Work())
    try:
        kind = _validator(validators.validator_for(schema, Draft202012Validator))
        # A part that names its draft would get the package's own keywords. The empty registry fetches nothing.
        plain = rewritten(schema, lambda part: {key: value for key, value in part.items() if key != "$schema"})
        error = next(kind(plain, registry=Registry()).iter_errors(data), None)
    except Exception as failure:  # A malformed keyword that llguidance has skipped may raise anything.
        return f"it could not be checked ({str(failure)[:200]})"
    finally:
        _work.reset(working)
    if error is None:
        return None
    rule = f"{error.validator} {brief(error.validator_value)}" if error.validator else "a schema that allows nothing"
    return f"{brief(error.instance)} at {brief(error.json_path)} breaks {rule}"


@functools.cache
def _validator(draft: Any) -> Any:
    """Like llguidance, it takes the older and the newer spelling of tuples and exclusive bounds in any draft."""
    old, new = Draft201909Validator.VALIDATORS, Draft202012Validator.VALIDATORS
    keywords: dict[str, Keyword] = {
        **draft.VALIDATORS,
        **{name: new[name] for name in ("minimum", "maximum")},
        "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
        "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
        "items": lambda own, value, *rest: (old if isinstance(value, list) else new)["items"](own, value, *rest),
        "additionalItems": old["additionalItems"],
        "multipleOf": _unless(_is_multiple),
        "pattern": _unless(lambda _, pattern, data: _matches("pattern", pattern, data)),
        "format": _unless(lambda _, name, data: _matches("format", name, data)),
        "anyOf": _unless(lambda own, branches, data: any(_fits(own, each, data) for each in branches)),
        "oneOf": _unless(lambda own, branches, data: sum(_fits(own, each, data) for each in branches) == 1),
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    return validators.extend(draft, {name: _timed(keyword) for name, keyword in keywords.items()})


def _timed(keyword: Keyword) -> Keyword:
    def timed(validator: Any, value: Any, data: Any, schema: Schema) -> Errors | None:
        _check_time()
        return keyword(validator, value, data, schema)

    return timed


def _check_time() -> None:
    if time.thread_time() > _work.get().deadline:
        raise TimeoutError(f"that takes more than {MAX_SECONDS:g} s")


def _unless(holds: Callable[[Any, Any, Any], bool]) -> Keyword:
    return lambda validator, value, data, _: None if holds(validator, value, data) else iter([ValidationError("")])


def _exclusive(name: str, bound: str) -> Keyword:
    def keyword(validator: Any, value: Any, data: Any, schema: Schema) -> Errors:
        if isinstance(value, bool):
            value = schema.get(bound) if value else None
        if value is not None:
            yield from Draft202012Validator.VALIDATORS[name](validator, value, data, schema)

    return keyword


def _is_multiple(validator: Any, step: Any, data: Any) -> bool:
    if not validator.is_type(data, "number"):
        return True
    return abs(data) != math.inf and not Fraction(str(data)) % Fraction(str(step))


def _fits(validator: Any, branch: Any, data: Any) -> bool:
    """Without the verdicts, a recursive union would take time exponential in the depth of the data."""
    verdicts, key = _work.get().verdicts, (id(branch), id(data))
    if key not in verdicts:
        verdicts[key] = next(validator.descend(data, branch), None) is None
    return verdicts[key]


def _matches(keyword: str, value: str, data: Any) -> bool:
    """Whether a string fits a pattern or a format, as a grammar reads it. Any string fits an unknown format."""
    if not isinstance(data, str):
        return True
    _check_time()
    matchers = _work.get().matchers
    if (keyword, value) not in matchers:
        grammar = LLMatcher.grammar_from_json_schema(narrowed({"type": "string", keyword: value}, keyword))
        matchers[keyword, value] = LLMatcher(_BYTES, grammar, log_level=0)
    if (matcher := matchers[keyword, value]).is_error():
        if keyword == "format":
            return True
        raise ValueError(f"pattern {brief(value)}: {cause(matcher.get_error())}")
    spelled = json.dumps(data, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace")
    return bool(matcher.validate_tokens(list(spelled)) == len(spelled))


def _pattern_properties(validator: Any, patterns: Schema, data: Any, _: Schema) -> Errors:
    for key in data if isinstance(data, dict) else ():
        for pattern, schema in patterns.items():
            if _matches("pattern", pattern, key):
                yield from validator.descend(data[key], schema, path=key)


def _additional_properties(validator: Any, additional: Any, data: Any, schema: Schema) -> Errors:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in data if isinstance(data, dict) else ():
        if key not in named and not any(_matches("pattern", pattern, key) for pattern in patterns):
            yield from [ValidationError("")] if additional is False else validator.descend(data[key], additional, key)
