"""Tiny random models of each family, as transformers 5 saves them, with the features that loaders tend to lose."""

import copy

import torch
import transformers

from .checkpoints import END, EOT, START, write_tokenizer

_SHAPE = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": EOT,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 10, "sliding_window": 8}
FAMILIES = {
    "qwen3": {"head_dim": 32, "max_position_embeddings": 32, "rope_parameters": YARN},
    "mixtral": {"num_local_experts": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3_moe": {**_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {
        **_GEMMA,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 700.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 300.0,
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 2.0, 3.0, 4.0],
            "long_factor": [9.0] * 4,
        },
    },
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}


def family_config(family, **changes):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(_SHAPE | FAMILIES.get(family, {}) | changes))


def write_family(folder, config, auto=transformers.AutoModelForCausalLM):
    """`config` is a family's name, or a whole config."""
    torch.manual_seed(0)
    model = auto.from_config(family_config(config) if isinstance(config, str) else config, attn_implementation="eager")
    for name, parameter in model.named_parameters():  # the usual zeros and ones would hide a dropped tensor
        parameter.data = 0.15 * torch.randn_like(parameter) + ("norm" in name)
    model.save_pretrained(write_tokenizer(folder))
    return model.eval()


def greedy_tokens(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
