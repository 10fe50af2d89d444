"""Which backends compute a checkpoint faithfully. The others refuse it by name, and point to those."""

from collections.abc import Callable, Iterator

from .cpu import support as cpu
from .direct import llmapi_support, torch_support
from .errors import Finding
from .features import Refusal
from .plan import ModelPlan
from .tensorrt import support as tensorrt

# Each reads only the checkpoint's small files, so that any can be asked about any recipe's model.
_REFUSALS: dict[str, Callable[[ModelPlan], Iterator[Refusal]]] = {
    "tensorrt": tensorrt.refusals,
    "llmapi": llmapi_support.refusals,
    "torch": torch_support.refusals,
    "cpu": cpu.refusals,
}


def check_support(model: ModelPlan, backend: str) -> Iterator[Finding]:
    if refusals := list(_REFUSALS[backend](model)):
        others = elsewhere(model, backend)
        for refusal in refusals:
            yield Finding("error", f"The {model.label} {refusal.reason}.", f"{refusal.fix} {others}".strip())


def elsewhere(model: ModelPlan, backend: str) -> str:
    """A sentence that names the backends, other than this one, that take the model."""
    others = [name for name, refusals in _REFUSALS.items() if name != backend and not any(refusals(model))]
    if not others:
        return "No other backend runs it as it is."
    package = (
        " On torch, that format may need a further package."
        if "torch" in others and model.checkpoint.quantization
        else ""
    )
    return " or ".join(f"`backend: {name}`" for name in others) + f" runs it.{package}"
