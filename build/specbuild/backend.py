"""What a build needs from each backend."""

import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from specserve.runtime.manifest import EngineEntry

from .cache import Cache, Entry
from .errors import Finding
from .output import Staging
from .plan import ModelPlan, Plan, Role

_BACKENDS = {
    "cpu": ("specbuild.cpu.backend", "CpuBackend"),
    "tensorrt": ("specbuild.tensorrt.backend", "TensorRtBackend"),
    "llmapi": ("specbuild.direct.llmapi", "LlmApiBackend"),
    "torch": ("specbuild.direct.torch", "TorchBackend"),
}


class Backend(Protocol):
    instances: int  # of the public model
    gpus: list[int]  # that TensorRT-LLM runs on

    def check(self, building: bool) -> Iterable[Finding]:
        """What is wrong with the plan on this backend. It needs neither weights nor a GPU."""

    def check_machine(self) -> None:
        """Raise if engines cannot be built here."""

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        """The steps that `engine`, or only `convert`, would take."""

    def convert(self, model: ModelPlan) -> Entry: ...

    def engine(self, model: ModelPlan) -> Entry: ...

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        """Check engines that were built elsewhere, and return the plan as they allow it."""

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        """Put the engines, and any Triton models that run them, into a repository."""


def backend_for(plan: Plan, cache: Cache) -> Backend:
    module, name = _BACKENDS[plan.recipe.backend]
    backend: Backend = getattr(importlib.import_module(module), name)(plan, cache)
    return backend


def install_in_process(plan: Plan, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
    """For models that the public model loads itself."""
    installed = {}
    for model in plan.models:
        path = f"{plan.recipe.model_name}/1/{model.role}"
        staging.add(engines[model.role], path)
        installed[model.role] = model.manifest_entry(path)
    return installed
