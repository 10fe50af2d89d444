"""Writes fixtures/random: heads with random weights, each with the logits that `speculators` computes for it.

In the environment that reference.py describes, from tests/:

    python -m heads.make_random

Each expected.safetensors holds `tokens`, the target's `taps` for them, and `logits` over the draft vocabulary.

- EAGLE-3: steps 1 to 3 of the chain that is fed the last three tokens. The target has computed the tokens before them.
- DFlash: the slots that predict, in order, of the block whose anchor is the last token.
"""

import shutil
import zlib

import torch
from safetensors.torch import save_file
from speculators.models.eagle3 import Eagle3DraftModel

from heads import reference
from heads.reference import FIXTURES, TRAINER_FLAGS, windowed

TOKENS = 20
TRIMMED = 48
MASK = 259
BASE = {"rope_type": "default", "rope_theta": 500.0}
# With so short an original context, the frequencies fall in all three of the bands that these scalings treat apart.
LLAMA3 = BASE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = BASE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

CASES = {
    "eagle3-plain": {"layer": {"rope_parameters": BASE}},
    "eagle3-norm-before-residual": {
        "norm_before_residual": True,
        "trimmed": False,
        "layer": {"rope_parameters": LLAMA3},
    },
    "eagle3-norm-before-fc": {
        "norm_before_fc": True,
        "taps": [1, 6],
        "layer": {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12},
    },
    "eagle3-fc-norm": {"fc_norm": True, "taps": [0, 3, 4, 7], "layer": {"attention_bias": True, "mlp_bias": True}},
    "eagle3-norm-output": {
        "norm_output": True,
        "embed_requires_grad": True,
        "taps": [1, 3, 6],
        "layer": {"num_hidden_layers": 2, "rms_norm_eps": 0.01},
    },
    "eagle3-trainer-defaults": {**TRAINER_FLAGS, "layer": windowed(2048, True)},
    # speculators counts the window back from a chain's first row, and does not move it for steps 2 and 3.
    "eagle3-window": {"layer": windowed(6, True, False)},
    "eagle3-narrow": {"trimmed": False, "width": 16},
    "dflash-plain": {"trimmed": False, "taps": [2, 4, 6], "layer": {"num_hidden_layers": 2, "rope_parameters": BASE}},
    "dflash-window": {"taps": [1, 5], "block_size": 5, "layer": windowed(6, True, False)},
    "dflash-non-causal": {
        "sliding_window_non_causal": True,
        "taps": [0, 3, 4, 7],
        "layer": {**windowed(6, True), "attention_bias": True, "rope_parameters": LLAMA3},
    },
    "dflash-from-anchor": {
        "sample_from_anchor": True,
        "taps": [3],
        "layer": {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "rms_norm_eps": 0.01},
    },
    "dflash-last-layer": {"trimmed": False, "taps": [4, 8]},
    "dflash-yarn-gelu": {"trimmed": False, "layer": {"rope_parameters": YARN, "hidden_act": "gelu_pytorch_tanh"}},
}


def build(method, target, *, trimmed=True, width=None, layer=None, **options):
    kept = torch.randperm(target.config.vocab_size)[:TRIMMED].tolist() if trimmed else None
    if method == "dflash":
        options = {"block_size": 4, "mask_token_id": MASK, **options}
    head = reference.new_head(method, target, kept=kept, layer={"intermediate_size": 24, **(layer or {})}, **options)
    return narrowed(head, target, width) if width else head


def narrowed(head, target, width):
    """speculators converts and saves `target_hidden_size`, but its forward pass ignores it. Only `fc` differs."""
    config = head.config
    config.target_hidden_size, config.embed_requires_grad = target.config.hidden_size, True
    config.transformer_layer_config.hidden_size = width
    config.transformer_layer_config.head_dim = width // config.transformer_layer_config.num_attention_heads
    head = Eagle3DraftModel(config)
    head.fc = torch.nn.Linear(len(head.target_layer_ids) * config.target_hidden_size, width, bias=False)
    return head


@torch.no_grad()
def randomise(head):
    """Draws every weight that is the head's own. Norm weights of one would hide a norm that is missed or swapped."""
    borrowed = set(head._keys_to_ignore_on_save)
    if not getattr(head.config, "embed_requires_grad", False):
        borrowed.add("embed_tokens.weight")
    for name, weight in sorted(head.named_parameters()):
        if name in borrowed:
            continue
        if name.endswith(".bias"):
            weight.normal_(0, 0.5)
        elif weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, weight.shape[1] ** -0.5 * (3 if name == "lm_head.weight" else 1))


def write_case(name, target):
    torch.manual_seed(zlib.crc32(name.encode()))
    method, folder = name.split("-")[0], FIXTURES / "random" / name
    tokens = torch.randint(256, (TOKENS,))
    head = build(method, target, **CASES[name]).eval()
    randomise(head)
    reference.save_head(head, folder, "tiny-target")
    if head.config.target_hidden_size is None:
        # The logits then come from the saved files, so they cannot rest on a setting that was not saved.
        head = reference.load_head(folder, target)
    taps = reference.join_taps(reference.residual_stream(target, tokens), head.target_layer_ids)
    if method == "eagle3":
        logits = reference.eagle3_logits(head, tokens, taps)[-reference.STEPS]
    else:
        logits = reference.dflash_logits(head, tokens, taps, [TOKENS - 1])[0]
    save_file({"tokens": tokens, "taps": taps, "logits": logits.contiguous()}, folder / "expected.safetensors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    shutil.rmtree(FIXTURES / "random", ignore_errors=True)
    tiny = reference.load_target(FIXTURES / "target")
    for case in CASES:
        write_case(case, tiny)
