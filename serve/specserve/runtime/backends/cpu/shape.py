"""What an engine computes: its layers, each described by its parts, and how `engine.json` spells them.

A layer adds three branches to the residual, one after another. Each reads the residual through an RMS norm, and may
have another norm after it. A norm or a bias is there if the engine has its tensor.

1. The mixer, which is the one part that reads other tokens.
   attention    RoPE turns the first channels of each head, and a sigmoid gate may scale the result.
   convolution  A short causal convolution of each channel between two gates, as in LFM2.
   delta_rule   A convolution, and then a matrix for each head that decays and learns each value under its key, as in
                Qwen3.5. Its `heads` are those of values, and its `kv_heads` those of queries and keys.
2. A gated MLP.
3. With a `side_size`, the token's own embedding for this layer, under a gate, as in the small Gemma 4 models.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, TypeAdapter

from . import CALIBRATED_FORMAT, ENGINE_FORMAT, UNQUANTIZED_FORMAT

Size = Annotated[int, Field(gt=0, lt=2**31)]  # ctypes would cut a huge number short without a word.
Mixer = Literal["attention", "convolution", "delta_rule"]
Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class Rope:
    inv_freq: tuple[float, ...]  # one for each pair of channels that it turns
    scale: float = 1.0  # on the cosines and sines


@dataclass(frozen=True)
class LayerShape:
    intermediate_size: Size
    heads: Size
    kv_heads: Size
    head_size: Size
    window: Size | None = None
    rope: NonNegativeInt | None = 0  # which of the model's
    mixer: Mixer = "attention"
    query_scale: float | None = None  # if it is not one over the root of the head size
    is_gated: bool = False
    kv_from: NonNegativeInt | None = None  # an earlier layer, whose keys and values it reads in place of its own
    value_size: Size | None = None  # if it is not the head size
    conv_width: Size = 1

    @property
    def mixed_size(self) -> int:
        """The width of the mixer's result."""
        return self.heads * (self.value_size or self.head_size)

    @property
    def has_kv(self) -> bool:
        return self.mixer == "attention" and self.kv_from is None


@dataclass(frozen=True)
class Shape:
    vocab_size: Size
    hidden_size: Size
    norm_epsilon: float
    layers: tuple[LayerShape, ...]
    ropes: tuple[Rope, ...]
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # The logits go through a tanh that reaches so far.
    side_size: Size | None = None
    is_head: bool = False  # A draft head; see `head.py`.

    @property
    def matrix_names(self) -> list[str]:
        """In the order of their use."""
        names, side = ["fc"] * self.is_head + ["side"] * bool(self.side_size), ("side_gate", "side_down")
        for index, layer in enumerate(self.layers):
            own = ["qkv", *["rates"] * (layer.mixer == "delta_rule"), "output", "gate_up", "down"]
            names += [f"layers.{index}.{name}" for name in (*own, *side * bool(self.side_size))]
        return [*names, "head"]

    def spec(self, quantization: str) -> dict[str, Any]:
        """What `engine.json` says, apart from the places of the tensors."""
        first, rope = self.layers[0], self.ropes[0]
        flat = {
            "version": UNQUANTIZED_FORMAT if quantization == "none" else CALIBRATED_FORMAT,
            "quantization": quantization,
            **{key: getattr(self, key) for key in ("vocab_size", "hidden_size", "norm_epsilon")},
            **{key: getattr(first, key) for key in ("intermediate_size", "heads", "kv_heads", "head_size")},
            "layers": len(self.layers),
            "windows": [layer.window for layer in self.layers],
            "inv_freq": list(rope.inv_freq),
            "rope_scale": rope.scale,
        }
        if _SHAPE.validate_python(_by_parts(flat)) == self and 2 * len(rope.inv_freq) == first.head_size:
            return flat
        return {"version": ENGINE_FORMAT, "quantization": quantization, **_SHAPE.dump_python(self, mode="json")}

    @staticmethod
    def read(spec: Mapping[str, Any]) -> "Shape":
        if spec["version"] < ENGINE_FORMAT:
            if 2 * len(spec["inv_freq"]) != spec["head_size"]:
                raise ValueError("the rotary frequencies do not match the head size")
            return _SHAPE.validate_python(_by_parts(spec))
        shape = _SHAPE.validate_python(spec)
        # Most keys have a default, so a damaged name would go unnoticed.
        for stored, read in zip(
            [spec, *spec["layers"], *spec["ropes"]], [shape, *shape.layers, *shape.ropes], strict=True
        ):
            if missing := vars(read).keys() - stored.keys():
                raise KeyError(min(missing))
        return shape


_SHAPE = TypeAdapter(Shape)


def _by_parts(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Before format 4, layers differ only in their windows."""
    sizes = {key: flat[key] for key in ("intermediate_size", "heads", "kv_heads", "head_size")}
    return {
        **{key: flat[key] for key in ("vocab_size", "hidden_size", "norm_epsilon")},
        "layers": [sizes | {"window": window} for window in flat["windows"]],
        "ropes": [{"inv_freq": flat["inv_freq"], "scale": flat.get("rope_scale", 1.0)}],
    }
