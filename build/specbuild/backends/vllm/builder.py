"""The vllm backend's checks and settings."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from specserve.runtime.api.heads import HeadShape
from specserve.runtime.api.manifest import Footprint
from specserve.runtime.backends.vllm import VllmSettings

from ...errors import Finding
from ...models.heads import HeadPlan
from ...models.plan import ModelPlan
from ...models.sizes import sizes_of
from ...recipe.schema import NODE_GPUS
from ..delegating import VERIFIED_TOKENS
from ..rewritten_heads import RewritingBuilder
from ..support import check_support
from .adapters import adapter_settings, check_adapters
from .engine_args import check_engine_args
from .footprint import VllmFootprint
from .head_layout import head_config, head_tensor_name
from .heads import settings_for_head
from .support import check_family, engine_settings


class VllmBuilder(RewritingBuilder):
    ENGINE = "vLLM"
    STEP_HOLDS = "a token of every request, and a whole draft"  # vLLM cuts prompts into pieces.

    def footprint(self) -> list[Footprint]:
        return VllmFootprint(self._plan, self._step_tokens).parts()

    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from check_support(model, "vllm")
        gpu = self._planned_gpu(self._gpus[0])
        yield from check_family(self._plan, gpu.sm if gpu else None)
        yield from check_adapters(self._plan)
        yield from self._check_shared()
        yield from _check_placement(self._plan.target)
        yield from self._check_drafting()
        yield from check_engine_args(self._plan)
        yield from self._memory.findings

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        if model.role == "draft":
            return {}
        spec, recipe = model.spec, self._plan.recipe
        arguments = {
            "dtype": spec.dtype,
            "trust_remote_code": spec.trust_remote_code,
            "tensor_parallel_size": spec.ranks,
            "pipeline_parallel_size": spec.pipeline_parallel,
            "enable_expert_parallel": spec.expert_parallel > 1,
            "kv_cache_dtype": "fp8" if spec.kv_cache_quantization == "fp8" else "auto",
            "max_num_batched_tokens": self._step_tokens,
            **engine_settings(self._plan),
            **adapter_settings(self._plan),
        }
        return asdict(VllmSettings(arguments, VERIFIED_TOKENS, recipe.engine_args, recipe.gpu_memory_gib))

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return asdict(settings_for_head(head, self._plan))

    def _head_config(self, head: HeadPlan) -> dict[str, Any]:
        return head_config(head, self._plan.target)

    def _head_tensor_name(self, stored: str, shape: HeadShape) -> str | None:
        return head_tensor_name(stored, shape)

    @property
    def _server_gpu(self) -> None:
        return None

    @property
    def _least_step_tokens(self) -> int:
        recipe = self._plan.recipe
        return max(recipe.limits.max_batch_size, recipe.speculation.max_draft_tokens + 2)

    def _check_drafting(self) -> Iterator[Finding]:
        plan, recipe = self._plan, self._plan.recipe
        has_drafter = plan.draft or plan.head
        if has_drafter and recipe.speculation.prompt_lookup and "prompt_lookup" in recipe.speculation.model_fields_set:
            yield Finding("note", "vLLM runs one drafter at a time, so there is no prompt lookup beside `draft`.")
        if plan.draft and plan.draft.spec.dtype not in ("auto", plan.target.spec.dtype):
            message = f"draft.dtype is {plan.draft.spec.dtype}, but on vllm a draft computes in the target's type."
            yield Finding("error", message, "Remove it.")
        if plan.draft and plan.draft.spec.trust_remote_code and not plan.target.spec.trust_remote_code:
            message = "draft.trust_remote_code is true, but vLLM has one such setting for both models."
            yield Finding("error", message, "Set target.trust_remote_code too, or remove it.")


def _check_placement(target: ModelPlan) -> Iterator[Finding]:
    spec = target.spec
    gpus, layers = spec.ranks * spec.pipeline_parallel, sizes_of(target.checkpoint).layers
    said = f"tensor_parallel {spec.ranks} and pipeline_parallel {spec.pipeline_parallel} take {gpus} GPUs"
    if gpus % spec.nodes:
        message = f"The target's {said}, which {spec.nodes} nodes cannot hold in equal parts."
        yield Finding("error", message, "Count the GPUs of all nodes in those two keys.")
    elif gpus > spec.nodes * NODE_GPUS:
        message = f"The target's {said}, but target.nodes is {spec.nodes}, and a node has at most {NODE_GPUS}."
        yield Finding("error", message, f"Set target.nodes to {-(-gpus // NODE_GPUS)} or more.")
    if spec.pipeline_parallel > layers > 0:
        message = f"target.pipeline_parallel is {spec.pipeline_parallel}, but the {target.label} has {layers} layers."
        yield Finding("error", message, "Lower it.")
    if spec.expert_parallel not in (1, spec.ranks):
        message = f"target.expert_parallel is {spec.expert_parallel}, but vLLM divides experts among all GPUs or none."
        yield Finding("error", message, f"Set it to {spec.ranks}, or remove it.")


BUILDER = VllmBuilder
