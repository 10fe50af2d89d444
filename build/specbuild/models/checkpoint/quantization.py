"""Reads how a checkpoint is already quantized. Each tool records that in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MODELOPT_FILE = "hf_quant_config.json"

# Model Optimizer's algorithms, by the recipe's names for them.
_MODELOPT_NAMES = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_BLOCK_SCALES": "fp8",
    "fp8_pb_wo": "fp8",
    "W8A16": "int8",
    "W4A16": "int4",
    "NVFP4": "nvfp4",
    "W4A16_AWQ": "awq",
    "W4A8_AWQ": "w4a8_awq",
}


@dataclass(frozen=True)
class StoredQuantization:
    method: str  # transformers' quant_method
    settings: Mapping[str, Any]

    @property
    def algorithm(self) -> str | None:
        """The algorithm's name in Model Optimizer, or None if another tool was used."""
        return str(self.settings.get("quant_algo") or "its KV cache alone") if self.method == "modelopt" else None

    @property
    def name(self) -> str:
        """The recipe's name for this quantization if it has one, and otherwise the tool's."""
        if self.algorithm:
            return _MODELOPT_NAMES.get(self.algorithm, self.algorithm.lower())
        return "fp8" if (self.weights.get("type"), self.bits) == ("float", 8) else self.method

    @property
    def label(self) -> str:
        return f"Model Optimizer ({self.algorithm})" if self.algorithm else f"{self.method} ({self.bits:g} bits)"

    @property
    def bits(self) -> float:
        """The bits for each weight, not counting the scales."""
        if self.method == "bitsandbytes":  # Its config has the 4-bit settings even for 8 bits.
            return 4 if self.settings.get("load_in_4bit") else 8
        stated = self.settings.get("bits") or self.settings.get("w_bit") or self.weights.get("num_bits")
        if isinstance(stated, (int, float)):
            return stated
        return 4 if any(mark in (self.algorithm or self.method).lower() for mark in ("fp4", "w4a")) else 8

    @property
    def kv_cache(self) -> str | None:
        """The algorithm for which Model Optimizer has calibrated the KV cache."""
        if not self.algorithm:
            return None
        scheme = self.settings.get("kv_cache_quant_algo") or self.settings.get("kv_cache_scheme")
        if isinstance(scheme, dict):  # This is the form in config.json.
            bits = scheme.get("num_bits")
            return ("FP8" if bits == 8 else "NVFP4") if scheme.get("type") == "float" else f"INT{bits}"
        return scheme and str(scheme)

    @property
    def group_size(self) -> int | None:
        return self.settings.get("group_size") or self.weights.get("group_size")

    @property
    def skipped(self) -> list[str]:
        """Patterns of the modules that were left in 16 bits."""
        keys = ("exclude_modules", "modules_to_not_convert", "ignore")
        values = [self.settings[key] for key in keys if self.settings.get(key)]
        return [str(pattern) for value in values for pattern in (value if isinstance(value, list) else [value])]

    @property
    def groups(self) -> dict[str, Any]:
        """The schemes of compressed-tensors, each for some of the modules."""
        groups = self.settings.get("config_groups")
        return groups if isinstance(groups, dict) else {}

    @property
    def weights(self) -> Mapping[str, Any]:
        first = next(iter(self.groups.values()), None)
        return (first.get("weights") if isinstance(first, dict) else None) or {}

    def modelopt_file(self) -> dict[str, Any]:
        """The content of MODELOPT_FILE, for an export that has its settings only in config.json."""
        settings = {"quant_algo": self.algorithm, "kv_cache_quant_algo": self.kv_cache, "exclude_modules": self.skipped}
        return {"quantization": settings | ({"group_size": self.group_size} if self.group_size else {})}


def stored_quantization(config: Mapping[str, Any], modelopt: Mapping[str, Any]) -> StoredQuantization | None:
    """`modelopt` is the content of MODELOPT_FILE, which TensorRT-LLM prefers to config.json."""
    if isinstance(settings := modelopt.get("quantization"), dict):
        return StoredQuantization("modelopt", settings)
    settings = config.get("quantization_config") or config.get("compression_config") or config.get("quantization")
    if not settings or not isinstance(settings, dict):
        return None
    if settings.get("quant_algo"):
        return StoredQuantization("modelopt", settings)
    by_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if by_bitsandbytes else "an unnamed tool")
    return StoredQuantization(str(method).lower(), settings)
