"""What the LLM API's loaders need of a head's files, and what they take the head to be. No head is computed.

Upstream skips every key and tensor that it does not know, and so does this. Each loader returns what it understood,
for a test to compare with what the head is. `taps` are the target's layers whose OUTPUT the head gets.
"""

import json
from pathlib import Path

from .speculation import NEWER, require


def load(speculation, target, arguments):
    """Any mode that runs in one engine is a part of the target's class."""
    if speculation.kind == "DraftTarget" or not speculation.path:
        return None
    target = target | target.get("text_config", {})
    folder = Path(speculation.path)
    require(folder.is_absolute(), "a relative path would be taken for a hub id")
    config = json.loads((folder / "config.json").read_text())
    if speculation.kind == "DSpark" and config["model_type"] == "deepseek_v4":  # Its stages are the target's mtp.*.
        require(speculation.block_size == speculation.max_draft_len, "DSpark block_size must equal max_draft_len")
        return {"taps": config["dspark_target_layer_ids"]}
    assert "auto_map" not in config, "upstream trusts a head's own code, whatever trust_remote_code says"
    if speculation.kind == "MTP":
        return _assistant(speculation, config, target, _shapes(folder))
    require(config.get("model_type") in ("llama", "qwen3"), "AutoConfig does not know the model_type")
    require(config.get("architectures"), "the loader reads architectures[0]")
    dtype = target.get("torch_dtype") or target["dtype"]
    require(config.get("torch_dtype") == dtype, "the head shares the target's tables or its KV cache")
    loader = {"DFlash": _dflash, "DSpark": _dspark}.get(speculation.kind, _eagle3)
    facts, wanted, stored = loader(speculation, config, target, _shapes(folder), arguments)
    for name, shape in wanted.items():
        require(stored.get(name) == shape, f"{name} is {stored.get(name)}, and the model has {shape}")
    require(all(0 <= tap < target["num_hidden_layers"] for tap in facts["taps"]), "a tap is never written")
    rope = {"rope_theta": config.get("rope_theta", 1e4), "rope_scaling": config.get("rope_scaling")}
    return facts | rope | {"positions": config.get("max_position_embeddings", 2048)}


def _shapes(folder):
    from safetensors import safe_open

    shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    for path in () if shapes else folder.glob("*.bin"):
        import torch

        shapes |= {name: list(value.shape) for name, value in torch.load(path, weights_only=True).items()}
    require(shapes, f"No weight files found in {folder}.")
    return shapes


def _head_size(config):
    default = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or default


