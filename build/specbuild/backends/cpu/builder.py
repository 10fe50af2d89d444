"""Builds and installs the cpu backend's engines."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import Any

from specserve.bench.prompts import PromptFileError, read_prompts
from specserve.runtime.api.heads import LM_HEAD
from specserve.runtime.api.manifest import EngineEntry, Footprint, Role
from specserve.runtime.backends.cpu import CALIBRATED_FORMAT, ENGINE_FORMAT, UNQUANTIZED_FORMAT, compiler
from specserve.runtime.engine.runner import STATES_PER_SLOT

from ...errors import Finding, RecipeError
from ...migrations import is_format_1
from ...models.features import check_longrope
from ...models.heads import HeadPlan
from ...models.heads.sizes import head_sizes, own_parameters
from ...models.layers import Decoder
from ...models.memory import host_memory
from ...models.plan import ModelPlan, Plan
from ...models.sizes import sizes_of
from ...store.cache import Entry, read_json
from ...store.kernels import cached_kernels
from ...store.output import Staging
from ..builder import Builder, BuildFootprint, Fidelity
from ..support import check_support
from .heads import head_layout
from .support import checked_family

_CALIBRATION_METHOD = 1  # It is part of the cache key, so raise it with any change to how weights are rounded.
_CALIBRATION_MEMORY = 1.5  # times the unquantized engine, for its KV cache and the logits to compare with
_WEIGHT_BYTES = {"int8": 1, "int4": 0.5 + 1 / 32}


class CpuBuilder(Builder):
    def footprint(self) -> list[Footprint]:
        parts = [_footprint(model) for model in self._plan.models]
        if (head := self._plan.head) and (shape := head.computed_shape):
            # The hidden states that the target keeps for a head count as its KV cache.
            kv = head_sizes(shape).kv_bytes_per_token(2) + 4 * len(shape.taps) * shape.target_hidden_size
            weights = own_parameters(head, is_split=False) * _WEIGHT_BYTES.get(self._head_quantization(head), 2)
            parts.append(Footprint("draft", [], weights, 0, kv, head.max_seq_len, files=weights))
        return parts

    def build_footprint(self) -> BuildFootprint:
        """Calibration runs one unquantized model at a time, and keeps its matrices' inputs on disk beside it."""
        rounded = [model for model in self._plan.models if model.quantization != "none"]
        largest = max((_footprint(replace(model, quantization="none")).files for model in rounded), default=0)
        return BuildFootprint(super().build_footprint().disk + 2 * largest, _CALIBRATION_MEMORY * largest)

    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from check_support(model, "cpu")
            yield from check_longrope(model, "past {} tokens, so a long answer's cached keys would no longer fit")
            if building and model.spec.calibration:
                yield from _check_calibration(model, Path(model.spec.calibration))
        yield host_memory(self.footprint(), self._plan.recipe.limits.max_batch_size)

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        return [f"# {model.label}: write an engine (quantization: {model.quantization}), in this process"]

    def engine(self, model: ModelPlan) -> Entry:
        family = checked_family(model.checkpoint)
        inputs = {
            "kind": "cpu engine",
            "format": family.layout.shape.spec(model.quantization)["version"],
            "weights": model.checkpoint.weight_digests(),
            "architecture": family.identity,
            "quantization": model.quantization,
        }
        if model.quantization != "none":
            return self._quantized_engine(model, inputs)
        older = self._cache.find(inputs | {"format": 1})  # An engine of format 1 spares us the download.

        def build(folder: Path) -> None:
            from ...migrations.cpu_engine import convert_engine

            convert_engine(older.path, folder) if older else _convert(model, folder)

        entry = self._cache.get_or_build(model.checkpoint.name, inputs, build)
        return replace(entry, hit=entry.hit or bool(older))

    def _quantized_engine(self, model: ModelPlan, inputs: dict[str, Any]) -> Entry:
        from .texts import texts_for

        texts = texts_for(model, self._plan.chat_for(model))

        def build(folder: Path) -> None:
            from .quantized import write_quantized

            kernels = cached_kernels(self._cache).path
            with self._cache.scratch() as unquantized:
                _convert(model, unquantized)
                write_quantized(unquantized, model.quantization, texts, kernels, folder, model.label)

        calibration = {"method": _CALIBRATION_METHOD, "texts": self._cache.key(asdict(texts))}
        inputs = inputs | {"calibration": calibration}
        return self._cache.get_or_build(model.checkpoint.name, inputs, build)

    def head_files(self, head: HeadPlan) -> Entry:
        assert head.computed_shape
        quantization = self._head_quantization(head)

        def build(folder: Path) -> None:
            from .head_conversion import write_head

            with self._cache.scratch() as scratch:
                write_head(head, quantization, scratch, folder)

        inputs = {"kind": "cpu head", "format": ENGINE_FORMAT, "weights": head.checkpoint.weight_digests()}
        inputs |= {"shape": asdict(head.computed_shape), "quantization": quantization}
        return self._cache.get_or_build(head.checkpoint.name, inputs, build)

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return {}

    def holds_head(self, head: HeadPlan, folder: Path) -> bool:
        assert head.computed_shape
        found = read_json(folder / "engine.json")
        wanted = head_layout(head.computed_shape, [LM_HEAD] * ("head" in found.get("tensors", ()))).shape.spec("none")
        return (folder / "weights.bin").is_file() and all(
            found.get(key) == wanted[key] for key in wanted.keys() - {"quantization"}
        )

    def _head_quantization(self, head: HeadPlan) -> str:
        """A head is a small part of a round, so int4 would gain it little."""
        return "none" if "none" in (head.spec.quantization, self._plan.target.quantization) else "int8"

    def fidelity(self, engine: Entry) -> Fidelity | None:
        measured = read_json(engine.path / "engine.json").get("fidelity")
        return Fidelity(**measured) if measured else None

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        """A recipe that leaves out a model's quantization takes the engine's."""
        from ...migrations.cpu_engine import converted_spec

        adopted: dict[str, Any] = {}
        for model in self._plan.models:
            folder = folders[model.role]
            found = converted_spec(folder) if is_format_1(folder) else read_json(folder / "engine.json")
            quantization = model.spec.quantization or found.get("quantization")
            wanted = checked_family(model.checkpoint).layout.shape.spec(
                quantization if quantization in _WEIGHT_BYTES else "none"
            )
            # Format 2 has int8 too, without calibration.
            if found.get("version") == UNQUANTIZED_FORMAT and wanted["version"] == CALIBRATED_FORMAT:
                wanted["version"] = UNQUANTIZED_FORMAT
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


