"""What a recipe may ask of TensorRT-LLM: its quantization schemes, and extra flags for `trtllm-build`."""

import difflib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

AWQ_GROUP_SIZE = 128


@dataclass(frozen=True)
class Scheme:
    algorithm: str | None  # a member of QuantAlgo
    bytes_per_weight: float  # scales included
    gpus: str  # the GPUs that can run it, in words
    sms: tuple[range, ...]
    calibrated: bool = False
    allows_fp8_kv_cache: bool = False
    gemm_plugin: str = "auto"

    def runs_on(self, sm: int) -> bool:
        return any(sm in span for span in self.sms)


_WEIGHT_ONLY = ("Ampere or newer, but not data-centre Blackwell", (range(80, 100), range(120, 1000)))

SCHEMES = {
    "none": Scheme(None, 2, "Ampere or newer", (range(80, 1000),)),
    "int8": Scheme("W8A16", 1.01, *_WEIGHT_ONLY),
    "int4": Scheme("W4A16", 0.51, *_WEIGHT_ONLY),
    # FP8 uses no GEMM plugin, because TensorRT's own matrix products are faster except at the smallest batches.
    "fp8": Scheme("FP8", 1, "Ada, Hopper or Blackwell", (range(89, 1000),), True, True, "disable"),
    "awq": Scheme("W4A16_AWQ", 0.53, "Ampere, Ada or Hopper", (range(80, 100),), True),
    "w4a8_awq": Scheme("W4A8_AWQ", 0.53, "Ada or Hopper", (range(89, 100),), True, True),
    "nvfp4": Scheme("NVFP4", 0.57, "Blackwell", (range(100, 1000),), True, True, "nvfp4"),
}
# AutoAWQ's and GPTQ's checkpoints differ only in their packing, and make the same kind of engine.
GROUPWISE = Scheme("W4A16_GPTQ", 0.54, *_WEIGHT_ONLY)


_SWITCH = ("enable", "disable")
_DTYPES = ("auto", "float16", "float32", "bfloat16", "int32", "disable")
_FP8 = ("fp8", "disable")

# Each flag's choices, or () if it takes no value, or int if it takes a count.
_ALLOWED: dict[str, tuple[str, ...] | type[int]] = {
    "--fast_build": (),
    "--fp8_rowwise_gemm_plugin": _DTYPES,
    "--fuse_fp4_quant": _SWITCH,
    "--gemm_allreduce_plugin": ("float16", "bfloat16", "disable"),
    "--gemm_plugin": (*_DTYPES, "fp8", "nvfp4"),
    "--gemm_swiglu_plugin": _FP8,
    "--log_level": ("internal_error", "error", "warning", "info", "verbose", "debug"),
    "--low_latency_gemm_plugin": _FP8,
    "--low_latency_gemm_swiglu_plugin": _FP8,
    "--monitor_memory": (),
    "--multiple_profiles": _SWITCH,
    "--nccl_plugin": _DTYPES,
    "--norm_quant_fusion": _SWITCH,
    "--opt_num_tokens": int,
    "--profiling_verbosity": ("layer_names_only", "detailed", "none"),
    "--reduce_fusion": _SWITCH,
    "--use_fused_mlp": _SWITCH,
    "--user_buffer": _SWITCH,
    "--weight_sparsity": (),
    "--workers": int,
}
_RECIPE_KEYS = {
    "--max_batch_size": "limits.max_batch_size",
    "--max_seq_len": "limits.max_seq_len",
    "--max_input_len": "limits.max_seq_len",
    "--max_num_tokens": "limits.max_num_tokens",
    "--max_draft_len": "speculation.max_draft_tokens",
    "--tp_size": "tensor_parallel",
}


def parse_flags(items: Sequence[str]) -> dict[str, str | None]:
    """Raise ValueError for an unknown or unsafe flag. The message is worded to follow the recipe's key and value."""
    try:
        words = [part for item in items for word in shlex.split(item) for part in word.split("=", 1)]
    except ValueError as error:
        raise ValueError("has a quote that is never closed") from error
    flags: dict[str, str | None] = {}
    while words:
        flag = words.pop(0)
        if flag not in _ALLOWED:
            raise ValueError(f"holds {flag}, {_why_not(flag)}")
        choices = _ALLOWED[flag]
        value = words.pop(0) if choices != () and words else None
        if isinstance(choices, tuple) and choices and value not in choices:
            raise ValueError(f"gives {flag} the value {value!r}; it takes one of {', '.join(choices)}")
        if choices is int and not (value and value.isdecimal() and int(value)):
            raise ValueError(f"gives {flag} the value {value!r}; it takes a whole number from 1")
        flags[flag] = value
    if flags.get("--multiple_profiles") == "enable" and "--opt_num_tokens" in flags:
        raise ValueError("has both --multiple_profiles and --opt_num_tokens, which trtllm-build refuses. Drop one")
    return flags


def _why_not(flag: str) -> str:
    if flag in _RECIPE_KEYS:
        return f"which comes from the recipe. Set {_RECIPE_KEYS[flag]} instead"
    if near := difflib.get_close_matches(flag, _ALLOWED, n=1, cutoff=0.85):
        return f"which is not a flag. Did you mean {near[0]}? Write it in full"
    return f"which is unknown, set by specserve, or breaks speculation. The flags allowed are {', '.join(_ALLOWED)}"
