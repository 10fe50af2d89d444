"""A random head that fits any tiny target, which may have only two layers."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from .llmapi_heads import write_head


def write_head_for(target, folder, method):
    """It reads the input of layers 1 and 2, and its KV cache has the shape of the target's."""
    config = json.loads((target / "config.json").read_text())
    config = config.get("text_config") or config
    width = config["hidden_size"]
    size = min(config.get("head_dim") or width // config["num_attention_heads"], width // 2)
    layers = {"hidden_size": width, "head_dim": size, "num_attention_heads": width // size}
    layers |= {"num_key_value_heads": 1} if width // size % 2 else {}
    own = {f"{'eagle_' * (method == 'eagle3')}aux_hidden_state_layer_ids": [1, 2]}
    write_head(
        folder, method, "speculators", layers, **own, **{"sample_from_anchor": True} if method == "dspark" else {}
    )
    tensors = load_file(folder / "model.safetensors")
    tensors["fc.weight"] = np.ascontiguousarray(tensors["fc.weight"][:, : 2 * width])
    save_file(tensors, folder / "model.safetensors")
    return folder
