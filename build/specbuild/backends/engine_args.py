"""Checks a recipe's `engine_args`. A key inside a section is written with dots, as in `kv_cache_config.dtype`."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from specserve.runtime.api.errors import brief

from ..errors import Finding


@dataclass(frozen=True)
class EngineArguments:
    """An engine's arguments. One that is in none of these tables is refused, since nobody has judged it."""

    engine: str
    allowed: Collection[str]  # If a whole section is here, so is all that it holds, unless another table has it.
    from_recipe: Mapping[str, str]  # with the recipe's key that sets each
    refused: Mapping[str, str]  # with the reason, as a clause that follows "it", such as "would change the answers"

    def check(self, arguments: Mapping[str, Any], section: str = "", is_allowed: bool = False) -> Iterator[Finding]:
        known = [*self.allowed, *self.from_recipe, *self.refused]
        for name, value in arguments.items():
            key = f"{section}{name}"
            said = f"engine_args has {brief(key)} with the value {brief(value)}"
            if "." in name:
                yield Finding("error", f"{said}.", "Write a section's keys indented below it, without dots.")
            elif key in self.from_recipe:
                yield Finding("error", f"{said}, but the recipe sets that.", f"Use {self.from_recipe[key]} instead.")
            elif key in self.refused:
                yield Finding("error", f"{said}, but it {self.refused[key]}.", "Remove it.")
            elif inner := [each for each in known if each.startswith(f"{key}.")]:
                if isinstance(value, dict):
                    yield from self.check(value, f"{key}.", is_allowed or key in self.allowed)
                else:
                    example = inner[0].removeprefix(f"{key}.")
                    yield Finding(
                        "error", f"{said}, but it is a section.", f"Put its keys, such as {example}, below it."
                    )
            elif not (is_allowed or key in self.allowed):
                near = difflib.get_close_matches(key.lstrip("-").replace("-", "_"), known, n=1, cutoff=0.75)
                message = f"{said}, which is not an argument of {self.engine} that is known to be safe here."
                yield Finding("error", message, f"Did you mean {near[0]}?" if near else "Remove it.")
