"""Tiny heads in each published layout, for a backend that only loads them. Their weights are noise."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from .checkpoints import random_weights, save_public, write_checkpoint

MTP = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe", "num_nextn_predict_layers": 1}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
HYBRID = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "linear_conv_kernel_dim": 4}
_BLOCK = {"block_size": 6, "mask_token_id": 260}
_OWN = {"eagle3": {"draft_vocab_size": 100}, "dflash": _BLOCK, "dspark": _BLOCK | {"markov_rank": 8}}
_LAYERS = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def write_target(folder, **config):
    """It has eight layers, so the usual taps of EAGLE-3 are the inputs of layers 2, 4 and 5."""
    write_checkpoint(folder, **{"num_hidden_layers": 8} | config)
    if config.get("weights", True):
        tensors = load_file(folder / "model.safetensors")
        for layer in range(config.get("num_nextn_predict_layers", 0)):
            tensors[f"model.layers.{8 + layer}.enorm.weight"] = np.ones(64, np.float32)
        if config.get("model_type") == "qwen2":
            biased = [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]
            tensors |= {name.replace("weight", "bias"): np.zeros(len(tensors[name]), np.float32) for name in biased}
        save_public(tensors, folder / "model.safetensors")
    return folder


def write_head(folder, method, layout="original", layers=None, **own):
    """`layers` has keys of its decoder layers, and `own` those of the method. It has three taps."""
    layers = _LAYERS | {"model_type": "llama" if method == "eagle3" else "qwen3"} | (layers or {})
    own = _OWN[method] | own
    if layout == "speculators":
        taps = {"aux_hidden_state_layer_ids": [1, 3, 6]} if method != "eagle3" else {}
        config = {"speculators_model_type": method, "transformer_layer_config": layers, **taps, **own}
    elif method == "dflash":
        config = {**layers, "dflash_config": {"target_layer_ids": [0, 2, 5], **own}}
    elif method == "dspark":
        config = {"architectures": ["Qwen3DSparkModel"], **layers, "target_layer_ids": [0, 2, 5], **own}
    else:
        config = {"architectures": ["LlamaForCausalLM"], **layers, **own}
    tensors = _tensors(method, layers, own)
    if (method, layout) == ("eagle3", "original"):
        tensors = {name.replace("layers.0.", "midlayer."): value for name, value in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "config.Own"}}))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _tensors(method, layers, own):
    width, size, drafted = layers["hidden_size"], layers["head_dim"], own.get("draft_vocab_size", 264)
    tapped = own.get("target_hidden_size", width)
    shapes = {
        name.removeprefix("model.").removesuffix(".weight"): value.shape
        for name, value in random_weights(layers, 0, 0).items()
    }
    shapes |= {"fc": (width, 3 * tapped), "lm_head": (drafted, width)}
    for layer in range(layers["num_hidden_layers"] * (layers["model_type"] == "qwen3")):
        shapes |= {f"layers.{layer}.self_attn.{each}_norm": (size,) for each in "qk"}
    if rank := own.get("markov_rank"):
        shapes |= {f"markov_head.markov_w{n}": (264, rank) for n in (1, 2)}
    if method != "eagle3":
        shapes["hidden_norm"] = (width,)
    else:
        shapes["layers.0.hidden_norm"] = (width,)
        shapes |= {name: (shapes[name][0], 2 * width) for name in (f"layers.0.self_attn.{p}_proj" for p in "qkv")}
    shapes |= {"input_norm": (3 * tapped,)} if own.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{tap}": (tapped,) for tap in range(3 * own.get("fc_norm", 0))}
    random = np.random.default_rng(1)
    tensors = {f"{name}.weight": random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    return tensors | ({"d2t": np.arange(drafted), "t2d": np.ones(264, bool)} if drafted < 264 else {})
