"""The tensors that a config of one of our `FAMILIES` implies, by their names in transformers."""

from collections.abc import Iterator

from .config import GEMMAS
from .model_plan import ModelPlan

EMBEDDINGS, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe")

Shape = tuple[int, ...]


def expected_shapes(model: ModelPlan) -> dict[str, Shape]:
    """A mixture's MLPs are left out, since savers store its experts in several ways."""
    shape = model.architecture
    table, layer = (shape.vocab_size, shape.hidden_size), dict(_layer(model))
    layers = {f"model.layers.{number}.{name}": each for number in range(shape.layers) for name, each in layer.items()}
    return {EMBEDDINGS: table, **layers, "model.norm.weight": table[1:], LM_HEAD: table}


def _layer(model: ModelPlan) -> Iterator[tuple[str, Shape]]:
    shape = model.architecture
    hidden, inner = shape.hidden_size, shape.intermediate_size
    query, kv = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    inputs, widened = {"q": query, "k": kv, "v": kv}, {"gate": inner, "up": inner}
    if shape.family == "phi3":
        inputs, widened = {"qkv": query + 2 * kv}, {"gate_up": 2 * inner}
    for name, outputs in inputs.items():
        yield from _linear(f"self_attn.{name}", outputs, hidden, shape.qkv_bias)
    yield from _linear("self_attn.o", hidden, query, shape.output_bias)
    if shape.family not in MIXTURES:
        for name, outputs in widened.items():
            yield from _linear(f"mlp.{name}", outputs, hidden, shape.mlp_bias)
        yield from _linear("mlp.down", hidden, inner, shape.mlp_bias)
    around_mlp = ("pre_feedforward", "post_feedforward") if shape.family in GEMMAS else ()
    for name in ("input", "post_attention", *around_mlp):
        yield f"{name}_layernorm.weight", (hidden,)
    for name in ("q", "k") if shape.qk_norm else ():
        yield f"self_attn.{name}_norm.weight", (shape.head_size,)


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Iterator[tuple[str, Shape]]:
    yield f"{name}_proj.weight", (outputs, inputs)
    if bias:
        yield f"{name}_proj.bias", (outputs,)
