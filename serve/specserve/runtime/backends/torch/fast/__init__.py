"""The fast runner: Llama, Mistral, Qwen2 and Qwen3 on one GPU, on kernels in OpenAI's Triton language.

This file holds what a build needs to know about the runner, so it imports neither torch nor Triton.
"""

from collections.abc import Mapping
from typing import Any

from .. import TorchSettings

PAGE = 64  # tokens in a page of the KV cache, and keys in a tile of attention
SPLITS = 8  # Attention deals a sequence's pages out to this many programs, by their number.
QUERY_ROWS = 64  # in a tile of attention; each is one head of one token
MAX_ROWS, MAX_LOGIT_ROWS = 1024, 256  # in one pass; a larger batch takes several
OLDEST_SM = 80

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_HEAD_SIZES = (16, 32, 64, 128)  # A larger head does not fit the shared memory of every GPU.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # The others change with the length of the sequence.


def dtype_of(config: Mapping[str, Any], settings: TorchSettings) -> str:
    """What the model computes in on a GPU."""
    return str(config.get("dtype") or config.get("torch_dtype")) if settings.dtype == "auto" else settings.dtype


def obstacle(config: Mapping[str, Any], settings: TorchSettings) -> str | None:
    """Why the fast runner cannot serve this model on any machine, or None if it can. `config` is its config.json."""
    if settings.runner == "transformers":
        return "runner is transformers"
    if settings.compile:
        return "compile is set, which only the transformers runner takes"
    if settings.device == "cpu":
        return "device is cpu"
    if len(settings.gpus or ()) > 1:
        return f"it is split over the GPUs {settings.gpus}"
    if config.get("model_type") not in _MODEL_TYPES:
        return f"its model_type is {config.get('model_type')!r}, and not one of {', '.join(_MODEL_TYPES)}"
    if settings.trust_remote_code and config.get("auto_map"):
        return "it runs model code of its own"
    if config.get("quantization_config"):
        return "its checkpoint is quantized already"
    if (dtype := dtype_of(config, settings)) not in ("float16", "bfloat16"):
        return f"its dtype is {dtype}, and not float16 or bfloat16"
    return _unusual_layer(config)


def _unusual_layer(config: Mapping[str, Any]) -> str | None:
    heads = config.get("num_attention_heads") or 1
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if head_size not in _HEAD_SIZES:
        return f"its head_dim is {head_size}, and not one of {', '.join(map(str, _HEAD_SIZES))}"
    if heads > QUERY_ROWS * (config.get("num_key_value_heads") or heads):
        return f"more than {QUERY_ROWS} of its heads share their keys"
    if (kind := rope.get("rope_type") or rope.get("type") or "default") not in _FIXED_ROPES:
        return f"its rope is of the type {kind!r}"
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        return "its rope covers only a part of each head"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"its hidden_act is {activation!r}"
    return None


def workspace_bytes(hidden: int, inner: int, heads: int, head_size: int, vocab_size: int) -> int:
    """An upper estimate of the buffers that a pass computes in."""
    row = 6 * hidden + 2 * inner + heads * (8 * head_size + 4 * SPLITS * (head_size + 2))
    return MAX_ROWS * row + MAX_LOGIT_ROWS * 13 * vocab_size
