"""Builds and installs the cpu backend's engines."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from specserve.extras import require_extra
from specserve.progress import waiting
from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends.cpu import ENGINE_FORMAT, compiler

from ...errors import Finding, RecipeError
from ...models.memory import host_memory
from ...models.plan import ModelPlan, Plan, Role
from ...models.sizes import sizes_of
from ...store.cache import Cache, Entry, read_json
from ...store.output import Staging
from ..builder import install_in_process
from ..support import check_support
from .spec import FORMAT_1_KEYS, engine_spec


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
            sizes, each = sizes_of(model.checkpoint), _bytes_per_weight(model)
            needs[model.role] = sizes.weight_bytes(each, each), sizes.kv_bytes_per_token(2) * model.max_seq_len
        yield host_memory(needs, self._plan.recipe.limits.max_batch_size)

    def check_machine(self) -> None:
        require_extra("cpu", "Building for the cpu backend")
        compiler.require_compiler()

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        return [f"# {model.label}: write an engine (quantization: {model.quantization}), in this process"]

    def convert(self, model: ModelPlan) -> Entry:
        return self.engine(model)  # the engine is written in one step

    def engine(self, model: ModelPlan) -> Entry:
        def build(folder: Path) -> None:
            from .conversion import write_engine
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
        # An entry of format 1 has the same weights, and the runtime reads it as it is.
        return self._cache.find(inputs | {"format": 1}) or self._cache.get_or_build(
            model.checkpoint.name, inputs, build
        )

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        for model in self._plan.models:
            folder = folders[model.role]
            found, wanted = (
                read_json(folder / "engine.json"),
                engine_spec(model.architecture, model.quantization == "int8"),
            )
            is_old = found.get("version") == 1
            differing = [key for key in (FORMAT_1_KEYS if is_old else wanted) if found.get(key) != wanted[key]]
            files = ("model.onnx", "weights.bin") if is_old else ("weights.bin",)
            if differing := differing + [name for name in files if not (folder / name).is_file()]:
                raise RecipeError(
                    f"{folder} is not a cpu engine of the {model.label}: check its {differing[0]}. "
                    "Make one with `specserve engines`."
                )
        return self._plan

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        installed = install_in_process(self._plan, engines, staging)
        staging.add(self._kernels(), str(PurePosixPath(installed["target"].path).with_name(compiler.FOLDER)))
        return installed

    def _kernels(self) -> Entry:
        def build(folder: Path) -> None:
            with waiting("Compiling the kernels"):
                compiler.write_kernels(folder)

        self.check_machine()
        inputs = {"kind": "cpu kernels", **compiler.identity(), "compiler": version("ziglang")}
        return self._cache.get_or_build(compiler.host_target(), inputs, build)


def _bytes_per_weight(model: ModelPlan) -> int:
    if model.quantization == "int8":
        return 1
    return 2 if model.checkpoint.dtype in ("bfloat16", "float16") else 4


BUILDER = CpuBuilder
