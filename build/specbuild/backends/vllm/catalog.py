"""What the supported release of vLLM has, so that `check` needs no vLLM. A test compares this with its registry."""

from functools import cache
from pathlib import Path
from typing import Literal

from ...models.checkpoint import Checkpoint

# `adapters` means LoRA, `stages` means pipeline parallelism, and `taps` means that a head can read its inner layers.
Feature = Literal["multimodal", "recurrent", "adapters", "stages", "taps"]

# The model types and the architectures from which vLLM makes an MTP head.
WITH_MTP = (
    *("bailing_hybrid", "deepseek_v3", "deepseek_v32", "deepseek_v4", "dots3_note", "ernie4_5_moe", "exaone4_5"),
    *("exaone_moe", "gemma4_assistant", "gemma4_unified_assistant", "glm5_next", "glm_moe_dsa", "hy_v3", "hy_v4"),
    *("hy_v4_vl", "inkling_mm_model", "inkling_text", "intern_s2_preview", "interns2_mobius", "kimi_k3"),
    *("longcat_flash", "minimax_m3_vl", "nemotron4", "nemotron4_text", "nemotron_h", "nemotron_h_puzzle"),
    *("pangu_ultra_moe", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "qwen4_exp"),
    *("qwen4_exp_text", "step3p5", "step3p7", "step5", "step5_vl", "BailingMoeV2_5ForCausalLM"),
    *("BailingMoeV3ForCausalLM", "BailingMoeV3VLForConditionalGeneration", "Glm4MoeForCausalLM"),
    *("Glm4MoeLiteForCausalLM", "GlmOcrForConditionalGeneration", "MiMoForCausalLM", "MiMoV2FlashForCausalLM"),
    *("MiMoV2ForCausalLM", "MiMoV2OmniForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
    *("Nemotron3_5TranscribeForConditionalGeneration", "NemotronH_Omni_Reasoning_V3"),
    *("NemotronH_Super_Omni_Reasoning_V3", "Step3p5ForCausalLM", "Step3p7ForConditionalGeneration"),
    *("Step5ForCausalLM", "Step5ForConditionalGeneration"),
)
WITHOUT_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")

# The lowest compute capability for each quant_method of a config.json, and for each algorithm of Model Optimizer.
QUANTIZATIONS = {
    **dict.fromkeys(("gptq", "auto-round"), 60),
    **dict.fromkeys(("compressed-tensors", "quark"), 70),
    **dict.fromkeys(("awq", "fp8", "w4afp8", "humming"), 75),
    **dict.fromkeys(("mxfp4", "mxfp8"), 80),
}
MODELOPT_ALGORITHMS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "INT8_PB_WO", "MIXED_PRECISION"), 75),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8", "MXFP8"), 80),
}
SPARSE_ATTENTION_SM = 90


@cache
def architectures() -> dict[str, list[str]]:
    lines = Path(__file__).with_name("architectures.txt").read_text(encoding="utf-8").splitlines()
    return {name: features for name, *features in map(str.split, lines) if name != "#"}


def has(checkpoint: Checkpoint, feature: Feature) -> bool:
    return feature in architectures().get(checkpoint.architecture, ())


def has_mtp(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in WITH_MTP or checkpoint.architecture in WITH_MTP
