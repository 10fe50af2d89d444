"""Which EAGLE-3 and MTP heads the cpu engine runs, and their tensors as the runtime's `head.py` wants them."""

from collections.abc import Collection, Iterator
from importlib.util import find_spec
from itertools import islice
from typing import get_args

from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD, HeadShape
from specserve.runtime.backends.cpu.shape import Activation, LayerShape, Rope, Shape

from ...models.features import Refusal, unimplemented
from ...models.heads import HeadPlan, own_faults
from .families.llama import rounded, unfit_layers
from .layout import HEAD_NORMS, LLAMA_NAMES, Layout, Modules, Piece, Style, Tensor, layer_tensors


def refusals(head: HeadPlan) -> Iterator[Refusal]:
    yield from map(Refusal, islice(own_faults(head), 1))
    if not (shape := head.computed_shape):
        return
    if shape.activation not in get_args(Activation):
        yield unimplemented(f"hidden_act = {shape.activation}", "cpu")
    yield from (unimplemented(feature, "cpu") for feature in unfit_layers(_layers(shape)))
    if head.is_pickled and not find_spec("torch"):
        yield Refusal("has its weights in a pickle, which only torch can read", "Install torch for the build.")


def head_layout(head: HeadShape, stored: Collection[str]) -> Layout:
    """`stored` has the names of the tensors that the head has."""
    hidden, shapes = head.hidden_size, head.tensors()
    rope = rounded(Rope(tuple(head.inverse_frequencies), head.rotary_scale))
    outputs = head.draft_vocab_size if LM_HEAD in stored else head.vocab_size
    shape = Shape(outputs, hidden, head.norm_epsilon, _layers(head), (rope,), head.activation, is_head=True)  # type: ignore[arg-type]
    biases = ("qkv", "output") * head.attention_bias + ("gate_up", "down") * head.mlp_bias
    style = Style(LLAMA_NAMES | (HEAD_NORMS if head.qk_norm else {}), biases, head.norm_offset)
    modules = Modules("", "", style)
    tensors = [
        *(modules.norm(f"inputs.{name}", name, width) for name, width in head.input_norms().items()),
        *modules.matrix("fc", shapes["fc.weight"][1], ("fc", hidden)),
        *layer_tensors(shape, style, "", 2 * hidden if head.method == "eagle3" else None),
        modules.norm("norm", "norm", hidden),
    ]
    tables = (
        Tensor("embeddings", "table", (Piece(EMBEDDINGS, shapes[EMBEDDINGS]),)),
        Tensor("head", "matrix", (Piece(LM_HEAD, shapes[LM_HEAD]),)),
    )
    return Layout(shape, (*tensors, *(table for table in tables if table.pieces[0].name in stored)))


def _layers(head: HeadShape) -> tuple[LayerShape, ...]:
    sizes = head.intermediate_size, head.heads, head.kv_heads, head.head_size
    return tuple(LayerShape(*sizes, window, is_gated=head.gated_attention) for window in head.windows)
