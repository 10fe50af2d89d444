"""What a build needs from each backend."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from specserve.machine.checks import ThisMachine, require
from specserve.machine.gpu_catalog import Gpu, gpu_named
from specserve.runtime.api.manifest import EngineEntry, Footprint, Role, gpus_of
from specserve.runtime.backends import BACKENDS
from specserve.runtime.backends.hosting import Job

from ..errors import BuildError, Finding
from ..models.heads import HeadPlan
from ..models.plan import ModelPlan, Plan
from ..models.sizes import checkpoint_bytes
from ..store.cache import Cache, Entry
from ..store.output import Staging


@dataclass(frozen=True)
class BuildFootprint:
    """The bytes that a build takes."""

    disk: float
    host_memory: float = 0
    gpu_memory: float = 0  # for weights that it spreads over all the GPUs that it can see


@dataclass(frozen=True)
class Fidelity:
    """How far an engine is from the unquantized model."""

    kl_divergence: float  # the mean for a token, in nats
    same_first_choice: float  # the share of tokens
    tokens: int


class Builder(ABC):
    """Checks, builds and installs the models of one plan."""

    _MACHINE_ADVICE = ""  # ends the refusal of a machine that cannot build

    def __init__(self, plan: Plan, cache: Cache) -> None:
        self._plan, self._cache, self._machine = plan, cache, ThisMachine()

    @abstractmethod
    def footprint(self) -> list[Footprint]:
        """What each model takes as it is served. `check` and `deploy` both use this, and the manifest stores it."""

    def build_footprint(self) -> BuildFootprint:
        """By default, a build keeps what it downloads or merges and one copy of the engines, in little memory."""
        checkpoints = [model.checkpoint for model in self._plan.models]
        cached = sum(each.source.cached_copies * checkpoint_bytes(each) for each in checkpoints)
        return BuildFootprint(cached + sum(part.files for part in self.footprint()))

    @property
    def gpus(self) -> list[int]:
        return gpus_of(self.footprint())

    @abstractmethod
    def check(self, building: bool) -> Iterable[Finding]:
        """What is wrong with the plan on this backend. It needs neither weights nor a GPU."""

    def check_machine(self) -> None:
        """Raise if engines cannot be built here."""
        facts = self._machine.check(BACKENDS[self._plan.recipe.backend], Job(builds=True, gpus=self.gpus))
        require(facts, BuildError, self._MACHINE_ADVICE)

    @abstractmethod
    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        """The steps that `engine`, or only `convert`, would take."""

    def convert(self, model: ModelPlan) -> Entry:
        """The converted checkpoint. A backend that has no such stage gives its engine."""
        return self.engine(model)

    @abstractmethod
    def engine(self, model: ModelPlan) -> Entry:
        """The model's files in the form that the backend loads, from the cache if it has them."""

    def fidelity(self, engine: Entry) -> Fidelity | None:
        """What the build measured, if it quantized the model and could run it."""
        return None

    @abstractmethod
    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        """Check engines that were built elsewhere, and return the plan as they allow it."""

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        """Put the engines into a repository. By default they go inside the public model, which loads them itself."""
        installed = {}
        for model in self._plan.models:
            path = f"{self._plan.recipe.model_name}/1/{model.role}"
            staging.add(engines[model.role], path)
            installed[model.role] = model.manifest_entry(path)
        return installed

    def _planned_gpu(self, number: int) -> Gpu | None:
        """The recipe's model of GPU, or else this machine's GPU of that number."""
        if named := self._plan.recipe.gpu:
            return gpu_named(named)
        return self._machine.gpus[number] if number < len(self._machine.gpus) else None

    def _planned_gib(self, *numbers: int) -> float | None:
        """How much memory may be used on each of these GPUs, if that is known."""
        sizes = [gpu.memory_gib for number in numbers if (gpu := self._planned_gpu(number))]
        return self._plan.recipe.gpu_memory_gib or min(sizes, default=None)


class HeadBuilder(Protocol):
    """What a builder also has if its backend's record lists a head among its `draft_methods`."""

    def head_files(self, head: HeadPlan) -> Entry: ...

    def head_settings(self, head: HeadPlan) -> dict[str, Any]: ...

    def holds_head(self, head: HeadPlan, folder: Path) -> bool:
        """Whether a folder that was made earlier or elsewhere has what `head_files` would make."""


def builder_for(plan: Plan, cache: Cache) -> Builder:
    """Each backend's `builder` module names its class as `BUILDER`."""
    builder: Builder = importlib.import_module(f"..{plan.recipe.backend}.builder", __name__).BUILDER(plan, cache)
    return builder
