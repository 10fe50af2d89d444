"""The llmapi backend's checks and settings."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from specserve.machine.gpu_catalog import Gpu
from specserve.runtime.api.heads import HeadShape
from specserve.runtime.api.manifest import Footprint
from specserve.runtime.backends.llmapi import LlmApiSettings
from specserve.runtime.backends.llmapi.releases import Model

from ...errors import Finding
from ...models.checkpoint import CheckpointFiles
from ...models.checkpoint.tokenizer import TOKENIZER_FILES
from ...models.features import check_longrope, check_window
from ...models.heads import HeadPlan
from ...models.plan import ModelPlan
from ...recipe.trtllm_options import SCHEMES, Scheme
from ..delegating import VERIFIED_TOKENS
from ..rewritten_heads import RewritingBuilder
from ..support import check_support
from .engine_args import check_engine_args
from .footprint import LlmApiFootprint
from .head_layout import head_config, head_tensor_name
from .head_support import settings_for_head
from .support import PROCESSOR_FILES, assumed_release, check_release, described, drafter_of

# Upstream makes a multimodal model's processor from the model's folder, even if it is only ever given tokens.
_PROCESSOR_SETTINGS = (*PROCESSOR_FILES, "video_preprocessor_config.json", "tokenizer_config.json")
_PROCESSOR_NEEDS = tuple(dict.fromkeys((*_PROCESSOR_SETTINGS, *TOKENIZER_FILES)))
_BLACKWELL = 100
_FOR_BLACKWELL = ("DeepseekV4", "KimiK3")
_MXFP4 = Scheme("MXFP4", 0.53, "Hopper or Blackwell", (range(90, 1000),))


class LlmApiBuilder(RewritingBuilder):
    ENGINE = "the LLM API"
    STEP_HOLDS = "a whole prompt and every request's draft"

    def footprint(self) -> list[Footprint]:
        return LlmApiFootprint(self._plan, self._step_tokens, assumed_release(self._plan)).parts()

    def check(self, building: bool) -> Iterator[Finding]:
        gpu = self._planned_gpu(self._gpus[0])
        for model in self._plan.models:
            yield from (refused := list(check_support(model, "llmapi")))
            if not refused:
                yield from check_window(model, "the LLM API")
                yield from check_longrope(model, "past {} tokens, and the LLM API would change them for every request")
            yield from _check_dtype(model)
            yield from _check_gpu(model, gpu)
        yield from self._check_shared()
        yield from check_release(self._plan)
        yield from check_engine_args(self._plan.recipe.engine_args, drafter_of(self._plan))
        head, most = self._plan.head, self._plan.recipe.speculation.max_draft_tokens
        if head and not head.block_tokens and most > (settings_for_head(head, self._plan).longest_draft or most):
            yield Finding("note", f"speculation.max_draft_tokens is {most}, but the {head.label} drafts {head.layers}.")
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
            verified_tokens=VERIFIED_TOKENS,
            is_recurrent=described(model).is_recurrent,
            engine_args=self._plan.recipe.engine_args,
        )
        return asdict(settings)

    def head_settings(self, head: HeadPlan) -> dict[str, Any]:
        return asdict(settings_for_head(head, self._plan))

    def _head_config(self, head: HeadPlan) -> dict[str, Any]:
        """An assistant is read as it was published."""
        return head_config(head, self._plan.target) if head.shape else head.checkpoint.read_json("config.json")

    def _head_tensor_name(self, stored: str, shape: HeadShape) -> str | None:
        return head_tensor_name(stored, shape)

    def _small_files(self, checkpoint: CheckpointFiles) -> tuple[str, ...]:
        is_multimodal = Model(checkpoint.read_json("config.json")).is_multimodal
        return super()._small_files(checkpoint) + (_PROCESSOR_NEEDS if is_multimodal else ())

    def _needs_trust(self, model: ModelPlan) -> bool:
        """Release 1.2 runs a processor's own code unasked, even from another repository."""
        names = _PROCESSOR_SETTINGS if described(model).is_multimodal and not model.spec.trust_remote_code else ()
        return super()._needs_trust(model) or any(model.checkpoint.read_json(name).get("auto_map") for name in names)

    @property
    def _least_step_tokens(self) -> int:
        recipe = self._plan.recipe
        return max(
            self._plan.target.max_seq_len, recipe.limits.max_batch_size * (recipe.speculation.max_draft_tokens + 1)
        )


def _check_dtype(model: ModelPlan) -> Iterator[Finding]:
    checkpoint, spec = model.checkpoint, model.spec
    if spec.dtype not in ("auto", checkpoint.dtype):
        yield Finding(
            "error",
            f"{model.role}.dtype is {spec.dtype}, but the LLM API computes in the checkpoint's own {checkpoint.dtype}.",
            "Remove it.",
        )


def _check_gpu(model: ModelPlan, gpu: Gpu | None) -> Iterator[Finding]:
    checkpoint = model.checkpoint
    stored = checkpoint.quantization.name if checkpoint.quantization else "none"
    if gpu and gpu.sm < _BLACKWELL and checkpoint.architecture.startswith(_FOR_BLACKWELL):
        message = f"TensorRT-LLM supports the {model.label} only on Blackwell, and {gpu.name} is SM {gpu.sm}."
        yield Finding("error", message, "Choose another GPU, or another backend.")
    elif gpu and not (scheme := _scheme_named(stored)).runs_on(gpu.sm):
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
