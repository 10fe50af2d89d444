"""A head's weights, and the parts of a Llama or Qwen3 layer, which each kind of head combines in different ways."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

from ....api.heads import DRAFT_IDS, EMBEDDINGS, LM_HEAD, HeadShape, tensor_name, weight_files
from ....engine.head_rows import draft_ids
from ..checkpoint import ModelError, choose_linear_layers

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Rope = tuple[Any, Any]  # cosines and sines
_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


def read_weights(folder: Path, name: str, shape: HeadShape, tables: tuple[Any, Any]) -> dict[str, Any]:
    """The tensors, on the device and in the type of the target's `tables`, which stand in for any that it lacks.

    `DRAFT_IDS` is the target's id of each of the head's tokens, and is absent if they are the same.
    """
    stored = _read_files(folder, name)
    if fault := next(shape.faults({key: tensor.shape for key, tensor in stored.items()}), None):
        raise ModelError(f"The head {name} {fault}. Mend its config.json, or choose another head.")
    embeddings, lm_head = tables
    named = {known: tensor for key, tensor in stored.items() if (known := tensor_name(key))}
    offsets = named.pop(DRAFT_IDS, None)
    if packed := next((key for key, tensor in named.items() if tensor.dtype not in _FLOATS), None):
        raise ModelError(f"{packed} of the head {name} is {named[packed].dtype}. Choose a head that is not quantized.")
    if embeddings.shape[1] != shape.hidden_size and not named.keys() >= {EMBEDDINGS, LM_HEAD}:
        raise ModelError(
            f"The head {name} needs embeddings of width {shape.hidden_size}, but the target's have "
            f"{embeddings.shape[1]}. Choose a head that has its own."
        )
    weights = {key: tensor.to(embeddings.device, embeddings.dtype) for key, tensor in named.items()}
    try:
        ids = draft_ids(shape, None if offsets is None else offsets.long().numpy())
    except ValueError as error:
        raise ModelError(f"The d2t of the head {name} {error}") from error
    if ids is not None:
        weights[DRAFT_IDS] = torch.from_numpy(ids).to(embeddings.device)
    if LM_HEAD not in weights:
        rows = lm_head[: shape.vocab_size] if ids is None else lm_head[weights[DRAFT_IDS].to(lm_head.device)]
        weights[LM_HEAD] = rows.to(embeddings.device, embeddings.dtype)
    return {EMBEDDINGS: embeddings, **weights}


def _read_files(folder: Path, name: str) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            # A pickle could run any code as it loads, which `weights_only` forbids.
            read = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
            tensors |= {str(key): tensor.detach() for key, tensor in read.items()}
        except Exception as error:
            raise ModelError(
                f"{path.name} of the head {name} is damaged, or holds more than tensors ({type(error).__name__}). "
                "Download it again, or save its weights as model.safetensors."
            ) from error
    return tensors


class Layers:
    def __init__(self, shape: HeadShape, weights: dict[str, Any]) -> None:
        self.shape, self.embeddings = shape, weights[EMBEDDINGS]
        self._gains, self._matrices = {}, {}
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            if kind == "weight" and weight.dim() == 1:
                self._gains[name] = weight.float() + shape.norm_offset
            elif kind == "weight" and key != EMBEDDINGS:
                self._matrices[name] = _linear(weight, weights.get(f"{name}.bias"))
        self._frequencies = torch.tensor(shape.inverse_frequencies, device=self.embeddings.device)
        if self.embeddings.device.type == "cpu":
            choose_linear_layers(torch.nn.ModuleList(self._matrices.values()))

    def linear(self, name: str, rows: Any) -> Any:
        return self._matrices[name](rows)

    def norm(self, name: str, rows: Any) -> Any:
        gain = self._gains[name]
        return functional.rms_norm(rows.float(), gain.shape, gain, self.shape.norm_epsilon).to(rows.dtype)

    def join(self, parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts), dim=1)

    def rope(self, positions: Any) -> Rope:
        angles, scale = positions[..., None, None] * self._frequencies, self.shape.rotary_scale
        return angles.cos() * scale, angles.sin() * scale

    def queries(self, layer: int, rows: Any, rope: Rope) -> Any:
        """Any gates stay after their heads' queries, where `attend` finds them."""
        size = self.shape.head_size
        both = self._heads(layer, "q", rows, (1 + self.shape.gated_attention) * size)
        queries = self._rotated(layer, "q", both[..., :size], rope)
        return torch.cat([queries, both[..., size:]], dim=-1) if self.shape.gated_attention else queries

    def keys_and_values(self, layer: int, rows: Any, rope: Rope) -> tuple[Any, Any]:
        keys, values = (self._heads(layer, kind, rows, self.shape.head_size) for kind in "kv")
        return self._rotated(layer, "k", keys, rope), values

    def attend(self, queries: Any, keys: Any, values: Any, visible: Any) -> Any:
        """They are [sequences, tokens, heads, head size], and `visible` is [sequences, queries, keys].

        The heads that share keys are given as further queries of one head, so the keys are not repeated.
        """
        queries, gates = queries.tensor_split([self.shape.head_size], dim=-1)
        (sequences, count, heads, size), kv_heads = queries.shape, self.shape.kv_heads
        folded = queries.transpose(1, 2).reshape(sequences, kv_heads, -1, size)
        mask = visible[:, None].repeat(1, 1, heads // kv_heads, 1)
        mixed = functional.scaled_dot_product_attention(folded, keys.transpose(1, 2), values.transpose(1, 2), mask)
        mixed = mixed.reshape(sequences, heads, count, size).transpose(1, 2)
        return (mixed * gates.sigmoid() if self.shape.gated_attention else mixed).flatten(2)

    def finish(self, layer: int, residual: Any, attended: Any) -> Any:
        """The rest of a layer after its attention."""
        state = residual + self.linear(f"layers.{layer}.self_attn.o_proj", attended)
        normed = self.norm(f"layers.{layer}.post_attention_layernorm", state)
        gate, up = (self.linear(f"layers.{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        return state + self.linear(f"layers.{layer}.mlp.down_proj", _ACTIVATIONS[self.shape.activation](gate) * up)

    def _heads(self, layer: int, kind: str, rows: Any, size: int) -> Any:
        return self.linear(f"layers.{layer}.self_attn.{kind}_proj", rows).unflatten(-1, (-1, size))

    def _rotated(self, layer: int, kind: str, heads: Any, rope: Rope) -> Any:
        if self.shape.qk_norm:
            heads = self.norm(f"layers.{layer}.self_attn.{kind}_norm", heads)
        (cosines, sines), half = rope, len(self._frequencies)
        low, high, still = heads.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([low * cosines - high * sines, high * cosines + low * sines, still], dim=-1).to(heads.dtype)


def _linear(weight: Any, bias: Any) -> Any:
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias, requires_grad=False)
    return layer
