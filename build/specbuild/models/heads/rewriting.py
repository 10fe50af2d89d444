"""Writes a head in the layout that an engine reads. Its config and its tensors' names change, but no tensor's bytes."""

from collections.abc import Callable
from pathlib import Path

from ...errors import refuse_errors
from ...store.cache import Cache, Entry, write_json
from ..checkpoint.streaming import TensorFile, write_tensors
from ..config import Config
from ..model_plan import ModelPlan
from . import HeadPlan, check_fetched_head

Rename = Callable[[str], str | None]  # It gives None for a tensor that is to be left out.


def layer_config(head: HeadPlan, target: ModelPlan) -> Config:
    """The keys of its decoder layers, as a Llama's config has them."""
    assert head.config
    assert head.shape
    shape, layers = head.shape, head.config.layers
    return {
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocab_size,
        "rms_norm_eps": shape.norm_epsilon,
        "attention_bias": shape.attention_bias,
        "mlp_bias": shape.mlp_bias,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_theta": layers.get("rope_theta") or 10000.0,
        "rope_scaling": layers.get("rope_scaling"),
        # A head's own value is only the length that it was trained at, and an engine would end its context there.
        "max_position_embeddings": max(target.checkpoint.context_length or 0, target.max_seq_len),
    }


def window_config(windows: list[int | None]) -> Config:
    return {
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }


def rewritten_head(head: HeadPlan, backend: str, config: Config, rename: Rename, cache: Cache) -> Entry:
    def build(folder: Path) -> None:
        refuse_errors(check_fetched_head(head))
        write_json(folder / "config.json", config)
        files = [TensorFile(path, head.checkpoint.name) for path in head.checkpoint.fetch_weights()]
        tensors = {
            name: (info, file.raw(stored))
            for file in files
            for stored, info in file.tensors.items()
            if (name := rename(stored))
        }
        write_tensors(folder / "model.safetensors", tensors)

    inputs = {"kind": f"{backend} head", "config": config, "weights": head.checkpoint.weight_digests()}
    return cache.get_or_build(head.checkpoint.name, inputs, build)
