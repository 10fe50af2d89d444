"""Where a checkpoint keeps each tensor of an engine. `check` compares shapes by this, and a build reads by it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from specserve.runtime.backends.cpu.shape import LayerShape, Shape

from ...models.tensor_shapes import EMBEDDINGS, LM_HEAD

Array = NDArray[Any]

# The modules of a Llama, by the engine's names for them. A family renames some, and adds the norms that it has.
LLAMA_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "output": "self_attn.o_proj",
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "norm": "norm",
}
HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_LAYER_NORMS = ("attention_norm", "mlp_norm", "attention_post_norm", "mlp_post_norm", "side_post_norm")


@dataclass(frozen=True)
class Piece:
    """A tensor of the checkpoint, by the name that transformers' class gives it, and what the engine takes of it."""

    name: str
    shape: tuple[int, ...]
    taken: Callable[[Array], Array] = np.asarray


@dataclass(frozen=True)
class Tensor:
    """A tensor of the engine, which is its pieces one after another."""

    name: str
    kind: Literal["matrix", "vector", "table"]
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Style:
    """How a family stores its layers."""

    names: Mapping[str, str] = field(default_factory=LLAMA_NAMES.copy)
    biases: tuple[str, ...] = ()  # the engine's matrices, and `conv`, that have one
    norm_offset: float = 0  # A norm's gain is its weight plus this.
    is_fused: bool = False  # The queries, keys and values are one module, and so are the MLP's two inputs.
    norms_values: bool = False  # with no gain
    keys_are_values: bool = False  # In a layer without a window, one module gives both.
    scales_residual: bool = False


@dataclass(frozen=True)
class Layout:
    shape: Shape
    tensors: tuple[Tensor, ...]
    tied_embeddings: bool = False

    @property
    def expected_shapes(self) -> dict[str, tuple[int, ...]]:
        return {piece.name: piece.shape for tensor in self.tensors for piece in tensor.pieces}


def decoder_layout(shape: Shape, style: Style, tied_embeddings: bool) -> Layout:
    table, hidden, model = (shape.vocab_size, shape.hidden_size), shape.hidden_size, Modules("model.", "", style)
    tensors = [Tensor("embeddings", "table", (Piece(EMBEDDINGS, table),))]
    if side := shape.side_size:
        width = side * len(shape.layers)
        own = Piece("model.embed_tokens_per_layer.weight", (shape.vocab_size, width))
        tensors += [
            Tensor("side_embeddings", "table", (own,)),
            model.norm("side_norm", "per_layer_projection_norm", side),
        ]
        tensors += model.matrix("side", hidden, ("per_layer_model_projection", width))
    tensors += [*layer_tensors(shape, style, "model."), model.norm("norm", style.names["norm"], hidden)]
    return Layout(shape, (*tensors, Tensor("head", "matrix", (Piece(LM_HEAD, table),))), tied_embeddings)


def layer_tensors(shape: Shape, style: Style, prefix: str, first_inputs: int | None = None) -> Iterator[Tensor]:
    """With `first_inputs`, the first layer's attention is given an input of that width, and has no norm of its own."""
    hidden, names = shape.hidden_size, style.names
    for index, layer in enumerate(shape.layers):
        modules, given = Modules(f"{prefix}layers.{index}.", f"layers.{index}.", style), None if index else first_inputs
        yield from (modules.norm(name, names[name], hidden) for name in _LAYER_NORMS[bool(given) :] if name in names)
        yield from _MIXERS[layer.mixer](modules, layer, given or hidden, hidden)
        inner = layer.intermediate_size
        widening = (
            [("mlp.gate_up_proj", 2 * inner)] if style.is_fused else [(names["gate"], inner), (names["up"], inner)]
        )
        yield from modules.matrix("gate_up", hidden, *widening)
        yield from modules.matrix("down", inner, (names["down"], hidden))
        if side := shape.side_size:
            yield from modules.matrix("side_gate", hidden, ("per_layer_input_gate", side))
            yield from modules.matrix("side_down", side, ("per_layer_projection", hidden))
        if style.scales_residual:
            yield modules.vector("residual_scale", "layer_scalar", 1)


