"""Which backends compute a checkpoint faithfully. The others refuse it by name, and point to those."""

import importlib
from collections.abc import Iterator

from specserve.runtime.backends import BACKENDS

from ..errors import Finding
from ..models.features import Refusal
from ..models.plan import ModelPlan


def _refusals(model: ModelPlan, backend: str) -> list[Refusal]:
    """A backend's `support` module reads only a checkpoint's small files, so it can be asked about any model."""
    return list(importlib.import_module(f"..{backend}.support", __name__).refusals(model))


def check_support(model: ModelPlan, backend: str) -> Iterator[Finding]:
    if refusals := _refusals(model, backend):
        others = elsewhere(model, backend)
        for refusal in refusals:
            yield Finding("error", f"The {model.label} {refusal.reason}.", f"{refusal.fix} {others}".strip())


def elsewhere(model: ModelPlan, backend: str) -> str:
    """A sentence that names the backends, other than this one, that take the model."""
    others = [name for name in BACKENDS if name != backend and not _refusals(model, name)]
    if not others:
        return "No other backend runs it as it is."
    sentence = " or ".join(f"`backend: {name}`" for name in others) + " runs it."
    for name in others:
        if model.checkpoint.quantization and BACKENDS[name].loads_with_transformers:
            sentence += f" On {name}, that format may need a further package."
    return sentence
