"""Sorts a JSON object's fields into those that are read, those that ask for nothing, and those that are refused."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from ..runtime.api.errors import brief
from .errors import ApiError

Json = dict[str, Any]
Lacking = Mapping[str, tuple[Any, ...]]  # features that we lack, each with the values that turn it off

# These fields are labels or hints. They cannot change the answer, so they are accepted.
HINTS = frozenset(
    {"metadata", "service_tier", "store", "guided_decoding_backend", "prompt_cache_options", "prompt_cache_retention"}
)


def invalid(name: str, value: object, expected: str) -> ApiError:
    return ApiError(400, f"{name} is {brief(value)}, but must be {expected}.", name)


def unsupported(name: str, value: object, advice: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{name} is {brief(value)}, which is not supported. {advice}", name, "unsupported_value")


def present(value: object, where: str = "") -> Json:
    """The fields that are not null. `where` is the object's path, which is empty for the body itself."""
    if not isinstance(value, dict):
        raise ApiError(400, f"{where or 'The body'} is {brief(value)}, but must be a JSON object.", where or None)
    return {name: item for name, item in value.items() if item is not None}


def screened(
    value: object,
    known: Collection[str],
    lacking: Lacking | None = None,
    where: str = "",
    advice: Mapping[str, str] | None = None,
) -> Json:
    """The known fields that are not null. Any other is refused by name, unless it asks for nothing."""
    given, lacking, lead = present(value, where), lacking or {}, f"{where}." if where else ""
    for name, item in given.items():
        if name in lacking:
            if item not in lacking[name]:
                raise unsupported(lead + name, item, (advice or {}).get(name, "Leave it out."))
        elif name not in known:
            path, near = lead + name[:60], difflib.get_close_matches(name[:60], known, n=1)
            hint = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise ApiError(400, f"{brief(path, 120)} is not a supported field. {hint}", path, "unsupported_parameter")
    return {name: item for name, item in given.items() if name not in lacking}


def string(given: Json, name: str, where: str) -> str:
    if not isinstance(value := given.get(name), str):
        raise invalid(f"{where}.{name}", value, "a string")
    return value


def listed(value: object, where: str) -> list[Any]:
    if not isinstance(value, list):
        raise invalid(where, value, "a list")
    return value
