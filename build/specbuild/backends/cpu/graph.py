"""A decoder's forward pass as an ONNX graph. `specserve.runtime.backends.cpu.runner` runs it.

The tokens of all sequences in a pass lie end to end as [rows, width], so that each weight is read
once. Only attention sees them spread out, one sequence to a KV slot. Every other operator treats a
row on its own, which is why a token's logits do not depend on what shares its pass.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specserve.progress import track

from ...models.architecture import Architecture
from .quantize import block_size, quantize, rotation
from .spec import engine_spec
from .weights import Weights
from .writer import GraphWriter


def write_engine(shape: Architecture, weights: Weights, int8: bool, folder: Path, description: str) -> None:
    _Decoder(shape, weights, int8, GraphWriter(folder)).write(description)
    weights.check_all_read()
    (folder / "engine.json").write_text(json.dumps(engine_spec(shape, int8)), encoding="utf-8")


class _Decoder:
    def __init__(self, shape: Architecture, weights: Weights, int8: bool, graph: GraphWriter) -> None:
        self.shape = shape
        self.weights = weights
        self.int8 = int8
        self.graph = graph

    def write(self, description: str) -> None:
        graph, shape = self.graph, self.shape
        self._declare_inputs()
        table = self.weights.stored("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        residual = graph.node("Cast", graph.node("Gather", graph.weight(table), "input_ids"), to=1)
        update = None
        for layer in track(range(shape.layers), description):
            prefix = f"model.layers.{layer}"
            normed, residual = self._add_and_norm(residual, update, f"{prefix}.input_layernorm")
            attended = self._attention(normed, layer)
            if layer == shape.layers - 1:  # nothing later reads the other rows
                attended, residual = (graph.node("Gather", x, "logit_rows") for x in (attended, residual))
            outputs = {f"{prefix}.self_attn.o_proj": shape.hidden_size}
            update = self._linear(attended, shape.heads * shape.head_size, outputs, shape.output_bias)
            normed, residual = self._add_and_norm(residual, update, f"{prefix}.post_attention_layernorm")
            update = self._mlp(normed, f"{prefix}.mlp")
        normed, _ = self._add_and_norm(residual, update, "model.norm")
        # A checkpoint that stores a head uses it, even if its config says that the embeddings are tied.
        head = "model.embed_tokens" if shape.tied_embeddings and "lm_head.weight" not in self.weights else "lm_head"
        logits = self._linear(normed, shape.hidden_size, {head: shape.vocab_size}, bias=False)
        graph.node("Identity", logits, out=graph.output("logits", ["wanted", shape.vocab_size]))
        graph.save()

    def _declare_inputs(self) -> None:
        graph = self.graph
        graph.input("input_ids", np.int64, ["rows"])
        graph.input("spread_rows", np.int64, ["slots", "width"])  # the row at each place of each slot
        graph.input("collect_rows", np.int64, ["rows"])  # and the way back
        graph.input("logit_rows", np.int64, ["wanted"])
        graph.input("query_seqlens", np.int32, ["slots"])
        graph.input("seqlens_k", np.int32, ["slots"])
        graph.input("total_sequence_length", np.int32, [])
        for table in ("cos", "sin"):
            graph.input(table, np.float32, ["capacity", self.shape.head_size // 2])

    def _add_and_norm(self, residual: str, update: str | None, name: str) -> tuple[str, str]:
        if update is None:
            return self._norm(residual, name, self.shape.hidden_size), residual
        scale = self.graph.weight(self.weights.floats(f"{name}.weight", self.shape.hidden_size))
        total = self.graph.name()
        op, epsilon = "SkipSimplifiedLayerNormalization", self.shape.norm_epsilon
        return self.graph.node(op, residual, update, scale, extra=["", "", total], epsilon=epsilon), total

    def _norm(self, x: str, name: str, width: int) -> str:
        scale = self.graph.weight(self.weights.floats(f"{name}.weight", width))
        return self.graph.node("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=self.shape.norm_epsilon)

    def _attention(self, x: str, layer: int) -> str:
        graph, shape = self.graph, self.shape
        prefix = f"model.layers.{layer}.self_attn"
        query, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        widths = {f"{prefix}.q_proj": query, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        qkv = self._linear(x, shape.hidden_size, widths, shape.qkv_bias)
        if shape.qk_norm:
            q, k, v = self._split(qkv, [query, kv, kv])
            q, k = self._head_norm(q, query, f"{prefix}.q_norm"), self._head_norm(k, kv, f"{prefix}.k_norm")
            qkv = graph.node("Concat", q, k, v, axis=1)
        cache: list[int | str] = ["slots", shape.kv_heads, "capacity", shape.head_size]
        attended = graph.node(
            "GroupQueryAttention",
            graph.node("Gather", qkv, "spread_rows"),
            *["", ""],  # key and value are packed with the query
            *[graph.input(f"past_{kind}.{layer}", np.float32, cache) for kind in ("key", "value")],
            *["seqlens_k", "total_sequence_length", "cos", "sin"],
            *[""] * 7,
            "query_seqlens",
            extra=[graph.output(f"present_{kind}.{layer}", cache) for kind in ("key", "value")],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
            local_window_size=shape.windows[layer] or -1,
        )
        return graph.node("Gather", self._reshape(attended, query), "collect_rows")

    def _head_norm(self, x: str, width: int, name: str) -> str:
        size = self.shape.head_size
        return self._reshape(self._norm(self._reshape(x, size), name, size), width)

    def _mlp(self, x: str, prefix: str) -> str:
        graph, shape = self.graph, self.shape
        inner = shape.intermediate_size
        widths = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        gate, up = self._split(self._linear(x, shape.hidden_size, widths, shape.mlp_bias), [inner, inner])
        gated = graph.node("Mul", graph.node("Mul", gate, graph.node("Sigmoid", gate)), up)
        return self._linear(gated, inner, {f"{prefix}.down_proj": shape.hidden_size}, shape.mlp_bias)

    def _linear(self, x: str, width: int, outputs: Mapping[str, int], bias: bool) -> str:
        """One product for all the layers named in `outputs`, with their results side by side."""
        graph = self.graph
        weight = np.concatenate([self.weights.floats(f"{name}.weight", n, width) for name, n in outputs.items()])
        y = self._int8_product(x, weight) if self.int8 else graph.node("MatMul", x, graph.weight(weight.T))
        if not bias:
            return y
        offsets = np.concatenate([self.weights.floats(f"{name}.bias", n) for name, n in outputs.items()])
        return graph.node("Add", y, graph.weight(offsets))

    def _int8_product(self, x: str, weight: NDArray[np.float32]) -> str:
        graph, width = self.graph, weight.shape[1]
        block = block_size(width)
        x = graph.node("MatMul", self._reshape(x, block), graph.constant(rotation(block), np.float32))
        x = self._reshape(x, width)
        # A scale for each row. One for the whole tensor would tie a row's rounding to its neighbours.
        peak = graph.node("ReduceMax", graph.node("Abs", x), graph.constant([1]))
        peak = graph.node("Max", peak, graph.constant(1e-20, np.float32))
        step, zero = graph.constant(1 / 127, np.float32), graph.constant(128, np.uint8)
        rows = graph.node("QuantizeLinear", graph.node("Div", x, peak), step, zero)
        integers, scales = quantize(weight)
        y = graph.node("MatMulIntegerToFloat", rows, graph.weight(integers), step, graph.weight(scales), zero)
        return graph.node("Mul", y, peak)

    def _reshape(self, x: str, width: int) -> str:
        return self.graph.node("Reshape", x, self.graph.constant([-1, width]))

    def _split(self, x: str, widths: list[int]) -> list[str]:
        rest = [self.graph.name() for _ in widths[1:]]
        return [self.graph.node("Split", x, self.graph.constant(widths), extra=rest, axis=1), *rest]