@dataclass(frozen=True)
class Modules:
    """Makes the tensors whose names start with `own` from the checkpoint's that start with `stored`."""

    stored: str
    own: str
    style: Style

    def vector(self, name: str, source: str, *shape: int, taken: Callable[[Array], Array] = np.asarray) -> Tensor:
        return Tensor(self.own + name, "vector", (Piece(self.stored + source, shape, taken),))

    def norm(self, name: str, module: str, width: int) -> Tensor:
        return self.vector(name, f"{module}.weight", width, taken=lambda weight: weight + self.style.norm_offset)

    def conv(self, module: str, channels: int, width: int) -> Iterator[Tensor]:
        yield self.vector("conv", f"{module}.weight", channels, 1, width, taken=lambda weight: weight[:, 0].T)
        if "conv" in self.style.biases:
            yield self.vector("conv_bias", f"{module}.bias", channels)

    def matrix(self, name: str, inputs: int, *modules: tuple[Any, ...]) -> Iterator[Tensor]:
        """Each module is its name, its outputs, and perhaps what is taken of those. Their results lie side by side."""
        for ending, source in [("", "weight"), *[(".bias", "bias")] * (name in self.style.biases)]:
            pieces = (
                Piece(f"{self.stored}{module}.{source}", (outputs,) if ending else (outputs, inputs), *taken)
                for module, outputs, *taken in modules
            )
            yield Tensor(self.own + name + ending, "vector" if ending else "matrix", tuple(pieces))


def _attention(modules: Modules, layer: LayerShape, inputs: int, hidden: int) -> Iterator[Tensor]:
    style, size, queries, keys = modules.style, layer.head_size, layer.mixed_size, layer.kv_heads * layer.head_size

    def half(which: int) -> tuple[Any, ...]:
        """Each head's query is stored beside its gate."""
        return "self_attn.q_proj", 2 * queries, lambda both: both[np.arange(2 * queries) // size % 2 == which]

    values = "k" if style.keys_are_values and not layer.window else "v"
    parts = [half(0) if layer.is_gated else ("self_attn.q_proj", queries)]
    parts += [("self_attn.k_proj", keys), (f"self_attn.{values}_proj", keys)] * layer.has_kv + [
        half(1)
    ] * layer.is_gated
    yield from modules.matrix(
        "qkv", inputs, *([("self_attn.qkv_proj", queries + 2 * keys)] if style.is_fused else parts)
    )
    yield from modules.matrix("output", queries, (style.names["output"], hidden))
    for name in list(HEAD_NORMS)[: 1 + layer.has_kv]:
        if name in style.names:
            yield modules.norm(name, style.names[name], size)
    if style.norms_values and layer.has_kv:
        yield modules.vector("value_norm", f"{style.names['key_norm']}.weight", size, taken=np.ones_like)


def _convolution(modules: Modules, layer: LayerShape, inputs: int, hidden: int) -> Iterator[Tensor]:
    biases = ("conv", "qkv", "output") if "conv" in modules.style.biases else ()
    modules = Modules(f"{modules.stored}conv.", modules.own, Style(biases=biases))
    yield from modules.matrix("qkv", inputs, ("in_proj", 3 * hidden))
    yield from modules.conv("conv", hidden, layer.conv_width)
    yield from modules.matrix("output", hidden, ("out_proj", hidden))


def _delta_rule(modules: Modules, layer: LayerShape, inputs: int, hidden: int) -> Iterator[Tensor]:
    modules = Modules(f"{modules.stored}linear_attn.", modules.own, Style())  # Its norm has no offset.
    channels = 2 * layer.kv_heads * layer.head_size + layer.mixed_size
    yield from modules.matrix("qkv", inputs, ("in_proj_qkv", channels), ("in_proj_z", layer.mixed_size))
    yield from modules.matrix("rates", inputs, ("in_proj_b", layer.heads), ("in_proj_a", layer.heads))
    yield from modules.conv("conv1d", channels, layer.conv_width)
    yield modules.vector("decay", "A_log", layer.heads, taken=lambda logs: np.exp(logs.astype(np.float64)))
    yield modules.vector("step_bias", "dt_bias", layer.heads)
    yield modules.norm("value_norm", "norm", layer.mixed_size // layer.heads)
    yield from modules.matrix("output", layer.mixed_size, ("out_proj", hidden))


_MIXERS = {"attention": _attention, "convolution": _convolution, "delta_rule": _delta_rule}
