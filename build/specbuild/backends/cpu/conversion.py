"""From a checkpoint's tensors to an engine's. `specserve.runtime.backends.cpu.stored` describes the files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specserve.cli.progress import track
from specserve.runtime.backends.cpu.stored import narrowest, write_engine_files

from ...models.architecture import Architecture
from .quantize import quantize
from .support import engine_spec
from .weights import Weights

Named = Iterator[tuple[str, NDArray[Any]]]


def write_engine(shape: Architecture, weights: Weights, int8: bool, folder: Path, description: str) -> None:
    write_engine_files(folder, engine_spec(shape, int8), _Conversion(shape, weights, int8).tensors(description))
    weights.check_all_read()


class _Conversion:
    def __init__(self, shape: Architecture, weights: Weights, int8: bool) -> None:
        self._shape, self._weights, self._int8 = shape, weights, int8

    def tensors(self, description: str) -> Named:
        shape, weights = self._shape, self._weights
        yield "embeddings", weights.stored("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        for layer in track(range(shape.layers), description):
            yield from ((f"layers.{layer}.{name}", tensor) for name, tensor in self._layer(f"model.layers.{layer}"))
        yield "norm", weights.floats("model.norm.weight", shape.hidden_size)
        # A checkpoint that stores a head uses it, even if its config says that the embeddings are tied.
        head = "model.embed_tokens" if shape.tied_embeddings and "lm_head.weight" not in weights else "lm_head"
        yield from self._matrix("head", shape.hidden_size, {head: shape.vocab_size}, bias=False)

    def _layer(self, prefix: str) -> Named:
        shape, attention, mlp = self._shape, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, inner = shape.hidden_size, shape.intermediate_size
        query, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        yield "attention_norm", self._weights.floats(f"{prefix}.input_layernorm.weight", hidden)
        yield "mlp_norm", self._weights.floats(f"{prefix}.post_attention_layernorm.weight", hidden)
        if shape.qk_norm:
            yield "query_norm", self._weights.floats(f"{attention}.q_norm.weight", shape.head_size)
            yield "key_norm", self._weights.floats(f"{attention}.k_norm.weight", shape.head_size)
        projections = {f"{attention}.q_proj": query, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        yield from self._matrix("qkv", hidden, projections, shape.qkv_bias)
        yield from self._matrix("output", query, {f"{attention}.o_proj": hidden}, shape.output_bias)
        yield from self._matrix("gate_up", hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, shape.mlp_bias)
        yield from self._matrix("down", inner, {f"{mlp}.down_proj": hidden}, shape.mlp_bias)

    def _matrix(self, name: str, inputs: int, outputs: Mapping[str, int], bias: bool) -> Named:
        """One matrix for all the linear layers named in `outputs`, with their results side by side."""
        weights = self._weights
        weight = np.concatenate([weights.floats(f"{key}.weight", count, inputs) for key, count in outputs.items()])
        if self._int8:
            yield from zip((name, f"{name}.scales"), quantize(weight), strict=True)
        else:
            yield name, narrowest(weight).T
        if bias:
            yield f"{name}.bias", np.concatenate([weights.floats(f"{key}.bias", n) for key, n in outputs.items()])
