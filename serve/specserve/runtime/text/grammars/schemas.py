"""Narrows a JSON Schema where llguidance's grammar for it would allow values that do not fit."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeGuard

from ...api.errors import InvalidRequest, brief

Schema = dict[str, Any]

_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(02-([01][0-9]|2[0-8])|(0[13-9]|1[0-2])-[0-9]{{2}})|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5][0-9.]+(Z|[+-][0-9:]+)"
# llguidance allows 29 February in any year and a leap second in any minute. It also allows the year 0 and a lower-case
# t or z, which many readers refuse.
_FORMATS: dict[str, Schema] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "hostname": {"maxLength": 253},
}
_ESCAPE_CLASS_OR_DOT = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]?|\.")
_DOT_ALL = re.compile(r"\(\?[a-zA-Z]*s")


def rewritten(part: Any, change: Callable[[Schema], Schema]) -> Any:
    """Copy a schema, and apply `change` to each subschema. A `$ref` may point anywhere, so unknown keys count too."""
    if isinstance(part, list):
        return [rewritten(each, change) for each in part]
    if not isinstance(part, dict):
        return part
    copy = {}
    for key, value in part.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: rewritten(each, change) for name, each in value.items()}
        else:
            copy[key] = value if key in _VALUES else rewritten(value, change)
    return change(copy)


def narrowed(schema: Schema, param: str) -> Schema:
    def narrow(part: Schema) -> Schema:
        _check_constants([part.get("const"), part.get("enum")], param)
        part |= _inner_bound(part, "minimum", "maximum", 1) | _inner_bound(part, "maximum", "minimum", -1)
        if isinstance(pattern := part.get("pattern"), str) and not _DOT_ALL.search(pattern):
            # In JSON Schema, unlike in Rust, a dot does not match a carriage return.
            part["pattern"] = _ESCAPE_CLASS_OR_DOT.sub(lambda at: r"[^\n\r]" if at[0] == "." else at[0], pattern)
        name, others = part.get("format"), part.get("allOf", [])
        if isinstance(name, str) and name in _FORMATS and isinstance(others, list):
            part["allOf"] = [*others, _FORMATS[name]]
        return part

    return dict(rewritten(schema, narrow))


def _inner_bound(schema: Schema, near: str, far: str, sign: int) -> Schema:
    """llguidance allows an excluded whole number if the other bound has the same whole part, as in (0, 0.5]."""
    excluded = schema.get(f"exclusive{near.title()}")
    excluded = schema.get(near) if excluded is True else excluded  # as draft 4 writes it
    if not _is_small_number(excluded) or excluded % 1:
        return {}
    own, *ends = (schema.get(key) for key in (near, far, f"exclusive{far.title()}"))
    widths = [width for end in ends if _is_small_number(end) and 0 < (width := sign * (end - excluded)) < 1]
    if not widths or (_is_small_number(own) and sign * own > sign * excluded):
        return {}
    return {near: excluded + sign * max(10.0 ** (math.floor(math.log10(min(widths))) - 6), math.ulp(excluded))}


def _is_small_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) <= 2**53


def _check_constants(value: Any, param: str) -> None:
    """llguidance reads numbers as doubles, and would write the nearest one."""
    if isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constants(each, param)
    elif isinstance(value, int) and abs(value) > 2**53:
        raise InvalidRequest(
            f"{param} has the constant {brief(value)}, which is beyond 2^53 and would be rounded. Use a string.",
            param=param,
        )
