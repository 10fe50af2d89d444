"""The torch backend's checks and settings."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.api.manifest import Footprint
from specserve.runtime.backends.torch import TorchSettings, heads
from specserve.runtime.backends.torch.fast import OLDEST_SM, PAGE, obstacle, workspace_bytes
from specserve.runtime.engine.runner import SAVED_STATES_PER_SLOT

from ...errors import Finding
from ...models.features import check_longrope
from ...models.heads.sizes import head_file_bytes, head_sizes, own_parameters
from ...models.memory import CUDA_BYTES, MemoryPlan, host_memory, plan_memory
from ...models.plan import ModelPlan
from ...models.sizes import Sizes, checkpoint_bytes, gpu_bytes_per_weight, sizes_of
from ..support import check_support
from ..unconverted import UnconvertedBuilder
from .support import check_own_code, check_quantizer, is_recurrent, stays_quantized

_HUB_KERNELS = ("fp8", "fbgemm_fp8", "eetq")


class TorchBuilder(UnconvertedBuilder):
    def footprint(self) -> list[Footprint]:
        """A repository may be served on another machine, so a model whose device is `auto` is given a GPU."""
        return self._placed(lambda model: model.spec.device != "cpu", self._expands_mxfp4)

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
        yield from self._advise_on_dtype()
        on_cpu = [part for part in self._placed(self._is_on_gpu, self._expands_mxfp4) if not part.gpus]
        if (gib := self._plan.recipe.gpu_memory_gib) and not any(map(self._is_on_gpu, self._plan.models)):
            yield Finding("error", f"gpu_memory_gib is {gib:g}, but every model's device is cpu.", "Remove it.")
        if on_cpu:
            yield host_memory(on_cpu, self._plan.recipe.limits.max_batch_size)

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        budget = self._memory.kv_tokens.get(model.role)
        is_short = budget and budget < self._plan.recipe.limits.max_batch_size * model.max_seq_len
        expand = _is_mxfp4(model) and self._expands_mxfp4
        return asdict(replace(settings_of(model, budget if is_short else None), expand_mxfp4=expand))

    @cached_property
    def _gpu(self) -> Gpu | None:
        return self._planned_gpu(0)

    @cached_property
    def _expands_mxfp4(self) -> bool:
        """transformers downloads its kernels for MXFP4 at each start, so the weights are expanded if they then fit."""
        if not (any(map(_is_mxfp4, self._plan.models)) and self._planned_gib(0)):
            return False
        return all(finding.level != "error" for finding in self._memory_plan(expand=True).findings)

    @cached_property
    def _memory(self) -> MemoryPlan:
        return self._memory_plan(self._expands_mxfp4)

    def _memory_plan(self, expand: bool) -> MemoryPlan:
        """The plan for the models on GPUs. Only the fast runner's KV cache is paged, and may hold less than a batch."""
        if not (models := list(filter(self._is_on_gpu, self._plan.models))):
            return MemoryPlan({}, [])
        paged = not any(fast_obstacle(model, self._gpu) for model in models)
        parts = [part for part in self._placed(self._is_on_gpu, expand) if part.gpus]
        return plan_memory(parts, self._plan.recipe.limits.max_batch_size, self._planned_gib(0), paged)

    def _is_on_gpu(self, model: ModelPlan) -> bool:
        spec = model.spec
        if spec.device != "auto":
            return spec.device == "cuda"
        return bool(spec.gpus or needs_fast_runner(model) or self._planned_gib(0))

    def _placed(self, is_on_gpu: Callable[[ModelPlan], bool], expand: bool) -> list[Footprint]:
        parts = [self._model_footprint(model, is_on_gpu(model), expand) for model in self._plan.models]
        if (head := self._plan.head) and (shape := head.computed_shape):
            # A head is on the target's first GPU. The hidden states that the target keeps for it count as its KV cache.
            target, gpus = self._plan.target, parts[0].gpus[:1]
            each = _number_bytes(target, bool(gpus))
            kv = head_sizes(shape).kv_bytes_per_token(each) + len(shape.taps) * shape.target_hidden_size * each
            workspace = heads.workspace_bytes(shape, self._plan.recipe.limits.max_batch_size, head.max_seq_len, each)
            weights, tokens = own_parameters(head, target.spec.ranks > 1) * each, _in_whole_pages(target.max_seq_len)
            parts.append(Footprint("draft", gpus, weights, workspace, kv, tokens, files=head_file_bytes(head)))
        return parts

    def _model_footprint(self, model: ModelPlan, on_gpu: bool, expand: bool) -> Footprint:
        spec, checkpoint, sizes = model.spec, model.checkpoint, sizes_of(model.checkpoint)
        each, stored = _number_bytes(model, on_gpu), checkpoint.quantization
        weights, kv = replace(sizes, stored_layer_bytes=None).weight_bytes(each, each), sizes.kv_bytes_per_token(each)
        part = Footprint(model.role, [], weights, 0, kv, model.max_seq_len, files=checkpoint_bytes(checkpoint))
        states = _state_bytes(sizes, each, model.role == "draft", self._plan.recipe.speculation.max_draft_tokens)
        part = replace(part, request_bytes=math.ceil(states / (spec.ranks if on_gpu else 1)))
        if not on_gpu:
            return part
        part = replace(part, gpus=spec.gpus or [0], workspace=CUDA_BYTES, kv_per_token=max(kv // spec.ranks, 1))
        if fast_obstacle(model, self._gpu):
            if stored and stays_quantized(stored, self._gpu) and not (expand and _is_mxfp4(model)):
                weights = sizes.weight_bytes(stored.bits / 8, each)
            return replace(part, weights=weights / spec.ranks, sequence_tokens=model.max_seq_len + 1)
        hidden, inner = (checkpoint.setting(key) or 0 for key in ("hidden_size", "intermediate_size"))
        buffers = workspace_bytes(hidden, inner, sizes.heads, sizes.head_size, checkpoint.vocab_size)
        weights, tokens = sizes.weight_bytes(gpu_bytes_per_weight(model)), _in_whole_pages(model.max_seq_len)
        return replace(part, weights=weights, workspace=CUDA_BYTES + buffers, sequence_tokens=tokens)

    def _check_expansion(self, model: ModelPlan) -> Iterator[Finding]:
        if not ((stored := model.checkpoint.quantization) and self._is_on_gpu(model)):
            return
        weights = f"the {stored.name} weights of the {model.label}"
        if _is_mxfp4(model) and self._expands_mxfp4:
            yield Finding("note", f"There is room to expand {weights}, which then need no kernels from the hub.")
        elif not stays_quantized(stored, self._gpu):
            fix = "With the packages triton and kernels, it keeps them in 4 bits." if _is_mxfp4(model) else ""
            yield Finding("note", f"transformers would expand {weights} here.", fix)
        elif _is_mxfp4(model):
            yield Finding(
                "warning",
                f"To keep {weights} in 4 bits, transformers downloads kernels from the hub as the server starts.",
                "Let the server reach the hub, or set `gpu:` to one that holds them in 16 bits.",
            )
        elif stored.method in _HUB_KERNELS:
            yield Finding("note", f"For {weights}, recent releases of transformers download kernels from the hub.")

    def _advise_on_dtype(self) -> Iterator[Finding]:
        if any(finding.level == "error" for finding in self._memory.findings):
            for model in filter(self._is_on_gpu, self._plan.models):
                if _number_bytes(model, on_gpu=True) == 4:
                    fix = f"Set {model.role}.dtype to bfloat16, which takes half the memory."
                    yield Finding("note", f"The {model.label} is planned in float32.", fix)


def _is_mxfp4(model: ModelPlan) -> bool:
    return bool((stored := model.checkpoint.quantization) and stored.method == "mxfp4")


def _number_bytes(model: ModelPlan, on_gpu: bool) -> int:
    """The size of each number that the model computes with. On the CPU, `auto` means float32."""
    checkpoint = model.checkpoint
    dtype = checkpoint.dtype if model.spec.dtype == "auto" and on_gpu else model.spec.dtype
    if dtype:
        return 2 if dtype in ("float16", "bfloat16") else 4
    # Some configs, such as gpt-oss's, name no type. transformers then takes that of the stored weights.
    size = checkpoint.stored_size
    return 2 if checkpoint.quantization or (size.bytes and size.elements and size.bytes < 3 * size.elements) else 4


def _state_bytes(sizes: Sizes, each: int, is_draft: bool, drafted: int) -> float:
    """What recurrent layers take for one request. transformers keeps a whole window, and a memory in float32."""
    layers = [
        replace(layer.state, memory_bytes=4).bytes(each, further_inputs=1) for layer in sizes.stack if layer.state
    ]
    # A pass holds the states from before it and after it, of which a draft has two. One layer at a time also holds a
    # state for each token of the pass, which has the last round's accepted tokens as well as this round's draft.
    return (SAVED_STATES_PER_SLOT + (4 if is_draft else 2)) * sum(layers) + (2 * drafted + 1) * max(layers, default=0)


def _in_whole_pages(tokens: int) -> int:
    return -(-tokens // PAGE) * PAGE


def _check_settings(model: ModelPlan) -> Iterator[Finding]:
    spec = model.spec
    if spec.device == "cpu" and spec.gpus:
        yield Finding("error", f"{model.role}.device is cpu, but {model.role}.gpus is {spec.gpus}.", "Keep one.")
    if spec.compile and spec.ranks > 1:
        yield Finding(
            "error", f"{model.role}.compile is set for a model on {spec.ranks} GPUs.", "Compile only a model on one."
        )
    if spec.compile and is_recurrent(model):
        message = f"{model.role}.compile is set, but the recurrent layers of the {model.label} cannot be compiled."
        yield Finding("error", message, "Remove that key.")


BUILDER = TorchBuilder


def settings_of(model: ModelPlan, kv_tokens: int | None = None) -> TorchSettings:
    spec = model.spec
    return TorchSettings(
        spec.dtype, spec.device, spec.gpus, spec.compile, spec.trust_remote_code, spec.runner, kv_tokens
    )


def fast_obstacle(model: ModelPlan, gpu: Gpu | None) -> str | None:
    """Why the fast runner would not serve the model on this GPU, or None if it would."""
    if gpu and gpu.sm < OLDEST_SM:
        return f"the {gpu.name} is older than Ampere"
    return obstacle(model.checkpoint.config, settings_of(model))


def needs_fast_runner(model: ModelPlan) -> bool:
    return model.spec.runner == "fast" or model.spec.quantization == "int8"


def check_runner(model: ModelPlan, gpu: Gpu | None, on_gpu: bool) -> Iterator[Finding]:
    if not (reason := fast_obstacle(model, gpu)):
        return
    if needs_fast_runner(model):
        asked = (
            "runner is fast" if model.spec.runner == "fast" else "quantization is int8, which only the fast runner has"
        )
        message = f"{model.role}.{asked}, but that runner cannot serve the {model.label}, because {reason}."
        yield Finding("error", message, "Change the one or remove the other.")
    elif on_gpu and model.spec.runner == "auto":
        yield Finding("note", f"The {model.label} will run on the slower transformers runner, because {reason}.")
