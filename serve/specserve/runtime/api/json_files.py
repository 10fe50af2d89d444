"""Parses the JSON in a user's file, with a limit on how deeply it is nested."""

import json
from typing import Any

MAX_DEPTH = 128  # Copying or printing a value recurses too, and overflows the stack sooner than parsing it does.
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def parse_json(content: str | bytes) -> Any:
    """Like json.loads, but deep nesting is a ValueError too."""
    try:
        return checked_depth(json.loads(content))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def checked_depth(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, (list, dict))]
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)
