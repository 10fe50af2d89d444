"""Reads the values of a config.json, and refuses one of the wrong type by its key."""

import math
from dataclasses import dataclass

from ..errors import RecipeError
from .config import Config, bad_value

MOST_LAYERS, _LARGEST_BLOCK = 64, 256


@dataclass(frozen=True)
class Settings:
    values: Config
    name: str  # of the checkpoint

    def number(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or (key in self.values and value < 1):
            raise self.bad_value(key, value, "a positive integer")
        return value

    def count(self, key: str) -> int:
        """0 if it is left out."""
        if type(value := self.values.get(key, 0)) is not int or value < 0:
            raise self.bad_value(key, value, "a whole number")
        return value

    def real(self, key: str, default: float) -> float:
        value = self.values.get(key, default)
        if key in self.values and not (type(value) in (int, float) and 0 < value < math.inf):
            raise self.bad_value(key, value, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.bad_value(key, value, "true or false")
        return value

    def section(self, key: str) -> "Settings":
        if not isinstance(value := self.values.get(key) or {}, dict):
            raise self.bad_value(key, value, "an object")
        return Settings(without_nulls(value), self.name)

    def block_size(self, key: str = "block_size") -> int:
        if type(size := self.values.get(key)) is not int or not 2 <= size <= _LARGEST_BLOCK:
            raise self.bad_value(key, size, f"a whole number from 2 to {_LARGEST_BLOCK}")
        return size

    def layer_ids(self, key: str) -> list[int]:
        ids = self.values.get(key)
        if not (isinstance(ids, list) and ids and all(type(each) is int for each in ids) and len(set(ids)) == len(ids)):
            raise self.bad_value(key, ids, "a list of different layers")
        return ids

    def confidence_inputs(self, width: int, markov_rank: int) -> int:
        """The width of what DSpark's confidence head reads, or 0 if there is none."""
        return self.flag("enable_confidence_head") * (width + markov_rank * self.flag("confidence_head_with_markov"))

    def first_of(self, *keys: str) -> str:
        """The first of these keys that is set, or else the last, for an error to name."""
        return next((key for key in keys if key in self.values), keys[-1])

    def bad_value(self, key: str, value: object, kind: str) -> RecipeError:
        return bad_value(key, value, self.name, kind)


def without_nulls(config: Config) -> Config:
    """Some exporters write null for every key that they lack."""
    return {key: value for key, value in config.items() if value is not None}
