"""Writes a head in the layout that an engine reads. Its config and its tensors' names change, but no tensor's bytes."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import refuse_errors
from ...store.cache import Cache, Entry, write_json
from ..config import Config
from ..model_plan import ModelPlan
from . import HeadPlan, check_fetched_head

Rename = Callable[[str], str | None]  # It gives None for a tensor that is to be left out.

_COPIED_BYTES = 2**24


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
        tensors = [tensor for path in head.checkpoint.fetch_weights() for tensor in _tensors(path, rename)]
        _write(folder / "model.safetensors", tensors)

    inputs = {"kind": f"{backend} head", "config": config, "weights": head.checkpoint.weight_digests()}
    return cache.get_or_build(head.checkpoint.name, inputs, build)


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: list[int]
    path: Path
    start: int  # in that file
    size: int


def _tensors(path: Path, rename: Rename) -> Iterator[_Tensor]:
    """NumPy has no bfloat16, so the file is read as bytes: the header's length, the header, and then the data."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    for stored, entry in header.items():
        if name := rename(stored):
            start, end = entry["data_offsets"]
            yield _Tensor(name, entry["dtype"], entry["shape"], path, data + start, end - start)


def _write(path: Path, tensors: list[_Tensor]) -> None:
    # The widest types go first, so that each tensor is aligned to the size of its elements.
    tensors = sorted(tensors, key=lambda each: (-each.size // max(math.prod(each.shape), 1), each.name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + tensor.size]}
        end += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            with tensor.path.open("rb") as file:
                file.seek(tensor.start)
                for done in range(0, tensor.size, _COPIED_BYTES):
                    out.write(file.read(min(_COPIED_BYTES, tensor.size - done)))