def _layer(config, prefix, norms, inputs=1):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (_head_size(config) * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    shapes = {
        "self_attn.q_proj": [queries, inputs * hidden],
        "self_attn.k_proj": [keys, inputs * hidden],
        "self_attn.v_proj": [keys, inputs * hidden],
        "self_attn.o_proj": [hidden, queries],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
        **{name: [hidden] for name in ("post_attention_layernorm", *norms)},
    }
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def _eagle3(speculation, config, target, stored, arguments):
    hidden, layers, depth = config["hidden_size"], config["num_hidden_layers"], target["num_hidden_layers"]
    require(speculation.eagle3_layers_to_capture or depth > 5, "Not enough hidden layers for default EAGLE3 capture")
    taps = sorted(speculation.eagle3_layers_to_capture or (1, depth // 2 - 1, depth - 4))
    width, options = config.get("target_hidden_size", hidden), config.get("eagle_config", {})
    require(width == target["hidden_size"], f"target_hidden_size is {width}")
    flags = {
        "norm_output": options.get("return_hidden_post_norm") or (NEWER and config.get("norm_output")),
        "norm_before_fc": NEWER and options.get("norm_before_fc"),
        "fc_norm": NEWER and config.get("fc_norm"),
    }
    if NEWER:
        theirs, ours = ("layers.0.", "midlayer.") if layers == 1 else ("layers.", "midlayer.")
        stored = {
            ours + name.removeprefix(theirs) if name.startswith(theirs) else name: stored[name] for name in stored
        }
    else:  # The head's layers are further layers of the target's cache, one for each drafted token.
        sizes = [(each["num_key_value_heads"], _head_size(each)) for each in (config, target)]
        require(sizes[0] == sizes[1] and layers <= speculation.max_draft_len, "the head writes outside its KV cache")
    wanted = {"norm.weight": [hidden]} | ({"fc.weight": [hidden, width * len(taps)]} if len(taps) > 1 else {})
    wanted |= _layer(config, "midlayer.0." if layers > 1 else "midlayer.", ("hidden_norm", "input_layernorm"), 2)
    for index in range(1, layers):
        wanted |= _layer(config, f"midlayer.{index}.", ("hidden_norm",))
    vocabulary = config.get("draft_vocab_size") or config["vocab_size"]
    if vocabulary != config["vocab_size"]:
        wanted["d2t"] = [vocabulary]
    if "d2t" in wanted or "lm_head.weight" in stored:
        wanted["lm_head.weight"] = [vocabulary, hidden]
    if width != hidden:  # Otherwise it takes the target's, even if the head has its own.
        wanted["embed_tokens.weight"] = [config["vocab_size"], hidden]
    if flags["norm_before_fc"]:
        wanted["input_norm.weight"] = [width * len(taps)]
    if flags["fc_norm"]:
        wanted |= {f"fc_norm.{index}.weight": [width] for index in range(len(taps))}
    return {"taps": taps, "flags": sorted(name for name in flags if flags[name])}, wanted, stored


def _dflash(speculation, config, target, stored, arguments):
    hidden, layers, options = config["hidden_size"], config["num_hidden_layers"], config.get("dflash_config", {})
    require(hidden == target["hidden_size"], "the head takes the target's embedding and LM head")
    tokens = arguments.max_batch_size * (1 + speculation.max_draft_len)
    require(tokens <= arguments.max_num_tokens, "max_batch_size x (1 + max_draft_len) exceeds max_num_tokens")
    assert arguments.kv_cache_config.enable_block_reuse is False, "the head would have no context for a reused prefix"
    taps = sorted(speculation.target_layer_ids or options.get("target_layer_ids") or ())
    wanted = {"fc.weight": [hidden, hidden * len(taps)], "hidden_norm.weight": [hidden], "norm.weight": [hidden]}
    for index in range(layers):
        wanted |= _layer(config, f"layers.{index}.", ("input_layernorm",))
        if config["model_type"] == "qwen3":
            wanted |= {f"layers.{index}.self_attn.{each}_norm.weight": [_head_size(config)] for each in "qk"}
    # Qwen3's config class drops the window unless use_sliding_window is set.
    windowed = config.get("use_sliding_window", config["model_type"] != "qwen3") and config.get("sliding_window")
    kinds = config.get("layer_types") or ["full_attention"] * layers
    masks = (speculation.mask_token_id, options.get("mask_token_id"), config["vocab_size"])
    facts = {
        "taps": taps,
        "mask_token_id": next(each for each in masks if each is not None),
        "causal_windows": [windowed if windowed and "sliding" in kind else None for kind in kinds],
    }
    return facts, wanted, stored


def _dspark(speculation, config, target, stored, arguments):
    def setting(key):
        places = (config.get("dspark_config", {}), config.get("dflash_config", {}), config)
        return next((place[key] for place in places if place.get(key) is not None), None)

    facts, wanted, stored = _dflash(speculation, config, target, stored, arguments)
    block = speculation.block_size or setting("block_size")
    require(block == speculation.max_draft_len, "DSpark block_size must equal max_draft_len")
    require(setting("markov_head_type") in (None, "vanilla"), "only the 'vanilla' Markov head is supported")
    rank = setting("markov_rank") or 0
    require(rank or "markov_head.markov_w1.weight" not in stored, "it ships markov_w1, but markov_rank resolved to 0")
    wanted |= {f"markov_head.markov_w{n}.weight": [config["vocab_size"], rank] for n in (1, 2) if rank}
    return facts | {"markov_rank": rank, "shift_label": setting("shift_label") is not False}, wanted, stored


def _assistant(speculation, config, target, stored):
    require(config["architectures"] == ["Gemma4AssistantForCausalLM"], "Unknown architecture for the draft")
    require(not (speculation.draft_len_schedule or speculation.sa_config), "it drafts only a chain of one length")
    shape = [config["text_config"]["hidden_size"], 2 * target["hidden_size"]]
    require(stored.get("pre_projection.weight") == shape, f"pre_projection.weight is not {shape}")
    return {"assistant": config["text_config"]["layer_types"]}
