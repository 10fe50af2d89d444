"""From a checkpoint's tensors to those of an unquantized engine, whose files the runtime's `stored.py` describes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy, and so safetensors, the bfloat16 type.
import numpy as np
from numpy.typing import NDArray

from specserve.cli.progress import track
from specserve.runtime.backends.cpu.stored import narrowest, write_engine_files

from ...errors import RecipeError
from ...models.architecture import Architecture
from ...models.checkpoint.tensors import FLOATS, is_weight, open_safetensors
from ...models.stored_tensors import ITS_OWN_CONFIG, by_usual_name
from .support import engine_spec

Named = Iterator[tuple[str, NDArray[Any]]]
_EMBEDDINGS, _HEAD = "model.embed_tokens", "lm_head"


class Weights:
    """Reads a checkpoint's tensors one at a time, and notices any weights that were never asked for."""

    def __init__(self, files: Sequence[Path], name: str) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        for path in files:
            with open_safetensors(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))
        self._keys = by_usual_name(self._files)
        self._unread = set(filter(is_weight, self._files))

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def stored(self, key: str, *shape: int) -> NDArray[Any]:
        """The tensor in the checkpoint's own type."""
        if key not in self._keys:
            raise RecipeError(f"{self._name} has no tensor {key}. {ITS_OWN_CONFIG}")
        key = self._keys[key]
        # Opened afresh each time, so that the pages already read do not stay mapped.
        with open_safetensors(self._files[key]) as file:
            part = file.get_slice(key)
            if part.get_dtype() not in FLOATS or tuple(part.get_shape()) != shape:
                raise RecipeError(
                    f"{key} of {self._name} is {part.get_dtype()} {part.get_shape()}, but its config.json "
                    f"implies floats of shape {list(shape)}. Use the original, unquantized checkpoint."
                )
            self._unread.discard(key)
            tensor: NDArray[Any] = file.get_tensor(key)
        return tensor

    def floats(self, key: str, *shape: int) -> NDArray[np.float32]:
        return self.finite(key, *shape).astype(np.float32)

    def finite(self, key: str, *shape: int) -> NDArray[Any]:
        """The tensor in 16 bits if the checkpoint has it so, and otherwise in float32."""
        tensor = self.stored(key, *shape)
        tensor = tensor if tensor.itemsize <= 4 else tensor.astype(np.float32)
        if not np.isfinite(tensor).all():
            raise RecipeError(f"{key} of {self._name} holds NaN or infinity. Download or save it again.")
        return tensor

    def check_all_read(self) -> None:
        if self._unread:
            raise RecipeError(
                f"{self._name} has {len(self._unread)} tensors that its architecture does not use, such as "
                f"{min(self._unread)}. Leaving them out would change its answers; check its config.json."
            )


def write_engine(shape: Architecture, weights: Weights, folder: Path, description: str) -> None:
    write_engine_files(folder, engine_spec(shape, "none"), _Conversion(shape, weights).tensors(description))
    weights.check_all_read()


class _Conversion:
    def __init__(self, shape: Architecture, weights: Weights) -> None:
        self._shape, self._weights = shape, weights

    def tensors(self, description: str) -> Named:
        shape, weights = self._shape, self._weights
        yield (
            "embeddings",
            weights.stored(f"{self._table(_EMBEDDINGS, _HEAD)}.weight", shape.vocab_size, shape.hidden_size),
        )
        for layer in track(range(shape.layers), description):
            yield from ((f"layers.{layer}.{name}", tensor) for name, tensor in self._layer(f"model.layers.{layer}"))
        yield "norm", weights.floats("model.norm.weight", shape.hidden_size)
        yield from self._matrix(
            "head", shape.hidden_size, {self._table(_HEAD, _EMBEDDINGS): shape.vocab_size}, bias=False
        )

    def _table(self, own: str, tied: str) -> str:
        """Tied tables may be stored under either name. If both are stored, each is used, as in transformers."""
        return tied if self._shape.tied_embeddings and f"{own}.weight" not in self._weights else own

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
        parts = [weights.finite(f"{key}.weight", count, inputs) for key, count in outputs.items()]
        if parts[0].itemsize > 2 or len({part.dtype for part in parts}) > 1:
            yield name, narrowest(np.concatenate([part.astype(np.float32, copy=False) for part in parts])).T
        else:
            yield name, np.concatenate(parts).T
        if bias:
            yield f"{name}.bias", np.concatenate([weights.floats(f"{key}.bias", n) for key, n in outputs.items()])
