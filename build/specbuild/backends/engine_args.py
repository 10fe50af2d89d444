"""Checks a recipe's `engine_args`. A key inside a section is written with dots, as in `kv_cache_config.dtype`."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from specserve.runtime.api.errors import brief

from ..errors import Finding


def section(name: str, **keys: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in keys.items()}


def flattened(arguments: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        found |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return found


@dataclass(frozen=True)
class EngineArguments:
    """An engine's arguments. One that is in none of these tables is refused, since nobody has judged it."""

    engine: str
    allowed: Mapping[str, Any]  # with the type of each one's values
    from_recipe: Mapping[str, str]  # with the recipe's key that sets each
    refused: Mapping[str, str]  # with the reason, as a clause that follows "it", such as "would change the answers"

    def check(self, arguments: Mapping[str, Any], prefix: str = "") -> Iterator[Finding]:
        known = [*self.allowed, *self.from_recipe, *self.refused]
        for name, value in arguments.items():
            key = f"{prefix}{name}"
            said = f"engine_args has {brief(key)} with the value {brief(value)}"
            inner = [each.removeprefix(f"{key}.") for each in known if each.startswith(f"{key}.")]
            if "." in name:
                yield Finding("error", f"{said}.", "Write a section's keys indented below it, without dots.")
            elif key in self.from_recipe:
                yield Finding("error", f"{said}, but the recipe sets that.", f"Use {self.from_recipe[key]} instead.")
            elif key in self.refused:
                yield Finding("error", f"{said}, but it {self.refused[key]}.", "Remove it.")
            elif inner and isinstance(value, dict):
                yield from self.check(value, f"{key}.")
            elif inner:
                yield Finding("error", f"{said}, but it is a section.", f"Put its keys, such as {inner[0]}, below it.")
            elif key in self.allowed:
                try:
                    TypeAdapter(self.allowed[key]).validate_python(value, strict=True)
                except ValidationError as error:
                    yield Finding("error", f"{said}, which it may not have here.", f"{error.errors()[0]['msg']}.")
            else:
                near = difflib.get_close_matches(key.lstrip("-").replace("-", "_"), known, n=1, cutoff=0.75)
                message = f"{said}, which is not an argument of {self.engine} that is known to be safe here."
                yield Finding("error", message, f"Did you mean {near[0]}?" if near else "Remove it.")
