"""The layers of Gemma 4, as far as its heads need them. The defaults are those of transformers' Gemma4TextConfig."""

from dataclasses import dataclass

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD

from ..checkpoint import Checkpoint
from ..settings import Settings, without_nulls

_FULL, _SLIDING = "full_attention", "sliding_attention"
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


@dataclass(frozen=True)
class Cached:
    """What one layer keeps in the KV cache."""

    kind: str  # its entry in layer_types
    kv_heads: int
    head_size: int
    window: int | None

    def __str__(self) -> str:
        reach = f"a window of {self.window}" if self.window else "full attention"
        return f"{self.kv_heads} heads of size {self.head_size} with {reach}"


def read_layers(config: Settings) -> list[Cached]:
    count = config.number("num_hidden_layers")
    kinds = config.values.get("layer_types") or [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise config.bad_value("layer_types", kinds, f"{_FULL} or {_SLIDING} for each of its {count} layers")
    # Google's configs give the sizes of the full layers once, and transformers saves them again for each layer.
    listed = config.section("per_layer_config")
    overrides = {int(layer): listed.section(layer).values for layer in listed.values if layer.isdecimal()}
    full = {"head_dim": config.number("global_head_dim", 512)}
    if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config.values:
        full["num_key_value_heads"] = config.number("num_global_key_value_heads")
    layers = []
    for index, kind in enumerate([*kinds[:-1], _FULL]):  # transformers gives the last layer full attention.
        own = overrides.get(index, {}) if "per_layer_config" in config.values else full if kind == _FULL else {}
        layer = Settings(config.values | own, config.name)
        window = layer.number("sliding_window", 512) if kind == _SLIDING else None
        layers.append(Cached(kind, layer.number("num_key_value_heads", 4), layer.number("head_dim", 256), window))
    return layers


def caching_layers(target: Checkpoint) -> list[Cached]:
    """A target's first layers, which write to the KV cache. The rest reuse the last of each kind, as a head does."""
    layers = read_layers(Settings(without_nulls(target.text_config), target.name))
    return layers[: len(layers) - (target.setting("num_kv_shared_layers") or 0)]


def decoder_tensors(config: Settings, layers: list[Cached], has_keys: bool) -> dict[str, tuple[int, ...]]:
    """A layer that `has_keys` uses them as its values too, and one that has none reads another model's."""
    width, inner, heads = (config.number(key) for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    tensors: dict[str, tuple[int, ...]] = {"norm.weight": (width,)}
    tensors |= dict.fromkeys((EMBEDDINGS, LM_HEAD), (config.number("vocab_size"), width))
    for index, layer in enumerate(layers):
        size = layer.head_size
        attention = {"q_proj": (heads * size, width), "o_proj": (width, heads * size), "q_norm": (size,)}
        attention |= {"k_proj": (layer.kv_heads * size, width), "k_norm": (size,)} if has_keys else {}
        shapes = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
        if config.flag("attention_bias"):
            shapes |= {f"self_attn.{name}.bias": shape[:1] for name, shape in attention.items() if "proj" in name}
        shapes |= {f"mlp.{name}_proj.weight": (inner, width) for name in ("gate", "up")}
        shapes |= {"mlp.down_proj.weight": (width, inner), "layer_scalar": (1,)}
        shapes |= {f"{name}_layernorm.weight": (width,) for name in _NORMS}
        tensors |= {f"layers.{index}.{name}": shape for name, shape in shapes.items()}
    return tensors
