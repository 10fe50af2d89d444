"""Builds and installs the tensorrt backend's engines."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from specserve.launch.snapshot import LOGITS_TYPES
from specserve.machine.gpu_catalog import gpu_named, is_called
from specserve.runtime.api.manifest import EngineEntry, Footprint, Role, TensorRtEngine
from specserve.runtime.backends.tensorrt import TensorRtSettings
from specserve.runtime.backends.tensorrt.hosting import image_for

from ...errors import BuildError, Finding, listed, refuse_errors
from ...models.memory import MemoryPlan, plan_memory
from ...models.plan import ModelPlan, Plan
from ...models.sizes import checkpoint_bytes
from ...store.cache import Cache, Entry, read_json, write_json
from ...store.output import Staging
from ...store.templates import configure_draft, read_config, write_config
from ..builder import Builder, BuildFootprint
from ..support import check_support
from .built import GPU_FILE, BuiltEngine, fit_plan
from .checks import check_engine
from .conversion import calibration_samples, convert_command, converter_config, corrected, corrections, stage
from .settings import EngineSettings, footprint
from .toolchain import Toolchain, check_span, find_toolchain, run_child

# Part of every cache key. Raise it with any change to what the converter is asked to do.
CONVERSION_FORMAT = 1
_NEW_TIMINGS = "timing.cache"


class TensorRtBuilder(Builder):
    _MACHINE_ADVICE = (
        f"Build in {image_for()} on the GPU that will serve. "
        "Without one, --dry-run prints the commands, and --backend cpu builds for the CPU."
    )

    def __init__(self, plan: Plan, cache: Cache) -> None:
        super().__init__(plan, cache)
        self._engines = {model.role: EngineSettings(plan, model) for model in plan.models}

    def footprint(self) -> list[Footprint]:
        refuse_errors(finding for model in self._plan.models for finding in check_support(model, "tensorrt"))
        return [footprint(engine) for engine in self._engines.values()]

    def build_footprint(self) -> BuildFootprint:
        """The converter holds a whole checkpoint, and what it writes stays in the cache beside the engine."""
        sizes = {engine.model.role: checkpoint_bytes(engine.model.checkpoint) for engine in self._engines.values()}
        calibrated = max((sizes[role] for role, engine in self._engines.items() if engine.calibrates), default=0)
        converted = sum(part.files for part in self.footprint())
        return BuildFootprint(super().build_footprint().disk + converted, max(converted, *sizes.values()), calibrated)

    def check(self, building: bool) -> Iterator[Finding]:
        unsupported = [finding for model in self._plan.models for finding in check_support(model, "tensorrt")]
        yield from unsupported
        if not unsupported:
            for engine in self._engines.values():
                yield from check_engine(engine, self._planned_gpu(engine.gpus[0]), building)
            yield from self._memory.findings

    def check_machine(self) -> None:
        super().check_machine()
        for engine in self._engines.values():
            check_span([self._machine.gpus[number] for number in engine.gpus])
        named = self._plan.recipe.gpu
        planned = gpu_named(named or "")
        for gpu in (self._toolchain.gpus[number] for number in self.gpus):
            # A base model's name, such as H100, also stands for those of its variants that have as much memory.
            stands_for = planned and is_called(gpu, planned.name) and gpu.memory_gib >= 0.99 * planned.memory_gib
            if planned and gpu_named(gpu.name) != planned and not stands_for:
                raise BuildError(
                    f"The recipe's gpu is {named}, but this machine has {gpu.name}, and an engine runs only on "
                    "the model of GPU that built it. Build on that GPU, or change the recipe."
                )
        for engine in self._engines.values():
            for problem in engine.unfit_release(self._toolchain.version):
                raise BuildError(f"Cannot build the {engine.model.label}: {problem}.")

    def describe(self, model: ModelPlan, convert_only: bool) -> list[str]:
        engine, checkpoint = self._engines[model.role], f"{model.role}-checkpoint"
        build = _build_command("trtllm-build", engine, checkpoint, f"{model.role}-engine", "earlier-timing.cache")
        commands = [convert_command(engine, checkpoint), *([] if convert_only else [build])]
        steps = [f"# {model.label}, with its files linked into ./model", *map(shlex.join, commands)]
        if values := corrections(model):
            steps.insert(2, f"# then, in {checkpoint}/config.json: {json.dumps(values)}")
        return steps

    def convert(self, model: ModelPlan) -> Entry:
        engine, inputs = self._engines[model.role], self._conversion_inputs(model)

        def build(out: Path) -> None:
            with self._cache.scratch() as folder:
                stage(model, folder)
                self._run(f"Converting the {model.label}", convert_command(engine, out), engine, folder, inputs)
            for name in ("config.json", *(f"rank{n}.safetensors" for n in range(engine.tensor_parallel))):
                if not (out / name).is_file():
                    raise BuildError(f"The converter wrote no {name}. Its log is {self._cache.log_path(inputs)}")
            if corrections(model):
                write_json(out / "config.json", corrected(read_json(out / "config.json"), model))

        return self._cache.get_or_build(model.checkpoint.name, inputs, build)

    def engine(self, model: ModelPlan) -> Entry:
        engine, gpu = self._engines[model.role], self._build_gpu(model)
        inputs = {**self._conversion_inputs(model), "kind": "tensorrt engine", "flags": engine.build_flags()}
        timings = (
            self._cache.root / "timing" / f"{self._cache.key({'gpu': gpu, 'version': self._toolchain.version})}.cache"
        )

        def build(out: Path) -> None:
            checkpoint = self.convert(model).path
            command = _build_command(self._toolchain.trtllm_build, engine, checkpoint, out, timings)
            with self._cache.scratch() as folder:
                self._run(f"Building the {model.label}", command, engine, folder, inputs)
                if (folder / _NEW_TIMINGS).exists():
                    # It is replaced atomically, because another build may be reading it.
                    timings.parent.mkdir(exist_ok=True)
                    os.replace(folder / _NEW_TIMINGS, timings)
            if problems := list(BuiltEngine.read(out).unlike(engine)):
                raise BuildError(
                    f"trtllm-build did not make the {model.role} engine that was asked for: {listed(problems)}\n"
                    f"Look for warnings in {self._cache.log_path(inputs)}"
                )
            write_json(out / GPU_FILE, {"version": 1, "gpu": gpu})

        return self._cache.get_or_build(model.checkpoint.name, inputs, build)

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        return fit_plan(self._plan, {role: BuiltEngine.read(folder) for role, folder in folders.items()})

    def install(self, engines: Mapping[Role, Entry], staging: Staging) -> dict[Role, EngineEntry]:
        tokens, shares = self._memory.kv_tokens, self._memory.kv_shares
        return {
            role: _install_engine(self._engines[role], files, tokens[role], staging, shares.get(role))
            for role, files in engines.items()
        }

    @cached_property
    def _toolchain(self) -> Toolchain:
        return find_toolchain(self._machine.gpus)

    @cached_property
    def _memory(self) -> MemoryPlan:
        memory = self._planned_gib(*(engine.gpus[0] for engine in self._engines.values()))
        # The backend gives Triton's own process a CUDA context on GPU 0, wherever the engines are.
        return plan_memory(self.footprint(), self._plan.recipe.limits.max_batch_size, memory, server_gpu=0)

    def _build_gpu(self, model: ModelPlan) -> str:
        return self._toolchain.gpus[self._engines[model.role].gpus[0]].name

    def _conversion_inputs(self, model: ModelPlan) -> dict[str, Any]:
        texts = calibration_samples(model)
        tokenizer = model.checkpoint.tokenizer.files["tokenizer.json"]
        return {
            "kind": "tensorrt checkpoint",
            "format": CONVERSION_FORMAT,
            "weights": model.checkpoint.weight_digests(),
            "config": converter_config(model),
            "options": convert_command(self._engines[model.role], "out")[3:],
            "calibration": self._cache.key({"texts": texts, "by": self._cache.digest(tokenizer)}) if texts else None,
            **({"corrections": values} if (values := corrections(model)) else {}),
            "tensorrt_llm": self._toolchain.version,
            "gpu": self._build_gpu(model),  # Even a converted checkpoint is laid out for one model of GPU.
        }

    def _run(self, job: str, command: list[str], engine: EngineSettings, folder: Path, inputs: dict[str, Any]) -> None:
        run_child(job, command, folder, self._cache.log_path(inputs), self._toolchain.environment(engine.gpus))


def _build_command(
    program: str, engine: EngineSettings, source: Path | str, out: Path | str, timings: Path | str
) -> list[str]:
    paths = {
        "--checkpoint_dir": source,
        "--output_dir": out,
        "--input_timing_cache": timings,
        "--output_timing_cache": _NEW_TIMINGS,
    }
    return [program, *(str(part) for pair in paths.items() for part in pair), *engine.build_flags()]


def _install_engine(
    engine: EngineSettings, files: Entry, kv_tokens: int, staging: Staging, kv_share: float | None
) -> EngineEntry:
    """Write the `tensorrtllm` Triton model that runs an engine."""
    built, role = BuiltEngine.read(files.path), engine.model.role
    config = read_config("engine")
    config.name = f"{engine.plan.recipe.model_name}_{role}"
    config.max_batch_size = engine.max_batch_size
    for tensor in config.input:
        if tensor.name == "draft_logits":
            tensor.data_type = LOGITS_TYPES[built.facts["logits_dtype"]]
    if role == "draft":
        configure_draft(config)
    path, kv_tokens = f"{config.name}/1", min(kv_tokens, 2**31 - 1)
    parameters = {
        "gpt_model_path": path,
        "gpu_device_ids": ",".join(map(str, engine.gpus)),
        "max_tokens_in_paged_kv_cache": kv_tokens,
    }
    if windows := engine.attention_windows:
        parameters["max_attention_window_size"] = ",".join(map(str, windows))
    if kv_share is not None:
        parameters["kv_cache_free_gpu_mem_fraction"] = f"{kv_share:.6g}"
    for key, value in parameters.items():
        config.parameters[key].string_value = str(value)
    write_config(config, staging.root)
    staging.add(files, path)
    named = gpu_named(engine.plan.recipe.gpu or "")
    details = TensorRtEngine(
        triton_model=config.name,
        version=built.version,
        gpu_name=built.gpu_name or (named.name if named else None),
        gpus=engine.gpus,
        padded_vocab_size=built.padded_vocab_size,
        logits_dtype=built.facts["logits_dtype"],
        bytes_per_gpu=int(footprint(engine).weights),
    )
    settings = TensorRtSettings(
        takes_bias=built.facts["vocab_size"] == built.padded_vocab_size,
        kv_tokens=kv_tokens,
        max_num_tokens=built.facts["max_num_tokens"],
    )
    return replace(engine.model.manifest_entry(path), tensorrt=details, settings=asdict(settings))


BUILDER = TensorRtBuilder
