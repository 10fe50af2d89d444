"""What the converter reads from each family's config, oversights and all, and the model that this makes."""

import math

_MIXTURES = {"mixtral": "num_local_experts", "qwen2_moe": "num_experts", "qwen3_moe": "num_experts"}
_GEMMAS = ("gemma2", "gemma3_text")
_NO_WINDOW = 2**30
ARCHITECTURES = [
    f"{name}ForCausalLM"
    for name in "Llama Mistral Qwen2 Qwen3 Mixtral Qwen2Moe Qwen3Moe Gemma2 Gemma3 Phi3 Granite".split()  # noqa: SIM905
]


def read_config(source):
    """`source` is a config.json. Like transformers 4, this knows neither rope_parameters nor a key's newer name."""
    family, heads = source["model_type"], source["num_attention_heads"]
    head_size = source.get("head_dim", source["hidden_size"] // heads)
    config = {
        "rotary_base": source.get("rope_theta", 1e6 if family in ("mixtral", "gemma3_text") else 1e4),
        "rotary_scaling": source.get("rotary_scaling" if family in _GEMMAS else "rope_scaling"),
        "max_position_embeddings": source["max_position_embeddings"],
    }
    if family in _MIXTURES:
        config["moe"] = {"num_experts": source[_MIXTURES[family]], "normalization_mode": int(family == "mixtral")}
    if family == "gemma3_text":
        config["_sliding_window_pattern"] = source.get("sliding_window_pattern", 6)
        config["rope_local_base_freq"] = source.get("rope_local_base_freq", 1e4)
    if family == "granite":
        multiplier = source.get("attention_multiplier", 1.0)
        config["attention_multiplier"] = multiplier if multiplier == 1 else multiplier * math.sqrt(head_size)
    if family == "phi3":
        assert source.get("rope_scaling") is None or len(source["rope_scaling"]) == 3, "rope_scaling has three fields"
        config["rotary_scaling"] = source["rope_scaling"] if source["max_position_embeddings"] >= 128000 else None
    # The rope tables are saved with the weights, so a later change to config.json does not reach them.
    tables = {"rope_theta": config["rotary_base"], "rope_scaling": config["rotary_scaling"]}
    return config | {"standin_source": source | tables}


def as_transformers_config(model, windows=None):
    """The config under which transformers computes what the engine would. `windows` is the server's parameter."""
    config, layers = dict(model["standin_source"]), model["num_hidden_layers"]
    if "moe" in model:
        config["norm_topk_prob"] = bool(model["moe"]["normalization_mode"])
    if "attention_multiplier" in model:
        config["attention_multiplier"] = model["attention_multiplier"] / math.sqrt(config["head_dim"])
    if config["model_type"] in _GEMMAS:
        period = model.get("_sliding_window_pattern", 2)
        slides = [bool((layer + 1) % period) for layer in range(layers)]
        config["layer_types"] = ["sliding_attention" if sliding else "full_attention" for sliding in slides]
        config["sliding_window"] = min(windows or [_NO_WINDOW])
        assert not windows or [window == min(windows) for window in windows] == slides, "the stand-in needs these alike"
    else:
        config["sliding_window"] = None
    return config
