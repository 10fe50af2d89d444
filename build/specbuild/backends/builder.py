"""What a build needs from each backend."""

import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from specserve.runtime.api.manifest import EngineEntry

from ..errors import Finding
from ..models.heads import HeadPlan
from ..models.plan import ModelPlan, Plan, Role
from ..store.cache import Cache, Entry
from ..store.output import Staging


class Builder(Protocol):
    instances: int  # of the public model
    gpus: list[int]  # the GPUs that TensorRT-LLM runs on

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


class HeadBuilder(Builder, Protocol):
    """The builder of a backend whose record lists a head among its `draft_methods`."""

    def head_files(self, head: HeadPlan) -> Entry: ...

    def head_settings(self, head: HeadPlan) -> dict[str, Any]: ...


def builder_for(plan: Plan, cache: Cache) -> Builder:
    """Each backend's `builder` module names its class as `BUILDER`."""
    builder: Builder = importlib.import_module(f"..{plan.recipe.backend}.builder", __name__).BUILDER(plan, cache)
    return builder


def install_in_process(plan: Plan, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
    """For models that the public model loads itself."""
    installed = {}
    for model in plan.models:
        path = f"{plan.recipe.model_name}/1/{model.role}"
        staging.add(engines[model.role], path)
        installed[model.role] = model.manifest_entry(path)
    return installed
