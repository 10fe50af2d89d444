"""The llmapi backend's checks and settings."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD
from specserve.runtime.api.manifest import Footprint, Role
from specserve.runtime.backends.llmapi import LlmApiSettings
from specserve.runtime.backends.llmapi.releases import TARGETED

from ...errors import Finding, RecipeError
from ...models.features import check_longrope, check_window, has_untrusted_code
from ...models.heads import HeadPlan
from ...models.heads.sizes import head_file_bytes, head_sizes
from ...models.memory import CUDA_BYTES, GIB, MemoryPlan, in_blocks, plan_memory
from ...models.plan import ModelPlan, Plan
from ...models.sizes import check_expert_parallel, checkpoint_bytes, gpu_bytes_per_weight, sizes_of
from ...recipe.trtllm_options import SCHEMES, Scheme
from ...store.cache import Cache, Entry, read_json
from ..support import check_overridden_keys, check_support
from ..unconverted import UnconvertedBuilder
from .head_layout import converted_head, head_config
from .support import check_head, check_split, release_here, settings_for_head

_STEP_TOKENS = 8192  # upstream's default
# A step of more tokens is compute-bound, since recent GPUs do 150 to 400 operations in the time to read a byte.
_VERIFIED_TOKENS = 256
_WORKSPACE_BYTES = CUDA_BYTES + GIB  # activations and CUDA graphs, as an estimate
_TESTED_TARGETS = ("LlamaForCausalLM", "Qwen3ForCausalLM")
_MXFP4 = Scheme("MXFP4", 0.53, "Hopper or Blackwell", (range(90, 1000),))


class LlmApiBuilder(UnconvertedBuilder):
    def __init__(self, plan: Plan, cache: Cache) -> None:
        super().__init__(plan, cache)
        self._gpus = plan.target.spec.gpus or list(range(plan.target.spec.ranks))

    def footprint(self) -> list[Footprint]:
        plan, target, ranks, parts = self._plan, self._plan.target, len(self._gpus), []
        # With the overlap scheduler, a request holds room for two drafts, and one engine keeps a third in reserve.
        tokens = in_blocks(target.max_seq_len + plan.recipe.speculation.max_draft_tokens * (1 if plan.draft else 3))
        for model in plan.models:
            sizes, files = sizes_of(model.checkpoint), checkpoint_bytes(model.checkpoint)
            in_fp8 = model.fp8_kv_cache or target.spec.kv_cache_quantization == "fp8"
            kv = max(sizes.kv_bytes_per_token(1 if in_fp8 else 2, ranks, latent=True), 1)
            weights = sizes.weight_bytes(gpu_bytes_per_weight(model)) / ranks
            workspace = _WORKSPACE_BYTES if model is target else 0
            parts.append(Footprint(model.role, self._gpus, weights, workspace, kv, tokens, files=files))
        return [*parts, _head_footprint(plan.head, plan, parts[0], self._step_tokens)] if plan.head else parts

    def check(self, building: bool) -> Iterator[Finding]:
        gpu = self._planned_gpu(self._gpus[0])
        for model in self._plan.models:
            yield from (refused := list(check_support(model, "llmapi")))
            if not refused:
                yield from check_window(model, "the LLM API")
                yield from check_longrope(model, "past {} tokens, and the LLM API would change them for every request")
            yield from _check_model(model, len(self._gpus))
            yield from check_overridden_keys(model)
            yield from _check_quantization(model, gpu)
        yield from check_expert_parallel(self._plan.target, len(self._gpus))
        yield from self._check_pair()
        yield from check_head(self._plan, len(self._gpus))
        if (asked := self._plan.recipe.limits.max_num_tokens) and asked < self._least_step_tokens:
            message = (
                f"limits.max_num_tokens is {asked}, "
                f"but a step must hold a whole prompt and every request's draft: {self._least_step_tokens}."
            )
            yield Finding("error", message, "Raise it, or leave it out.")
        yield from self._memory.findings

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        if model.role == "draft":
            return {}
        settings = LlmApiSettings(
            gpus=self._gpus,
            expert_parallel=model.spec.expert_parallel,
            trust_remote_code=model.spec.trust_remote_code,
            max_num_tokens=self._step_tokens,
            kv_cache_tokens=self._memory.kv_tokens["target"],
            kv_cache_dtype="fp8" if model.spec.kv_cache_quantization == "fp8" else "auto",
            verified_tokens=_VERIFIED_TOKENS,
        )
        return asdict(settings)

    def head_files(self, head: HeadPlan) -> Entry:
        config = head_config(head, self._plan.target)
        if head.checkpoint.weight_files[0].endswith(".bin"):  # Upstream reads a pickle, as weights only.
            return self._copied(head.checkpoint, head.spec, {"config.json": config})
        return converted_head(head, config, self._cache)

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return asdict(settings_for_head(head, self._plan))

    def adopt(self, folders: Mapping[Role, Path]) -> Plan:
        head = self._plan.head
        if head and head.shape and read_json(folders["draft"] / "config.json") != head_config(head, self._plan.target):
            raise RecipeError(
                f"{folders['draft']} does not hold the {head.label} in the layout that TensorRT-LLM reads. "
                "Make it with `specserve engines`."
            )
        return super().adopt(folders)

    @property
    def _step_tokens(self) -> int:
        return self._plan.recipe.limits.max_num_tokens or max(_STEP_TOKENS, self._least_step_tokens)

    @property
    def _least_step_tokens(self) -> int:
        recipe = self._plan.recipe
        return max(
            self._plan.target.max_seq_len, recipe.limits.max_batch_size * (recipe.speculation.max_draft_tokens + 1)
        )

    @cached_property
    def _memory(self) -> MemoryPlan:
        sequences, first = self._plan.recipe.limits.max_batch_size, self._gpus[0]
        return plan_memory(self.footprint(), sequences, self._planned_gib(first), server_gpu=first)

    def _check_pair(self) -> Iterator[Finding]:
        target, draft = self._plan.target, self._plan.draft
        if draft is None:
            return
        if target.checkpoint.vocab_size != draft.checkpoint.vocab_size:
            sizes = f"{target.checkpoint.vocab_size} and {draft.checkpoint.vocab_size}"
            yield Finding(
                "error",
                f"The LLM API does not bridge vocabularies of different widths, here {sizes}.",
                "`backend: tensorrt` and `backend: torch` do.",
            )
        if draft.max_seq_len < target.max_seq_len:
            message = f"The draft stops at {draft.max_seq_len} tokens, and the llmapi backend cannot go on without it."
            yield Finding("error", message, f"Set limits.max_seq_len to {draft.max_seq_len} or less.")
        for key, value in draft.spec.unlike(target.spec).items():
            message = f"draft.{key} is {getattr(draft.spec, key)}, but on llmapi a draft takes the target's, {value}."
            yield Finding("error", message, "Remove it, or use `backend: tensorrt`.")
        if target.checkpoint.architecture not in _TESTED_TARGETS:
            message = (
                "From 1.3 on, TensorRT-LLM runs a draft inside the target's own class, "
                f"and {target.checkpoint.architecture} may not allow that."
            )
            yield Finding("warning", message, "If it fails to load, use 1.2.1, or `backend: torch`.")


def _head_footprint(head: HeadPlan, plan: Plan, target: Footprint, step_tokens: int) -> Footprint:
    sizes, ranks, shape = sizes_of(plan.target.checkpoint), len(target.gpus), head.shape
    layer_kv, workspace = target.kv_per_token // max(sizes.layers, 1), 0
    if shape:
        counts = {name: math.prod(size) for name, size in shape.tensors().items()}
        shared = counts[EMBEDDINGS] * (shape.hidden_size == shape.target_hidden_size)
        shared += counts[LM_HEAD] * (head.method == "dflash")
        weights = 2 * ((sum(counts.values()) - shared - counts["fc.weight"]) / ranks + counts["fc.weight"])
        kv = head_sizes(shape).kv_bytes_per_token(2, ranks)
        workspace = 2 * step_tokens * len(shape.taps) * shape.target_hidden_size  # a step's taps, on every rank
    else:
        is_counted = sizes.stored_layer_bytes or sizes.stored_layer_parameters  # among the target's own tensors
        layer = sizes.layer_bytes(gpu_bytes_per_weight(plan.target)) / max(sizes.layers, 1)
        weights, kv = 0 if is_counted else head.layers * layer / ranks, head.layers * layer_kv
    if head.method == "dflash":  # Beside its paged KV cache, it has a dense one with a spare slot.
        workspace += (plan.recipe.limits.max_batch_size + 1) * target.sequence_tokens * kv
    elif "own_cache" not in (release_here() or TARGETED).features:
        kv = max(kv, plan.recipe.speculation.max_draft_tokens * layer_kv)  # 1.2 adds a layer for each drafted token.
    files = head_file_bytes(head)
    return Footprint("draft", target.gpus, weights, workspace, max(kv, 1), target.sequence_tokens, files=files)


def _check_model(model: ModelPlan, ranks: int) -> Iterator[Finding]:
    checkpoint, spec, sizes = model.checkpoint, model.spec, sizes_of(model.checkpoint)
    if has_untrusted_code(model):
        message = f"The {model.label} has Python code of its own (auto_map), which TensorRT-LLM may run unasked."
        yield Finding("error", message, "Read it, and set trust_remote_code: true.")
    yield from check_split(model.label, sizes.heads, sizes.kv_heads, ranks)
    if spec.dtype not in ("auto", checkpoint.dtype):
        yield Finding(
            "error",
            f"{model.role}.dtype is {spec.dtype}, but the LLM API computes in the checkpoint's own {checkpoint.dtype}.",
            "Remove it.",
        )


def _check_quantization(model: ModelPlan, gpu: Gpu | None) -> Iterator[Finding]:
    checkpoint = model.checkpoint
    stored = checkpoint.quantization.name if checkpoint.quantization else "none"
    if model.quantization != stored:
        yield Finding(
            "error",
            f"{model.role}.quantization is {model.quantization}, but the LLM API does not quantize, "
            f"and {checkpoint.name} is not stored that way.",
            "Name a checkpoint that NVIDIA's Model Optimizer has exported, or remove the key.",
        )
    if gpu and not (scheme := _scheme_named(stored)).runs_on(gpu.sm):
        yield Finding(
            "error",
            f"The {model.label} needs {scheme.gpus}, and {gpu.name} is SM {gpu.sm}.",
            "Choose another checkpoint or GPU.",
        )


def _scheme_named(stored: str) -> Scheme:
    """Model Optimizer's rarer algorithms mix types, and need the GPU of the newest one in their name."""
    by_type = {"nvfp4": SCHEMES["nvfp4"], "mxfp4": _MXFP4, "fp8": SCHEMES["fp8"]}
    return SCHEMES.get(stored) or next((scheme for kind, scheme in by_type.items() if kind in stored), SCHEMES["none"])


BUILDER = LlmApiBuilder
