"""Rewrites a head that `speculators` saved into the layout of the method's authors. Only a pickle needs torch."""

import json

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

DTYPES = {"F32": np.float32, "F16": np.float16, "I64": np.int64, "BOOL": np.bool_}
EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
LAYER_KEYS = (
    "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "hidden_act max_position_embeddings rms_norm_eps"
)


def obstacles(head, target_layers):
    """What the head in this folder uses that its original layout cannot say. Empty if it can be rewritten."""
    config = read_config(head)
    layer = config["transformer_layer_config"]
    found = {"window": "sliding_attention" in (layer.get("layer_types") or [])}
    if config["speculators_model_type"] == "eagle3":
        found |= {flag: config[flag] for flag in EAGLE3_FLAGS}
        found |= {
            "taps": config["eagle_aux_hidden_state_layer_ids"] != [2, target_layers // 2, target_layers - 3],
            "layers": layer["model_type"] != "llama" or layer["num_hidden_layers"] != 1,
            "head_dim": layer["head_dim"] * layer["num_attention_heads"] != layer["hidden_size"],
            "biases": layer["attention_bias"] or layer.get("mlp_bias"),
            "rope scaling": layer["rope_parameters"]["rope_type"] != "default",
        }
    else:
        found |= {
            # z-lab has no id for the embedding, and its id for the last layer gives the state after the final norm.
            "taps": not all(0 < tap < target_layers for tap in config["aux_hidden_state_layer_ids"]),
            "trimmed vocabulary": config["draft_vocab_size"] != layer["vocab_size"],
            "sample_from_anchor": config["sample_from_anchor"],
        }
    return [name for name, present in found.items() if present]


def original_eagle3(head, folder, target_layers, *, pickle=False):
    """SafeAILab's layout, in `folder`. It names neither its taps nor its target."""
    config, tensors = read_head(head, target_layers)
    flat = flat_config(config, tensors) | {
        "architectures": ["LlamaForCausalLM"],
        "draft_vocab_size": config["draft_vocab_size"],
    }
    if config["target_hidden_size"]:
        flat["target_hidden_size"] = config["target_hidden_size"]
    if not config["embed_requires_grad"]:
        del tensors["embed_tokens.weight"]
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    return write_head(folder, flat, tensors, pickle=pickle)


def original_dflash(head, folder, target_layers, *, nested_block_size=False):
    """z-lab's layout, in `folder`. Its newer heads keep `block_size` inside `dflash_config`."""
    config, tensors = read_head(head, target_layers)
    layer = config["transformer_layer_config"]
    # z-lab numbers a tap by the layer that it leaves, and speculators by the layer that it enters.
    taps = [tap - 1 for tap in config["aux_hidden_state_layer_ids"]]
    flat = flat_config(config, tensors) | {
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "attention_bias": layer["attention_bias"],
        "head_dim": layer["head_dim"],
        "layer_types": ["full_attention"] * layer["num_hidden_layers"],
        "sliding_window": None,
        "use_sliding_window": False,
        "num_target_layers": target_layers,
        "dflash_config": {"mask_token_id": config["mask_token_id"], "target_layer_ids": taps},
    }
    (flat["dflash_config"] if nested_block_size else flat)["block_size"] = config["block_size"]
    return write_head(folder, flat, tensors)


def dspark(head, folder, layout, target_layers, *, rank=8, **keys):
    """A DFlash head with random Markov and confidence parts, as speculators, DeepSpec or SpecForge would save it."""
    if layout != "speculators":
        head = original_dflash(head, folder, target_layers)
    config, tensors = read_config(head), read_tensors(head)
    layer = config.get("transformer_layer_config", config)
    shapes = {
        "markov_head.markov_w1.weight": (layer["vocab_size"], rank),
        "markov_head.markov_w2.weight": (config.get("draft_vocab_size", layer["vocab_size"]), rank),
        "confidence_head.proj.weight": (1, layer["hidden_size"] + rank),
        "confidence_head.proj.bias": (1,),
    }
    random = np.random.default_rng(0)
    tensors |= {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items() if rank}
    own = {"markov_rank": rank, "markov_head_type": "vanilla"}
    own |= {"enable_confidence_head": bool(rank), "confidence_head_with_markov": True}
    if layout == "speculators":
        config |= own | {"speculators_model_type": "dspark", "architectures": ["DSparkSpeculator"]}
    elif layout == "deepspec":
        section = config.pop("dflash_config")
        config |= own | section | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
    else:
        config["dflash_config"] |= own | {"projector_type": "dspark", "confidence_head_alpha": 1.0}
        config["architectures"] = ["DSparkDraftModel"]
    return write_head(folder, config | keys, tensors)


def gemma_dspark(target, folder):
    """A random one-layer head, as DeepSpec makes one for the Gemma 4 in `target`: from a copy of its text config."""
    config = read_config(target)["text_config"] | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config |= {"architectures": ["Gemma4DSparkModel"], "target_layer_ids": [0, 1], "block_size": 3}
    config |= {"mask_token_id": 259, "markov_rank": 4, "markov_head_type": "vanilla", "tie_word_embeddings": False}
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["global_head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_global_key_value_heads"] * size
    attention = {"q_proj": (queries, width), "k_proj": (keys, width), "o_proj": (width, queries)}
    layer = {f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": size, "k_norm": size}).items()}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {f"{name}_layernorm": width for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (width, 2 * width), "hidden_norm": width, "norm": width}
    shapes |= dict.fromkeys(("embed_tokens", "lm_head"), (config["vocab_size"], width))
    shapes |= dict.fromkeys(("markov_head.markov_w1", "markov_head.markov_w2"), (config["vocab_size"], 4))
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return write_head(folder, config, tensors | {"layers.0.layer_scalar": np.ones(1, np.float32)})


def flat_config(config, tensors):
    """The layers' settings at the top level, with RoPE as transformers 4 wrote it."""
    layer = config["transformer_layer_config"]
    scaling = dict(layer["rope_parameters"])
    base = scaling.pop("rope_theta")
    return {key: layer[key] for key in LAYER_KEYS.split()} | {
        "rope_theta": base,
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "tie_word_embeddings": False,
        "torch_dtype": tensors["fc.weight"].dtype.name,
    }


def read_config(head):
    return json.loads((head / "config.json").read_text())


def read_head(head, target_layers):
    if found := obstacles(head, target_layers):
        raise ValueError(f"The original layout cannot express {head.name}: {', '.join(found)}.")
    return read_config(head), read_tensors(head)


def read_tensors(head):
    return {name: as_array(**entry) for name, entry in deserialize((head / "model.safetensors").read_bytes())}


def as_array(dtype, shape, data):
    if dtype == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(data, DTYPES[dtype]).reshape(shape)


def write_head(folder, config, tensors, *, pickle=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if pickle:
        import torch

        torch.save({name: torch.tensor(tensor) for name, tensor in tensors.items()}, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
