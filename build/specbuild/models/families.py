"""The decoder families whose configs we read in full. Each backend that builds engines takes some of them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: dict[str, Any]  # what its configuration class in transformers assumes for a key that is left out


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_QWEN2_EXPERTS = {
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

# The keys are the config's model_type.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
    "mixtral": Family(
        "MixtralForCausalLM",
        {**_MISTRAL, "num_local_experts": 8, "num_experts_per_tok": 2, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    ),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _QWEN | _QWEN2_EXPERTS | {"num_key_value_heads": 16}),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN | _QWEN3_EXPERTS | {"num_key_value_heads": 4}),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        {**_GEMMA, "max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    ),
    "granite": Family("GraniteForCausalLM", {"max_position_embeddings": 2048, "attention_multiplier": 1.0}),
}
GEMMAS = ("gemma2", "gemma3_text")


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.defaults, **config} if family else config


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the decoder alone. From 4B up, Gemma 3 nests it beside a vision tower, which we do not need."""
    if config.get("model_type") != "gemma3" or not config.get("text_config"):
        return config
    return {**config["text_config"], "model_type": "gemma3_text", "architectures": [FAMILIES["gemma3_text"].class_name]}
