"""What the backends share whose engine schedules and speculates by itself."""

from collections.abc import Mapping
from typing import Any


def draft_schedule(length: int, max_batch_size: int, verified_tokens: int | None) -> dict[int, int]:
    """The draft length for up to so many requests, halved whenever a step would verify more than `verified_tokens`.

    Drafts are nearly free only while a step is bound by reading the weights, so they get shorter under load.
    Past the last key nothing is drafted. It is empty if even a full batch can have full drafts.
    """
    if not verified_tokens or max_batch_size * (length + 1) <= verified_tokens:
        return {}
    schedule: dict[int, int] = {}
    while length:
        # The engine captures a CUDA graph for each key, so none may be larger than a batch.
        schedule.setdefault(min(max(verified_tokens // (length + 1), 1), max_batch_size), length)
        length //= 2
    return schedule


def merged(arguments: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """An engine's arguments with further ones, section by section."""
    both = {name for name, value in more.items() if isinstance(value, dict) and isinstance(arguments.get(name), dict)}
    return {**arguments, **more, **{name: merged(arguments[name], more[name]) for name in both}}
