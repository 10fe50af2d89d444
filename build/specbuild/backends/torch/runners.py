"""Which of the torch backend's two runners will serve a model, as far as a build can tell."""

from collections.abc import Iterator

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.backends.torch import TorchSettings
from specserve.runtime.backends.torch.fast import OLDEST_SM, obstacle

from ...errors import Finding
from ...models.plan import ModelPlan


def settings_of(model: ModelPlan, kv_tokens: int | None = None) -> TorchSettings:
    spec = model.spec
    return TorchSettings(
        spec.dtype, spec.device, spec.gpus, spec.compile, spec.trust_remote_code, spec.runner, kv_tokens
    )


def fast_obstacle(model: ModelPlan, gpu: Gpu | None) -> str | None:
    """Why the fast runner would not serve the model on this GPU, or None if it would."""
    if gpu and gpu.sm < OLDEST_SM:
        return f"the {gpu.name} is older than Ampere"
    return obstacle(model.checkpoint.config, settings_of(model))


def needs_fast_runner(model: ModelPlan) -> bool:
    return model.spec.runner == "fast" or model.spec.quantization == "int8"


def check_runner(model: ModelPlan, gpu: Gpu | None, on_gpu: bool) -> Iterator[Finding]:
    if not (reason := fast_obstacle(model, gpu)):
        return
    if needs_fast_runner(model):
        asked = (
            "runner is fast" if model.spec.runner == "fast" else "quantization is int8, which only the fast runner has"
        )
        message = f"{model.role}.{asked}, but that runner cannot serve the {model.label}, because {reason}."
        yield Finding("error", message, "Change the one or remove the other.")
    elif on_gpu and model.spec.runner == "auto":
        yield Finding("note", f"The {model.label} will run on the slower transformers runner, because {reason}.")