def _convert(model: ModelPlan, folder: Path) -> None:
    from .conversion import Weights, write_engine

    weights = Weights(model.checkpoint.fetch_weights(), model.checkpoint.name)
    write_engine(checked_family(model.checkpoint), weights, folder, f"Building the {model.label}")


def _check_calibration(model: ModelPlan, file: Path) -> Iterator[Finding]:
    if model.quantization == "none":
        advice = f"Remove it, or set {model.role}.quantization to int8 or int4."
        yield Finding("error", f"{model.role}.calibration is set, but quantization none uses none.", advice)
        return
    try:
        read_prompts(file)
    except PromptFileError as error:
        yield Finding("error", f"{model.role}.calibration: {error}")


def _footprint(model: ModelPlan) -> Footprint:
    """An engine keeps the embeddings in the checkpoint's type, and always has an LM head of its own."""
    checkpoint, sizes = model.checkpoint, sizes_of(model.checkpoint, text_only=True)
    wide = 2 if checkpoint.dtype in ("bfloat16", "float16") else 4
    each = _WEIGHT_BYTES.get(model.quantization, wide)
    table = checkpoint.vocab_size * (checkpoint.setting("hidden_size") or 0)
    weights = sizes.layer_bytes(each) + table * (wide + max(each, 1))  # The LM head of int4 is in int8.
    files = weights + Decoder(checkpoint).layer_embeddings * wide  # Those stay on disk.
    states = STATES_PER_SLOT * math.ceil(sum(layer.state.bytes(4) for layer in sizes.stack if layer.state))
    kv = sizes.kv_bytes_per_token(2)
    return Footprint(model.role, [], weights, 0, kv, model.max_seq_len, files=files, request_bytes=states)


BUILDER = CpuBuilder
