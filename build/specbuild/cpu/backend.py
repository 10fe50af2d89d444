"""Builds and installs the cpu backend's engines."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from specserve.extras import require_extra
from specserve.runtime.manifest import EngineEntry

from ..cache import Cache, Entry
from ..errors import Finding
from ..output import Staging
from ..plan import ModelPlan, Plan, Role
from .support import check_support

# Part of every cache key. Raise it with any change to the graph or to the numbers in it.
ENGINE_FORMAT = 1


class CpuBackend:
    def __init__(self, plan: Plan, cache: Cache) -> None:
        self._plan = plan
        self._cache = cache

    def check(self) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from check_support(model)

    def check_machine(self) -> None:
        require_extra("cpu", "Building for the cpu backend")

    def describe(self, model: ModelPlan) -> list[str]:
        return [f"# {model.label}: write an ONNX graph (quantization: {model.quantization}), in this process"]

    def engine(self, model: ModelPlan) -> Entry:
        def build(folder: Path) -> None:
            from .graph import write_engine
            from .weights import Weights

            weights = Weights(model.checkpoint.fetch_weights(), model.checkpoint.name)
            int8 = model.quantization == "int8"
            write_engine(model.architecture, weights, int8, folder, f"Building the {model.label}")

        inputs = {
            "kind": "cpu engine",
            "format": ENGINE_FORMAT,
            "weights": model.checkpoint.weight_digests(),
            "architecture": asdict(model.architecture),
            "quantization": model.quantization,
        }
        return self._cache.get_or_build(model.checkpoint.name, inputs, build)

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        installed = {}
        for model in self._plan.models:
            path = f"{self._plan.recipe.model_name}/1/{model.role}"
            staging.link(engines[model.role].path, engines[model.role].files, path)
            installed[model.role] = model.manifest_entry(path)
        return installed
