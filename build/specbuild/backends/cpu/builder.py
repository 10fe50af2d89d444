"""Builds and installs the cpu backend's engines."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from specserve.runtime.api.manifest import EngineEntry, Footprint, Role
from specserve.runtime.backends.cpu import ENGINE_FORMAT, compiler

from ...errors import Finding, RecipeError
from ...migrations import is_format_1
from ...models.memory import host_memory
from ...models.plan import ModelPlan, Plan
from ...models.sizes import sizes_of
from ...store.cache import Entry, read_json
from ...store.kernels import cached_kernels
from ...store.output import Staging
from ..builder import Builder
from ..support import check_support
from .support import engine_spec


class CpuBuilder(Builder):
    def footprint(self) -> list[Footprint]:
        return [_footprint(model) for model in self._plan.models]

    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from check_support(model, "cpu")
        yield host_memory(self.footprint(), self._plan.recipe.limits.max_batch_size)

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        return [f"# {model.label}: write an engine (quantization: {model.quantization}), in this process"]

    def engine(self, model: ModelPlan) -> Entry:
        inputs = {
            "kind": "cpu engine",
            "format": ENGINE_FORMAT,
            "weights": model.checkpoint.weight_digests(),
            "architecture": asdict(model.architecture),
            "quantization": model.quantization,
        }
        older = self._cache.find(inputs | {"format": 1})  # An engine of format 1 spares us the download.

        def build(folder: Path) -> None:
            from ...migrations.cpu_engine import convert_engine
            from .conversion import Weights, write_engine

            if older:
                convert_engine(older.path, folder)
            else:
                weights = Weights(model.checkpoint.fetch_weights(), model.checkpoint.name)
                int8 = model.quantization == "int8"
                write_engine(model.architecture, weights, int8, folder, f"Building the {model.label}")

        entry = self._cache.get_or_build(model.checkpoint.name, inputs, build)
        return replace(entry, hit=entry.hit or bool(older))

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        """A recipe that leaves out a model's quantization takes the engine's."""
        from ...migrations.cpu_engine import converted_spec

        adopted: dict[str, Any] = {}
        for model in self._plan.models:
            folder = folders[model.role]
            found = converted_spec(folder) if is_format_1(folder) else read_json(folder / "engine.json")
            int8 = (model.spec.quantization or found.get("quantization")) == "int8"
            wanted = engine_spec(model.architecture, int8)
            differing = [key for key in wanted if found.get(key) != wanted[key]]
            if differing := differing + ([] if (folder / "weights.bin").is_file() else ["weights.bin"]):
                raise RecipeError(
                    f"{folder} is not a cpu engine of the {model.label}: check its {differing[0]}. "
                    "Make one with `specserve engines`."
                )
            adopted[model.role] = replace(model, quantization=wanted["quantization"])
        return replace(self._plan, **adopted)

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        self.check_machine()
        older = {role: entry for role, entry in engines.items() if is_format_1(entry.path)}
        emptied = {role: replace(entry, files={}) for role, entry in older.items()}
        installed = super().install({**engines, **emptied}, staging)
        for role, entry in older.items():
            from ...migrations.cpu_engine import convert_engine

            convert_engine(entry.path, staging.root / installed[role].path)
        kernels = PurePosixPath(installed["target"].path).with_name(compiler.FOLDER)
        staging.add(cached_kernels(self._cache), str(kernels))
        return installed


def _footprint(model: ModelPlan) -> Footprint:
    """An engine keeps the embeddings in the checkpoint's type, and always has an LM head of its own."""
    checkpoint, sizes = model.checkpoint, sizes_of(model.checkpoint)
    wide = 2 if checkpoint.dtype in ("bfloat16", "float16") else 4
    each = 1 if model.quantization == "int8" else wide
    weights = sizes.layer_bytes(each) + checkpoint.vocab_size * (checkpoint.setting("hidden_size") or 0) * (wide + each)
    return Footprint(model.role, [], weights, 0, sizes.kv_bytes_per_token(2), model.max_seq_len, files=weights)


BUILDER = CpuBuilder
