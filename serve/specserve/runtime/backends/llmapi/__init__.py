"""The `llmapi` backend: TensorRT-LLM's own PyTorch runtime does the speculating."""

from dataclasses import dataclass
from typing import Literal

from ...api.heads import HeadShape
from ..record import USUAL_OPTIONS, Backend
from ..tensorrt import MODEL_KEYS, NEEDS, QUANTIZATIONS

BACKEND = Backend(
    name="llmapi",
    image="specserve:llmapi",
    quantizations=QUANTIZATIONS,
    # Upstream's logit bias fails a whole batch whose last request has none. For a prompt's log probabilities it holds
    # the logits of the whole prompt, which the memory plan has no room for, and skips any prefix that is cached.
    options=(*USUAL_OPTIONS, "min_p", "penalize_prompt", "logprobs", "cache_salt"),
    doubtful_options=(
        *("seed", "draft_tokens", "min_p", "logprobs"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    ),
    device="gpu",
    needs=(*NEEDS, "TensorRT-LLM", "openai"),
    draft_methods=("model", "lookup", "eagle3", "dflash", "mtp"),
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
    verified_tokens: int | None = None  # Drafts are cut to keep a step within this. With None, they never are.


@dataclass(frozen=True)
class HeadSettings:
    """The manifest's settings for a head."""

    longest_draft: int | None = None  # if the head itself has a limit
    fits_target_cache: bool = True  # whether its layers can be further layers of the target's KV cache


def captured_layers(shape: HeadShape) -> list[int]:
    """Upstream names the layer whose output is read, which is one before the layer that takes it in."""
    return [tap - 1 for tap in shape.taps]
