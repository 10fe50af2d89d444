"""The torch backend's checks and settings."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.backends.torch import heads
from specserve.runtime.backends.torch.fast import PAGE, workspace_bytes
from specserve.runtime.engine.blocks import pages_for

from ...errors import Finding
from ...models.heads.sizes import head_sizes, own_parameters
from ...models.lengths import check_longrope
from ...models.memory import CUDA_BYTES, Footprint, MemoryPlan, host_memory, plan_memory
from ...models.plan import ModelPlan
from ...models.sizes import gpu_bytes_per_weight, sizes_of
from ..support import check_support
from ..unconverted import UnconvertedBuilder
from .runners import check_runner, fast_obstacle, needs_fast_runner, settings_of
from .support import check_own_code, check_quantizer, stays_quantized


class TorchBuilder(UnconvertedBuilder):
    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from (refused := list(check_support(model, "torch")))
            if model.checkpoint.quantization and not refused:
                yield from check_quantizer(model, model.checkpoint.quantization)
            yield from _check_settings(model)
            yield from check_own_code(model)
            yield from check_longrope(model)
            yield from check_runner(model, self._gpu, self._is_on_gpu(model))
            yield from self._check_expansion(model)
        yield from self._memory.findings
        on_cpu = {model.role: _on_cpu(model) for model in self._plan.models if not self._is_on_gpu(model)}
        if (gib := self._plan.recipe.gpu_memory_gib) and len(on_cpu) == len(self._plan.models):
            yield Finding("error", f"gpu_memory_gib is {gib:g}, but every model's device is cpu.", "Remove it.")
        if on_cpu and (head := self._head_footprint(_cpu_bytes(self._plan.target))):
            on_cpu["draft"] = head.weights, head.kv_per_sequence
        if on_cpu:
            yield host_memory(on_cpu, self._plan.recipe.limits.max_batch_size)

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        budget = self._memory.kv_tokens.get(model.role)
        is_short = budget and budget < self._plan.recipe.limits.max_batch_size * model.max_seq_len
        return asdict(settings_of(model, budget if is_short else None))

    @cached_property
    def _gpu(self) -> Gpu | None:
        return self._planned(0)[0]

    @cached_property
    def _memory(self) -> MemoryPlan:
        """For the models on GPUs. Only the fast runner's cache is paged, so only it can do with less than it all."""
        if not (models := list(filter(self._is_on_gpu, self._plan.models))):
            return MemoryPlan({}, [])
        paged = not any(fast_obstacle(model, self._gpu) for model in models)
        sequences = self._plan.recipe.limits.max_batch_size
        parts = [*map(self._footprint, models), *filter(None, [self._head_footprint(_gpu_bytes(self._plan.target))])]
        return plan_memory(parts, sequences, self._planned(0)[1], paged)

    def _is_on_gpu(self, model: ModelPlan) -> bool:
        spec = model.spec
        if spec.device != "auto":
            return spec.device == "cuda"
        return bool(spec.gpus or needs_fast_runner(model) or self._planned(0)[1])

    def _footprint(self, model: ModelPlan) -> Footprint:
        spec, sizes, stored = model.spec, sizes_of(model.checkpoint), model.checkpoint.quantization
        each = _gpu_bytes(model)
        kv = max(sizes.kv_bytes_per_token(each) // spec.ranks, 1)
        if not fast_obstacle(model, self._gpu):
            hidden, inner = (model.checkpoint.setting(key) or 0 for key in ("hidden_size", "intermediate_size"))
            buffers = workspace_bytes(hidden, inner, sizes.heads, sizes.head_size, model.checkpoint.vocab_size)
            weights, tokens = sizes.weight_bytes(gpu_bytes_per_weight(model)), pages_for(model.max_seq_len, PAGE) * PAGE
            return Footprint(model.role, spec.gpus or [0], weights, CUDA_BYTES + buffers, kv, tokens)
        weights = replace(sizes, stored_layer_bytes=None).weight_bytes(each, each)
        if stored and stays_quantized(stored, self._gpu):
            weights = sizes.weight_bytes(stored.bits / 8, each)
        return Footprint(model.role, spec.gpus or [0], weights / spec.ranks, CUDA_BYTES, kv, model.max_seq_len + 1)

    def _head_footprint(self, each: int) -> Footprint | None:
        """It is on the target's first GPU. The hidden states that the target keeps for it count as its KV cache."""
        head, target = self._plan.head, self._plan.target
        if not (head and (shape := head.shape)):
            return None
        kv = head_sizes(shape).kv_bytes_per_token(each) + len(shape.taps) * shape.target_hidden_size * each
        workspace = heads.workspace_bytes(shape, self._plan.recipe.limits.max_batch_size, head.max_seq_len, each)
        gpus, tokens = (target.spec.gpus or [0])[:1], pages_for(target.max_seq_len, PAGE) * PAGE
        return Footprint("draft", gpus, own_parameters(head, target.spec.ranks > 1) * each, workspace, kv, tokens)

    def _check_expansion(self, model: ModelPlan) -> Iterator[Finding]:
        stored = model.checkpoint.quantization
        if stored and self._is_on_gpu(model) and not stays_quantized(stored, self._gpu):
            yield Finding("note", f"transformers would expand the {stored.name} weights of the {model.label} here.")


def _gpu_bytes(model: ModelPlan) -> int:
    """Of each number that the model computes with."""
    dtype = model.checkpoint.dtype if model.spec.dtype == "auto" else model.spec.dtype
    return 2 if dtype in ("float16", "bfloat16") else 4


def _cpu_bytes(model: ModelPlan) -> int:
    return 4 if model.spec.dtype in ("auto", "float32") else 2


def _on_cpu(model: ModelPlan) -> tuple[float, float]:
    """The bytes of its weights, and of one full-length KV cache."""
    sizes, each = sizes_of(model.checkpoint), _cpu_bytes(model)
    weights = replace(sizes, stored_layer_bytes=None).weight_bytes(each, each)
    return weights, sizes.kv_bytes_per_token(each) * model.max_seq_len


def _check_settings(model: ModelPlan) -> Iterator[Finding]:
    spec = model.spec
    if spec.device == "cpu" and spec.gpus:
        yield Finding("error", f"{model.role}.device is cpu, but {model.role}.gpus is {spec.gpus}.", "Keep one.")
    if spec.compile and spec.ranks > 1:
        yield Finding(
            "error", f"{model.role}.compile is set for a model on {spec.ranks} GPUs.", "Compile only a model on one."
        )


BUILDER = TorchBuilder
