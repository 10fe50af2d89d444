"""Tiny checkpoints of the families with recurrent layers. `current_models` has the commonest in more detail."""

import torch

from .current_models import CURRENT, write_current
from .transformers_models import LLAMA_LIKE, write_model

_MIXED = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_CONVOLVED = {**LLAMA_LIKE, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA_2 = {**LLAMA_LIKE, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN = {**LLAMA_LIKE, **_DELTA, **_EXPERTS, "num_experts": 3, "shared_expert_intermediate_size": 16, "head_dim": 16}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LATENT |= _MIXED | _EXPERTS | {"intermediate_size": 48, "num_local_experts": 4, "n_group": 1, "topk_group": 1}
OTHERS = {
    "qwen3_next": _QWEN | _MIXED,
    "lara_mini": _QWEN | _MIXED | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    "olmo_hybrid": LLAMA_LIKE | _DELTA | _MIXED,
    "kimi_linear": _LATENT | {"linear_head_dim": 8, "linear_num_heads": 4},
    "bailing_hybrid": _LATENT | {"head_dim": 8},
    "lfm2_moe": _CONVOLVED | _EXPERTS | {"num_experts": 3, "num_dense_layers": 1},
    "lfm3": _CONVOLVED | {"head_dim": 8},
    "granitemoehybrid": _MAMBA_2 | _MIXED | {"num_local_experts": 3, "shared_intermediate_size": 16},
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 64},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 8, "chunk_size": 16},
    "jamba": LLAMA_LIKE | {"num_experts": 3, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
}
COMMONEST = [family for family, record in CURRENT.items() if record.recurrent]


def write_recurrent(folder, family, seed=0):
    """Write one of `COMMONEST` or `OTHERS`, and return transformers' model of it."""
    if family in CURRENT:
        return write_current(folder, family)
    model = write_model(folder, family, seed, **OTHERS[family]).requires_grad_(False)
    if family in ("mamba", "falcon_mamba", "mamba2"):
        vars(model.config).pop("num_attention_heads")  # No published config has it.
    for name, tensor in model.named_parameters():  # A memory must take in enough, and keep it long enough, to matter.
        if name.endswith("A_log"):
            tensor.uniform_(-3, -1)
        elif name.endswith(("dt_bias", "dt_proj.bias")):
            tensor.uniform_(-1, 0)
        elif not tensor.any():
            tensor.normal_(0, 0.2)
    model.save_pretrained(folder)
    return model


def uncached_logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()
