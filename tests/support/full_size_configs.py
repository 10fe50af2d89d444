"""Configs with the sizes of published models, for plans that need no weights."""

import json

from .checkpoints import save_public, write_checkpoint


def _config(architecture, model_type, vocab, hidden, layers, heads, kv_heads, head_size, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
        **more,
    }


def _every(period, layers, usual):
    return [usual if (layer + 1) % period else "full_attention" for layer in range(layers)]


_DELTA = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
}

FULL_SIZE = {
    "qwen3.5-27b": _config(
        *("Qwen3_5ForCausalLM", "qwen3_5_text", 248320, 5120, 64, 24, 4, 256),
        **_DELTA,
        layer_types=_every(4, 64, "linear_attention"),
        linear_num_value_heads=48,
        intermediate_size=17408,
    ),
    "qwen3.5-35b-a3b": _config(
        *("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", 248320, 2048, 40, 16, 2, 256),
        **_DELTA,
        full_attention_interval=4,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "nemotron-3-nano": _config(
        *("NemotronHForCausalLM", "nemotron_h", 131072, 2688, 52, 32, 2, 128),
        hybrid_override_pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        mamba_num_heads=64,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
        conv_kernel=4,
        intermediate_size=1856,
        n_routed_experts=128,
        n_shared_experts=1,
        num_experts_per_tok=6,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
    ),
    "lfm2-1.2b": _config(
        *("Lfm2ForCausalLM", "lfm2", 65536, 2048, 16, 32, 8, 64),
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        conv_L_cache=3,
        conv_dim=2048,
        block_dim=2048,
        block_ff_dim=12288,
    ),
    "deepseek-v3": _config(
        *("DeepseekV3ForCausalLM", "deepseek_v3", 129280, 7168, 61, 128, 128, 64),
        **_LATENT,
        intermediate_size=18432,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        v_head_dim=128,
    ),
    "glm-5": _config(
        *("GlmMoeDsaForCausalLM", "glm_moe_dsa", 154880, 6144, 78, 64, 64, 64),
        **_LATENT,
        intermediate_size=12288,
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=2048,
    ),
    "deepseek-v4-flash": _config(
        *("DeepseekV4ForCausalLM", "deepseek_v4", 129280, 4096, 43, 64, 1, 512),
        compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
        sliding_window=128,
        qk_rope_head_dim=64,
        q_lora_rank=1024,
        o_groups=8,
        o_lora_rank=1024,
        index_n_heads=64,
        index_head_dim=128,
        index_topk=512,
        n_routed_experts=256,
        n_shared_experts=1,
        num_experts_per_tok=6,
        moe_intermediate_size=2048,
        num_nextn_predict_layers=1,
    ),
    "gemma-4-31b": _config(
        *("Gemma4ForCausalLM", "gemma4_text", 262144, 5376, 60, 32, 16, 256),
        layer_types=_every(6, 60, "sliding_attention"),
        sliding_window=1024,
        global_head_dim=512,
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        intermediate_size=21504,
    ),
    "gemma-4-e2b": _config(
        *("Gemma4ForCausalLM", "gemma4_text", 262144, 1536, 35, 8, 1, 256),
        layer_types=_every(5, 35, "sliding_attention"),
        sliding_window=512,
        global_head_dim=512,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=256,
        vocab_size_per_layer_input=262144,
        intermediate_size=6144,
    ),
    "gpt-oss-120b": _config(
        *("GptOssForCausalLM", "gpt_oss", 201088, 2880, 36, 64, 8, 64),
        layer_types=_every(2, 36, "sliding_attention"),
        sliding_window=128,
        num_local_experts=128,
        num_experts_per_tok=4,
        intermediate_size=2880,
    ),
    "llama-4-scout": _config(
        *("Llama4ForCausalLM", "llama4_text", 202048, 5120, 48, 40, 8, 128),
        attention_chunk_size=8192,
        num_local_experts=16,
        num_experts_per_tok=1,
        intermediate_size=8192,
        intermediate_size_mlp=16384,
    ),
}


def write_full_size(folder, name, **changes):
    write_checkpoint(folder, weights=False)
    (folder / "config.json").write_text(json.dumps(FULL_SIZE[name] | changes))
    save_public({}, folder / "model.safetensors")
    return folder
