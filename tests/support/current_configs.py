"""The configs of `current_models`: each family's published keys, with tiny sizes."""

from .checkpoints import END, EOT, START

EXPERTS = 4
SHAPE = {
    "vocab_size": 264,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": EOT,
}
_IMAGE, _VIDEO, _OPEN, _CLOSE, _AUDIO = range(259, 264)
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_ROUTED = {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def _qwen(model_type, **feed_forward):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    text = {
        "model_type": f"{model_type}_text",
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "head_dim": 64,
        "attn_output_gate": True,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "num_position_embeddings": 16}
    return {
        "model_type": model_type,
        "text_config": SHAPE | text | feed_forward,
        "vision_config": vision | {"out_hidden_size": SHAPE["hidden_size"]},
        "image_token_id": _IMAGE,
        "video_token_id": _VIDEO,
        "vision_start_token_id": _OPEN,
        "vision_end_token_id": _CLOSE,
    }


QWEN = _qwen("qwen3_5", intermediate_size=128)
QWEN_MOE = _qwen(
    "qwen3_5_moe",
    num_experts=EXPERTS,
    num_experts_per_tok=2,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=128,
)
NEMOTRON = {
    **SHAPE,
    **_ROUTED,
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "ME*M-",  # Mamba, experts, attention, Mamba and a dense layer
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
    "head_dim": 64,
    "intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "moe_latent_size": 64,
    "routed_scaling_factor": 2.5,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
LFM2 = SHAPE | {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "num_attention_heads": 2,
    "block_dim": SHAPE["hidden_size"],
    "conv_dim": SHAPE["hidden_size"],
    "block_ff_dim": 192,
    "block_multiple_of": 64,
}
GLM = {
    **SHAPE,
    **_ROUTED,
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "index_topk": 2048,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DEEPSEEK = {
    **SHAPE,
    **_ROUTED,
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 0, 0],  # The last is the MTP layer's.
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "topk_method": "noaux_tc",
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
}
_GEMMA_TEXT = SHAPE | {
    "model_type": "gemma4_text",
    "intermediate_size": 128,
    "head_dim": 64,
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 8,
    "hidden_size_per_layer_input": 0,
}
GEMMA = {
    "model_type": "gemma4",
    "text_config": {
        **_GEMMA_TEXT,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": SHAPE["vocab_size"],
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": "vision",
    },
    "vision_config": {
        **_TOWER,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "position_embedding_size": 16,
        "default_output_length": 280,
    },
    "vision_soft_tokens_per_image": 280,
    "image_token_id": _IMAGE,
    "video_token_id": _VIDEO,
    "audio_token_id": _AUDIO,
    "boi_token_id": _OPEN,
    "eoi_token_id": _CLOSE,
}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": SHAPE["hidden_size"],
    "text_config": {
        **_GEMMA_TEXT,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 0,
    },
}
GPT_OSS = SHAPE | {
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "head_dim": 64,
    "intermediate_size": 128,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "sliding_window": 8,
    "max_position_embeddings": 131072,
}
LLAMA = {
    "model_type": "llama4",
    "text_config": {
        **SHAPE,
        "model_type": "llama4_text",
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "interleave_moe_layer_step": 2,
        "head_dim": 64,
        "intermediate_size": 128,
        "intermediate_size_mlp": 192,
        "num_local_experts": EXPERTS,
        "attention_chunk_size": 128,
        "floor_scale": 8,
    },
    "vision_config": {
        **_TOWER,
        "intermediate_size": 256,
        "image_size": 28,
        **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64),
    },
    "image_token_index": _IMAGE,
    "boi_token_index": _OPEN,
    "eoi_token_index": _CLOSE,
}
MISTRAL = {
    "model_type": "mistral3",
    "text_config": {
        **SHAPE,
        "model_type": "ministral3",
        "num_hidden_layers": 2,
        "head_dim": 64,
        "intermediate_size": 128,
        "max_position_embeddings": 262144,
    },
    "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14},
    "image_token_index": _IMAGE,
    "tie_word_embeddings": False,
}

_SMALL = SHAPE | {"intermediate_size": 160, "num_hidden_layers": 4}
SMOLLM3 = _SMALL | {"model_type": "smollm3", "hidden_size": 512, "num_key_value_heads": 1, "rope_theta": 5e6}
PHI_4_MINI = _SMALL | {
    "model_type": "phi3",
    "num_hidden_layers": 2,
    "hidden_size": 384,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262144,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "longrope", "short_factor": [1 + i / 20 for i in range(48)], "long_factor": [9.0] * 48},
}
GEMMA_3_TEXT = _SMALL | {
    "model_type": "gemma3_text",
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 168,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
}
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": GEMMA_3_TEXT | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": _TOWER | {"image_size": 28, "patch_size": 14},
    "mm_tokens_per_image": 4,
}
GEMMA_4_E2B = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 48,
}
GEMMA_4_UNIFIED = {
    **{key: value for key, value in GEMMA["text_config"].items() if "per_layer_input" not in key},
    "model_type": "gemma4_unified_text",
}
QWEN_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
