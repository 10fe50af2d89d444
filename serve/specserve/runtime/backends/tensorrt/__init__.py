"""The `tensorrt` backend: TensorRT-LLM engines, called through Triton's `tensorrtllm` backend."""

from dataclasses import dataclass

from ..hosting import NVIDIA_ENTRYPOINT
from ..record import USUAL_OPTIONS, Backend
from .hosting import busy_cores, check_machine, launch

# The llmapi backend shares these three.
QUANTIZATIONS = ("none", "int8", "int4", "fp8", "awq", "w4a8_awq", "nvfp4")
NEEDS = ("[build]", "GPUs")
MODEL_KEYS = ("dtype", "gpus", "tensor_parallel", "expert_parallel", "kv_cache_quantization")

BACKEND = Backend(
    name="tensorrt",
    image="specserve:gpu",
    quantizations=QUANTIZATIONS,
    # The Triton backend has no input for min_p or for turning prefix reuse off, and a target that takes drafts writes
    # no log probabilities. `bias.check_bias` refuses the doubtful ones on some engines, or in some combinations.
    options=(*USUAL_OPTIONS, "min_tokens", "cache_salt", "logit_bias", "penalize_prompt", "prediction"),
    doubtful_options=("logit_bias", "penalize_prompt", "repetition_penalty"),
    device="gpu",
    check_machine=check_machine,
    launch=launch,
    needs=NEEDS,
    entrypoint=NVIDIA_ENTRYPOINT,
    model_keys=(*MODEL_KEYS, "calibration", "build_flags"),
    builds_engines=True,
    max_instances=16,
    busy_cores=busy_cores,
)


@dataclass(frozen=True)
class TensorRtSettings:
    """The manifest's settings for an engine."""

    # TensorRT-LLM wants `embedding_bias` as wide as the engine's vocabulary, and copies it to a row that is padded to a
    # multiple of the ranks. Where those differ, any bias is an error, in a step that other requests share.
    takes_bias: bool = False
    # The tokens that its KV cache holds. An engine with windows of several sizes may get more than were planned.
    kv_tokens: int | None = None
    max_num_tokens: int = 8192  # what its scheduler lets into one step; the default is trtllm-build's
