"""The `llmapi` backend: TensorRT-LLM's own PyTorch runtime does the speculating."""

from dataclasses import dataclass
from typing import Literal

from ..record import USUAL_OPTIONS, Backend
from ..tensorrt import MODEL_KEYS, NEEDS, QUANTIZATIONS

BACKEND = Backend(
    name="llmapi",
    image="specserve:llmapi",
    quantizations=QUANTIZATIONS,
    options=USUAL_OPTIONS,  # `arguments.check_options` refuses some values of these too.
    device="gpu",
    needs=(*NEEDS, "TensorRT-LLM", "openai"),
    model_keys=MODEL_KEYS,
    in_nvidia_image=True,
    plans_rounds=False,
    draft_has_own_gpus=False,
)


@dataclass(frozen=True)
class LlmApiSettings:
    """The manifest's settings for the target. The draft has none."""

    gpus: list[int]
    trust_remote_code: bool
    max_num_tokens: int
    kv_cache_tokens: int
    kv_cache_dtype: Literal["auto", "fp8"]
    expert_parallel: int = 1
