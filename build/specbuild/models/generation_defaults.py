"""The sampling settings in a checkpoint's generation_config.json, which the OpenAI routes take as their defaults."""

from collections.abc import Iterator
from typing import Any

from specserve.runtime.api.options import OPTIONS
from specserve.runtime.backends.record import Backend

from ..errors import Finding
from .checkpoint import Checkpoint

_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def generation_defaults(checkpoint: Checkpoint, backend: Backend) -> dict[str, float]:
    """The settings that the backend always accepts. Others are left out, so that no default gets a request refused."""
    return {
        name: value
        for name, value in _stated(checkpoint).items()
        if name in backend.options and name not in backend.doubtful_options and not OPTIONS[name].type.fault(value)
    }


def check_generation_defaults(checkpoint: Checkpoint, backend: Backend) -> Iterator[Finding]:
    stated, used = _stated(checkpoint), generation_defaults(checkpoint, backend)
    if used:
        yield Finding("note", f"The OpenAI routes will default to {_listed(used)}, from generation_config.json.")
    if unused := {name: value for name, value in stated.items() if name not in used and value != OPTIONS[name].default}:
        yield Finding(
            "note",
            f"generation_config.json also has {_listed(unused)}, "
            f"which the {backend.name} backend may refuse, so it is no default.",
        )


def _stated(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.read_json("generation_config.json")
    stated = {name: config[name] for name in _NAMES if config.get(name) is not None}
    return stated | {"temperature": 0} if config.get("do_sample") is False else stated


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value!r}" for name, value in values.items())
