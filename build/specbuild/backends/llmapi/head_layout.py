"""Writes a head in the one layout that every release of the LLM API reads. No tensor's bytes change."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD, HeadShape, tensor_name
from specserve.runtime.backends.llmapi import captured_layers

from ...errors import refuse_errors
from ...models.heads import HeadPlan, check_fetched_head
from ...models.plan import ModelPlan
from ...store.cache import Cache, Entry, write_json

_COPIED_BYTES = 2**24


def head_config(head: HeadPlan, target: ModelPlan) -> dict[str, Any]:
    """The head's config.json. It is always written afresh, because upstream runs any code that the original names."""
    assert head.config
    assert head.shape
    shape, layers = head.shape, head.config.layers
    config = {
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
        # A head's own value is only the length that it was trained at, and upstream would end its context there.
        "max_position_embeddings": max(target.checkpoint.context_length or 0, target.max_seq_len),
        # It shares the target's embeddings, and may share its KV cache.
        "torch_dtype": target.checkpoint.dtype,
    }
    return config | (_dflash_keys(shape) if head.method == "dflash" else _eagle_keys(shape))


def _eagle_keys(shape: HeadShape) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "draft_vocab_size": shape.draft_vocab_size,
        "target_hidden_size": shape.target_hidden_size,
        "fc_norm": shape.fc_norm,
        "eagle_config": {"norm_before_fc": shape.norm_before_fc, "return_hidden_post_norm": shape.norm_output},
    }


def _dflash_keys(shape: HeadShape) -> dict[str, Any]:
    """There must be no draft_vocab_size, because upstream takes that key to mean an EAGLE-3 head."""
    # Upstream makes every windowed layer causal. A non-causal head passes `check` only if its window is never reached.
    windows = [None if shape.sliding_window_non_causal else window for window in shape.windows]
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "block_size": shape.block_size,
        "dflash_config": {"target_layer_ids": captured_layers(shape), "mask_token_id": shape.mask_token_id},
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }


def converted_head(head: HeadPlan, config: dict[str, Any], cache: Cache) -> Entry:
    def build(folder: Path) -> None:
        assert head.shape
        refuse_errors(check_fetched_head(head))
        write_json(folder / "config.json", config)
        tensors = [tensor for path in head.checkpoint.fetch_weights() for tensor in _tensors(path, head.shape)]
        _write(folder / "model.safetensors", tensors)

    inputs = {"kind": "llmapi head", "config": config, "weights": head.checkpoint.weight_digests()}
    return cache.get_or_build(head.checkpoint.name, inputs, build)


def _upstream_name(stored: str, shape: HeadShape) -> str | None:
    """Return None for a tensor that upstream would not read."""
    name = tensor_name(stored)
    if name is None or (name == EMBEDDINGS and shape.hidden_size == shape.target_hidden_size):
        return None
    if shape.method == "dflash":
        return None if name == LM_HEAD else name
    if not name.startswith("layers."):
        return name
    _, layer, rest = name.split(".", 2)
    if layer != "0":  # Upstream keeps input_layernorm for the embedding, which only the first layer takes.
        rest = rest.replace("input_layernorm", "hidden_norm")
    return f"midlayer.{layer}.{rest}" if shape.layers > 1 else f"midlayer.{rest}"


@dataclass(frozen=True)
class _Tensor:
    name: str
    dtype: str
    shape: list[int]
    path: Path
    start: int  # in that file
    size: int


def _tensors(path: Path, shape: HeadShape) -> Iterator[_Tensor]:
    """NumPy has no bfloat16, so the file is read as bytes: the header's length, the header, and then the data."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    for stored, entry in header.items():
        if name := _upstream_name(stored, shape):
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
