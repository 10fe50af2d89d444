"""Tiny models of the fast runner's architectures, and the runner around them. They are on a GPU if there is one."""

import copy

import torch
import transformers

from specserve.runtime.backends.torch.device import device_for
from specserve.runtime.backends.torch.fast.runner import FastRunner

ON_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if ON_GPU else "cpu")
VOCAB = 264
_SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def tiny_model(kind="llama", seed=0, noise=0.0, dtype=torch.float16, **config):
    """Every weight is random, gains and biases too. With some `noise`, it makes a draft that is often right."""
    settings = transformers.AutoConfig.for_model(kind, **_SIZES | _HEADS | {"eos_token_id": 257} | config)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval().requires_grad_(False)
    base, extra = (torch.Generator().manual_seed(2 * seed + part) for part in (0, 1))
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=base) + noise * torch.randn(weight.shape, generator=extra)
        scale = 0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5 * (3 if "lm_head" in name else 1.5)
        weight.copy_(values * scale + ("norm" in name))
    return model


def exact_logits(model, tokens):
    """transformers' own, in float32 and with no cache."""
    return copy.deepcopy(model).float()(torch.tensor([tokens]), use_cache=False).logits[0]


def fast_runner(model, max_seq_len=128, slots=4, kv_tokens=10**6, int8=False, device=None, taps=()):
    return FastRunner(model, device or device_for(PLACE), max_seq_len, slots, kv_tokens, int8, taps)
