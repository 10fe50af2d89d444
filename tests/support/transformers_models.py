"""Tiny models of many kinds for the transformers runner."""

import torch
import transformers

from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends.torch.runner import TorchRunner
from support.checkpoints import write_tokenizer

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2}
KINDS = {
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},  # ALiBi, and no position_ids
    "gpt_neox": {"intermediate_size": 48},
    "mistral": {**LLAMA_LIKE, "sliding_window": 6},
    "gemma2": {**LLAMA_LIKE, "sliding_window": 6, "head_dim": 8, "attn_logit_softcapping": 0.2},
    "gpt_oss": {**LLAMA_LIKE, "sliding_window": 6, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 3},
    "phi3": LLAMA_LIKE,
}


def write_model(folder, kind, seed=0, **config):
    torch.manual_seed(seed)
    ends = {"eos_token_id": 257, "bos_token_id": 256, "pad_token_id": 258}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | ends | config)
    )
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model.eval()


def load(folder, slots=3, taps=(), **settings):
    defaults = {"dtype": "float32", "device": "auto", "gpus": None, "compile": False, "trust_remote_code": False}
    entry = EngineEntry("tiny", None, ".", "none", 264, 128, settings=defaults | settings)
    return TorchRunner(folder, entry, slots, taps)
