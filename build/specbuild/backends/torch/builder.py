"""The torch backend's checks and settings."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from specserve.runtime.backends.torch import TorchSettings

from ...errors import Finding
from ...models.fitness import has_untrusted_code
from ...models.lengths import check_longrope
from ...models.memory import CUDA_BYTES, Footprint, host_memory, plan_memory
from ...models.plan import ModelPlan
from ...models.sizes import sizes_of
from ..support import check_support
from ..unconverted import UnconvertedBuilder
from .support import check_quantizer, stays_quantized


class TorchBuilder(UnconvertedBuilder):
    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from (refused := list(check_support(model, "torch")))
            if model.checkpoint.quantization and not refused:
                yield from check_quantizer(model, model.checkpoint.quantization)
            yield from _check_settings(model)
            yield from check_longrope(model)
        yield from self._check_memory()

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        spec = model.spec
        return asdict(TorchSettings(spec.dtype, spec.device, spec.gpus, spec.compile, spec.trust_remote_code))

    def _check_memory(self) -> Iterator[Finding]:
        sequences, (gpu, memory_gib) = self._plan.recipe.limits.max_batch_size, self._planned(0)
        on_gpus, on_cpu = [], {}
        for model in self._plan.models:
            spec, sizes = model.spec, sizes_of(model.checkpoint)
            expanded = replace(sizes, stored_layer_bytes=None)
            if spec.device == "cpu" or (spec.device == "auto" and not spec.gpus and memory_gib is None):
                each = 4 if spec.dtype in ("auto", "float32") else 2
                on_cpu[model.role] = (
                    expanded.weight_bytes(each, each),
                    sizes.kv_bytes_per_token(each) * model.max_seq_len,
                )
                continue
            dtype = model.checkpoint.dtype if spec.dtype == "auto" else spec.dtype
            each = 2 if dtype in ("float16", "bfloat16") else 4
            stored, weights = model.checkpoint.quantization, expanded.weight_bytes(each, each)
            if stored and stays_quantized(stored, gpu):
                weights = sizes.weight_bytes(stored.bits / 8, each)
            elif stored:
                yield Finding("note", f"transformers would expand the {stored.name} weights of the {model.label} here.")
            kv = sizes.kv_bytes_per_token(each) // spec.ranks
            on_gpus.append(
                Footprint(
                    model.role, spec.gpus or [0], weights / spec.ranks, CUDA_BYTES, max(kv, 1), model.max_seq_len + 1
                )
            )
        if on_gpus:
            yield from plan_memory(on_gpus, sequences, memory_gib, paged=False).findings
        if on_cpu:
            yield host_memory(on_cpu, sequences)


def _check_settings(model: ModelPlan) -> Iterator[Finding]:
    spec = model.spec
    if spec.device == "cpu" and spec.gpus:
        yield Finding("error", f"{model.role}.device is cpu, but {model.role}.gpus is {spec.gpus}.", "Keep one.")
    if spec.compile and spec.ranks > 1:
        yield Finding(
            "error", f"{model.role}.compile is set for a model on {spec.ranks} GPUs.", "Compile only a model on one."
        )
    if has_untrusted_code(model):
        fix = "If transformers lacks the model, read that code and set trust_remote_code: true."
        yield Finding(
            "warning", f"The {model.label} has Python code of its own (auto_map), which will not be run.", fix
        )


BUILDER = TorchBuilder
