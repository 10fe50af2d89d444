"""Builds and installs the cpu backend's engines."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from specserve.extras import require_extra
from specserve.runtime.api.manifest import EngineEntry

from ...errors import Finding, RecipeError
from ...models.memory import host_memory
from ...models.plan import ModelPlan, Plan, Role
from ...models.sizes import sizes_of
from ...store.cache import Cache, Entry, read_json
from ...store.output import Staging
from ..builder import install_in_process
from ..support import check_support
from .spec import ENGINE_FORMAT, engine_spec


class CpuBuilder:
    def __init__(self, plan: Plan, cache: Cache) -> None:
        self._plan = plan
        self._cache = cache
        self.instances = 1  # The public model holds the weights, so there is only one instance.
        self.gpus: list[int] = []

    def check(self, building: bool) -> Iterator[Finding]:
        needs = {}
        for model in self._plan.models:
            yield from check_support(model, "cpu")
            sizes, each = sizes_of(model.checkpoint), 1 if model.quantization == "int8" else 4
            needs[model.role] = sizes.weight_bytes(each, each), sizes.kv_bytes_per_token(4) * model.max_seq_len
        yield host_memory(needs, self._plan.recipe.limits.max_batch_size)

    def check_machine(self) -> None:
        require_extra("cpu", "Building for the cpu backend")

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        return [f"# {model.label}: write an ONNX graph (quantization: {model.quantization}), in this process"]

    def convert(self, model: ModelPlan) -> Entry:
        return self.engine(model)  # the graph is written in one step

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

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        for model in self._plan.models:
            folder = folders[model.role]
            found, wanted = (
                read_json(folder / "engine.json"),
                engine_spec(model.architecture, model.quantization == "int8"),
            )
            differing = [key for key in wanted if found.get(key) != wanted[key]]
            if differing := differing + [f for f in ("model.onnx", "weights.bin") if not (folder / f).is_file()]:
                raise RecipeError(
                    f"{folder} is not a cpu engine of the {model.label}: check its {differing[0]}. "
                    "Make one with `specserve engines`."
                )
        return self._plan

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        return install_in_process(self._plan, engines, staging)


BUILDER = CpuBuilder
