"""The vllm backend's checks and settings."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from specserve.runtime.api.manifest import Footprint
from specserve.runtime.backends.vllm import VllmSettings

from ...errors import Finding
from ...models.heads import HeadPlan
from ...models.plan import ModelPlan
from ..delegating import VERIFIED_TOKENS, DelegatingBuilder
from ..support import check_support
from .footprint import VllmFootprint
from .heads import settings_for_head
from .support import check_family, engine_settings

_STEP_TOKENS = 8192  # what vLLM's own server takes on an H100


class VllmBuilder(DelegatingBuilder):
    ENGINE = "vLLM"

    def footprint(self) -> list[Footprint]:
        return VllmFootprint(self._plan, self._step_tokens).parts()

    def check(self, building: bool) -> Iterator[Finding]:
        for model in self._plan.models:
            yield from check_support(model, "vllm")
        gpu = self._planned_gpu(self._gpus[0])
        yield from check_family(self._plan, gpu.sm if gpu else None)
        yield from self._check_shared()
        yield from self._memory.findings

    def settings(self, model: ModelPlan) -> dict[str, Any]:
        if model.role == "draft":
            return {}
        spec = model.spec
        arguments = {
            "dtype": spec.dtype,
            "trust_remote_code": spec.trust_remote_code,
            "tensor_parallel_size": spec.ranks,
            "pipeline_parallel_size": spec.pipeline_parallel,
            "enable_expert_parallel": spec.expert_parallel > 1,
            "kv_cache_dtype": "fp8" if spec.kv_cache_quantization == "fp8" else "auto",
            "max_num_batched_tokens": self._step_tokens,
            **engine_settings(self._plan),
        }
        return asdict(VllmSettings(arguments, VERIFIED_TOKENS, self._plan.recipe.engine_args))

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return asdict(settings_for_head(head, self._plan))

    @property
    def _server_gpu(self) -> None:
        return None

    @property
    def _step_tokens(self) -> int:
        return self._plan.recipe.limits.max_num_tokens or _STEP_TOKENS


BUILDER = VllmBuilder
