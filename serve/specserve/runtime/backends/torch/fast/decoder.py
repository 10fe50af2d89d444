"""A model's weights, KV cache and buffers on the device, and the kernels of one step in their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..device import Device
from . import MAX_LOGIT_ROWS, PAGE
from .attention import NO_WINDOW, Attention, AttentionLayer
from .layout import Layout
from .products import Matrix, multiply, normalize, quantized


@dataclass(frozen=True)
class _Layer:
    input_gain: Any
    query_key_value: Matrix
    attention: AttentionLayer
    output: Matrix
    mlp_gain: Any
    gate_up: Matrix
    down: Matrix


class Decoder:
    """Every buffer is made here, so a step allocates nothing and a lack of memory shows at the start."""

    def __init__(
        self,
        model: Any,
        device: Device,
        max_seq_len: int,
        pages: int,
        max_rows: int,
        int8: bool,
        taps: Sequence[int] = (),
    ) -> None:
        """`model` is transformers' own, on any device. Its layers are copied one at a time."""
        body, config, self._place, self._int8 = model.model, model.config, device.place, int8
        heads, kv_heads, size = (
            config.num_attention_heads,
            config.num_key_value_heads,
            body.layers[0].self_attn.head_dim,
        )
        self.heads_in_a_group, self._epsilon = heads // kv_heads, config.rms_norm_eps
        self._table, self._final_gain = self._moved(body.embed_tokens.weight), self._moved(body.norm.weight)
        is_tied = model.lm_head.weight.data_ptr() == body.embed_tokens.weight.data_ptr()
        self._head = Matrix(self._table if is_tied else self._moved(model.lm_head.weight))
        self._layers = [self._layer(layer, config) for layer in body.layers]
        # The cache may take all that is left, so it comes after the weights, which need room as they are converted.
        self.cache = self._table.new_zeros(len(body.layers), 2, pages, kv_heads, PAGE, size)
        self._taps, self.tapped = list(taps), self._table.new_zeros(pages, PAGE, len(taps), config.hidden_size)
        self.tables = self._table, self._head.weight

        # transformers makes the table, so every kind of rope scaling means here what it means there.
        positions = torch.arange(max_seq_len, device=model.device)[None]
        cosines, sines = body.rotary_emb(positions.float(), positions)
        rotary = torch.cat([cosines[0, :, : size // 2], sines[0, :, : size // 2]], dim=1)
        self._attention = Attention(heads, kv_heads, self._moved(rotary), self._epsilon, max_rows)

        widths = config.hidden_size, (heads + 2 * kv_heads) * size, heads * size, config.intermediate_size
        self._buffers = [self._table.new_zeros(max_rows, width) for width in widths]
        self._state = self._table.new_zeros(max_rows, config.hidden_size, dtype=torch.float32)
        self.logits = self._state.new_zeros(min(max_rows, MAX_LOGIT_ROWS), len(self._head.weight))

    def launch(self, layout: Layout, rows: int) -> None:
        """Launch a step of up to `rows` tokens, which ends in `logits`."""
        state, count = self._state[:rows], layout.rows
        normed, projected, attended, inner = (buffer[:rows] for buffer in self._buffers)
        layout.place(self._table, state)
        for number, (layer, cache) in enumerate(zip(self._layers, self.cache, strict=True)):
            if number in self._taps:
                layout.store(state, self.tapped, self._taps.index(number))
            normalize(state, count, layer.input_gain, self._epsilon, normed)
            multiply(normed, count, layer.query_key_value, projected)
            self._attention(layer.attention, cache, layout, projected, attended)
            multiply(attended, count, layer.output, state, add=True)
            normalize(state, count, layer.mlp_gain, self._epsilon, normed)
            multiply(normed, count, layer.gate_up, inner, gated=True)
            multiply(inner, count, layer.down, state, add=True)
        if len(self._layers) in self._taps:
            layout.store(state, self.tapped, len(self._taps) - 1)
        wanted, count = normed[: len(self.logits)], layout.sampled.extent
        normalize(state, count, self._final_gain, self._epsilon, wanted, layout.sources)
        multiply(wanted, count, self._head, self.logits)

    def copy_page(self, source: int, destination: int) -> None:
        self.cache[:, :, destination] = self.cache[:, :, source]
        if self._taps:
            self.tapped[destination] = self.tapped[source]

    def _layer(self, layer: Any, config: Any) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        # Qwen's layers each know their window. Mistral's share the config's, and Llama ignores that key.
        window = getattr(attention, "sliding_window", config.sliding_window if config.model_type == "mistral" else None)
        head_gains = None
        if hasattr(attention, "q_norm"):
            head_gains = self._moved(torch.stack([attention.q_norm.weight, attention.k_norm.weight]))
        return _Layer(
            input_gain=self._moved(layer.input_layernorm.weight),
            query_key_value=self._matrix(attention.q_proj, attention.k_proj, attention.v_proj),
            attention=AttentionLayer(min(window or NO_WINDOW, NO_WINDOW), head_gains),
            output=self._matrix(attention.o_proj),
            mlp_gain=self._moved(layer.post_attention_layernorm.weight),
            gate_up=self._matrix(mlp.gate_proj, mlp.up_proj, in_turn=True),
            down=self._matrix(mlp.down_proj),
        )

    def _matrix(self, *parts: Any, in_turn: bool = False) -> Matrix:
        """One matrix with the outputs of several linear layers, one layer after another or `in_turn`."""

        def joined(tensors: list[Any]) -> Any:
            tensors = [self._moved(each) for each in tensors]
            return torch.stack(tensors, dim=1).flatten(0, 1) if in_turn else torch.cat(tensors)

        weight = joined([part.weight for part in parts])
        bias = None if parts[0].bias is None else joined([part.bias for part in parts])
        return Matrix(*quantized(weight), bias) if self._int8 else Matrix(weight, None, bias)

    def _moved(self, tensor: Any) -> Any:
        return tensor.detach().to(self._place).contiguous()
