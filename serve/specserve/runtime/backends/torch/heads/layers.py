"""The parts of a Llama or Qwen3 layer, which EAGLE-3 and DFlash put together in different ways."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ....api.heads import EMBEDDINGS, HeadShape
from ..linear import choose_linear_layers

Rope = tuple[Any, Any]  # cosines and sines

_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Layers:
    def __init__(self, shape: HeadShape, weights: dict[str, Any]) -> None:
        self.shape, self.embeddings = shape, weights[EMBEDDINGS]
        self._gains, self._matrices = {}, {}
        for key, weight in weights.items():
            name, _, kind = key.rpartition(".")
            if kind == "weight" and weight.dim() == 1:
                self._gains[name] = weight.float()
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

    def rope(self, positions: Any) -> Rope:
        angles, scale = positions[..., None, None] * self._frequencies, self.shape.rotary_scale
        return angles.cos() * scale, angles.sin() * scale

    def queries(self, layer: int, rows: Any, rope: Rope) -> Any:
        return self._rotated(layer, "q", rows, rope)

    def keys_and_values(self, layer: int, rows: Any, rope: Rope) -> tuple[Any, Any]:
        return self._rotated(layer, "k", rows, rope), self._heads(layer, "v", rows)

    def attend(self, queries: Any, keys: Any, values: Any, visible: Any) -> Any:
        """They are [sequences, tokens, heads, head size], and `visible` is [sequences, queries, keys].

        The heads that share keys are given as further queries of one head, so the keys are not repeated.
        """
        (sequences, count, heads, size), kv_heads = queries.shape, self.shape.kv_heads
        folded = queries.transpose(1, 2).reshape(sequences, kv_heads, -1, size)
        mask = visible[:, None].repeat(1, 1, heads // kv_heads, 1)
        mixed = functional.scaled_dot_product_attention(folded, keys.transpose(1, 2), values.transpose(1, 2), mask)
        return mixed.reshape(sequences, heads, count, size).transpose(1, 2).flatten(2)

    def finish(self, layer: int, residual: Any, attended: Any) -> Any:
        """The rest of a layer after its attention."""
        state = residual + self.linear(f"layers.{layer}.self_attn.o_proj", attended)
        normed = self.norm(f"layers.{layer}.post_attention_layernorm", state)
        gate, up = (self.linear(f"layers.{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        return state + self.linear(f"layers.{layer}.mlp.down_proj", _ACTIVATIONS[self.shape.activation](gate) * up)

    def _heads(self, layer: int, kind: str, rows: Any) -> Any:
        return self.linear(f"layers.{layer}.self_attn.{kind}_proj", rows).unflatten(-1, (-1, self.shape.head_size))

    def _rotated(self, layer: int, kind: str, rows: Any, rope: Rope) -> Any:
        heads = self._heads(layer, kind, rows)
        if self.shape.qk_norm:
            heads = self.norm(f"layers.{layer}.self_attn.{kind}_norm", heads)
        (low, high), (cosines, sines) = heads.chunk(2, dim=-1), rope
        return torch.cat([low * cosines - high * sines, high * cosines + low * sines], dim=-1).to(rows.dtype)


def _linear(weight: Any, bias: Any) -> Any:
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = torch.nn.Parameter(bias, requires_grad=False)
    return layer
