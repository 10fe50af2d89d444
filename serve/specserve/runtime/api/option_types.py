"""The types that a request option can have. Each checks a value, and names the Triton data type that carries it."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from .errors import brief

INT32_MAX = 2**31 - 1


class OptionType:
    datatype: str
    python_type: type
    max_items: int | None = None  # None for a single value
    items = "values"  # what an error message calls the items of a list

    def fault(self, value: Any) -> str | None:
        """Say what is wrong with a value, as the rest of a sentence that starts with the option's name."""
        raise NotImplementedError

    def from_caller(self, value: Any) -> Any:
        """Convert a client's keyword argument to the form that `Options` holds."""
        return value


@dataclass
class Whole(OptionType):
    low: int
    high: int = INT32_MAX
    datatype: str = "INT32"
    python_type = int

    def fault(self, value: Any) -> str | None:
        if _is_a(Integral, type(value)) and self.low <= value <= self.high:
            return None
        return f"is {brief(value)}, but must be a whole number from {self.low} to {self.high}."


@dataclass
class Number(OptionType):
    low: float
    high: float
    datatype, python_type = "FP32", float

    def fault(self, value: Any) -> str | None:
        if _is_a(Real, type(value)) and self.low <= value <= self.high:  # NaN fails the comparison
            return None
        return f"is {brief(value)}, but must be a number from {self.low:.3g} to {self.high}."


class Switch(OptionType):
    datatype, python_type = "BOOL", bool

    def fault(self, value: Any) -> str | None:
        return None if isinstance(value, bool) else f"is {brief(value)}, but must be True or False."


@dataclass
class Strings(OptionType):
    max_items: int
    max_length: int = INT32_MAX
    datatype, python_type, items = "BYTES", str, "strings"

    def fault(self, value: Any) -> str | None:
        if len(value) > self.max_items:
            return f"has {len(value)} strings; send at most {self.max_items}."
        for text in value:
            if not isinstance(text, str) or not 0 < len(text) <= self.max_length:
                return f"holds {brief(text)}; each must be a string of 1 to {self.max_length} characters."
        return None

    def from_caller(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, (list, tuple, set, frozenset)) else (value,)


@dataclass
class TokenIds(OptionType):
    max_items: int
    datatype, python_type, items = "INT32", int, "tokens"

    def fault(self, value: Any) -> str | None:
        whole = all(_is_a(Integral, kind) for kind in set(map(type, value)))
        if len(value) <= self.max_items and whole and (not value or 0 <= min(value) <= max(value) <= INT32_MAX):
            return None
        return f"is {brief(value)}, but must be at most {self.max_items} token ids, each from 0."

    def from_caller(self, value: Any) -> Any:
        return tuple(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else (repr(value),)


@dataclass
class Text(OptionType):
    max_length: int
    datatype, python_type = "BYTES", str

    def fault(self, value: Any) -> str | None:
        if not isinstance(value, str):
            return f"is {brief(value)}, but must be a string."
        if len(value) > self.max_length:
            return f"has {len(value)} characters; send at most {self.max_length}."
        return None


@dataclass
class Word(OptionType):
    words: tuple[str, ...]
    datatype, python_type = "BYTES", str

    def fault(self, value: Any) -> str | None:
        return None if value in self.words else f"is {brief(value)}, but must be one of {', '.join(self.words)}."


@dataclass
class Json(Text):
    """`Options` holds it as JSON text, as the wire does. A caller gives the data, a pydantic model or that text."""

    kind: type = dict
    words: tuple[str, ...] = ()  # plain words that are accepted instead of JSON

    def fault(self, value: Any) -> str | None:
        expected = f"a JSON {'object' if self.kind is dict else 'list'}"
        expected += f" or one of {', '.join(self.words)}" if self.words else ""
        if not isinstance(value, str):
            return f"is {brief(value)}, but must be {expected}, of plain data."
        if value in self.words or len(value) > self.max_length:
            return super().fault(value)
        try:
            data = json.loads(value, parse_float=_finite, parse_constant=_finite)
        except RecursionError:
            return "is nested too deeply. Flatten it."
        except ValueError as error:
            return f"is {brief(value)}, but must be {expected}{'' if value.isidentifier() else f': {error}'}."
        return self.data_fault(data) if isinstance(data, self.kind) else f"is {brief(data)}, but must be {expected}."

    def data_fault(self, data: Any) -> str | None:
        return None

    def from_caller(self, value: Any) -> Any:
        data = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        try:
            return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        except (TypeError, ValueError):
            return value  # `fault` refuses it.
        except RecursionError:
            return ["nested too deeply"]


@dataclass
class Biases(Json):
    """A JSON object that maps token ids to numbers."""

    max_tokens: int = 0
    largest: float = 0

    def data_fault(self, data: Any) -> str | None:
        if len(data) > self.max_tokens:
            return f"has {len(data)} tokens; send at most {self.max_tokens}."
        for token, bias in data.items():
            is_id = token.isascii() and token.isdigit() and len(token) < 10
            if not is_id or Number(-self.largest, self.largest).fault(bias):
                return (
                    f"maps {brief(token)} to {brief(bias)}, "
                    f"but must map token ids to numbers from {-self.largest:g} to {self.largest:g}."
                )
        return None

    def from_caller(self, value: Any) -> Any:
        is_map = isinstance(value, Mapping)  # The ids may be numpy integers, which JSON does not take as keys.
        return super().from_caller({str(token): bias for token, bias in value.items()} if is_map else value)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{brief(text)} is not a finite number, so leave it out")
    return number


def _is_a(expected: type, kind: type) -> bool:
    return issubclass(kind, expected) and not issubclass(kind, bool)
