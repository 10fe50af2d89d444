"""Settings that TensorRT-LLM's model classes implement, but that its converter reads wrongly or not at all.

They are written into the converted checkpoint's config.json, from which `trtllm-build` makes the
network. None changes a weight. An engine from elsewhere is checked for the same values.
"""

import math
from typing import Any

from ...models.architecture import window_period
from ...models.families import with_defaults
from ...models.plan import ModelPlan

_AS_ROUTED, _RENORMALIZED = 0, 1  # of MoeConfig.ExpertScaleNormalizationMode


def corrections(model: ModelPlan) -> dict[str, Any]:
    """By their names in config.json, with a dot for a key within a section."""
    shape, config = model.architecture, model.checkpoint.text_config
    if shape.family in ("qwen2_moe", "qwen3_moe"):
        # The converter never reads norm_topk_prob, which every published Qwen3 sets.
        return {"moe.normalization_mode": _RENORMALIZED if config.get("norm_topk_prob") else _AS_ROUTED}
    if shape.family == "gemma3_text":
        # The converter ignores layer_types. The rope tables depend on the scaling, so `converter_config` sets it too.
        return {"rotary_scaling": shape.rope_scaling, "_sliding_window_pattern": window_period(shape.windows)}
    if shape.family == "granite":
        # The converter takes a multiplier of exactly 1 to mean the usual scale.
        return {"attention_multiplier": with_defaults(config)["attention_multiplier"] * math.sqrt(shape.head_size)}
    return {}


def corrected(config: dict[str, Any], model: ModelPlan) -> dict[str, Any]:
    config = dict(config)
    for name, value in corrections(model).items():
        section, _, key = name.rpartition(".")
        config |= {section: config[section] | {key: value}} if section else {key: value}
    return config
