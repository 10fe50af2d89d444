"""What a build needs from each backend."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Protocol

from specserve.runtime.manifest import EngineEntry

from .cache import Cache, Entry
from .errors import Finding
from .output import Staging
from .plan import ModelPlan, Plan, Role

_BACKENDS = {"cpu": ("specbuild.cpu.backend", "CpuBackend")}


class Backend(Protocol):
    def check(self) -> Iterable[Finding]:
        """What is wrong with the plan on this backend. It needs neither weights nor a GPU."""

    def check_machine(self) -> None:
        """Raise if engines cannot be built here."""

    def describe(self, model: ModelPlan) -> list[str]:
        """The steps that `engine` would take."""

    def engine(self, model: ModelPlan) -> Entry: ...

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        """Put the engines, and any Triton models that run them, into a repository."""


def backend_for(plan: Plan, cache: Cache) -> Backend:
    module, name = _BACKENDS[plan.recipe.backend]
    backend: Backend = getattr(importlib.import_module(module), name)(plan, cache)
    return backend
