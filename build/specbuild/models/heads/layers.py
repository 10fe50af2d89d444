"""The layers of any kind of head, for the memory plan and for the costs of `tune`."""

from ..checkpoint import Checkpoint
from ..layers import Decoder, Layer, Rows
from . import HeadPlan
from .built_in import built_in_head, lacks_head_tensors
from .sizes import head_sizes, own_parameters


def head_layers(head: HeadPlan, target: Checkpoint) -> tuple[Layer, ...]:
    if head.shape:
        return head_sizes(head.shape).stack
    if family := head.family:  # An assistant reads the target's keys and values, and keeps none of its own.
        rows = (Rows(family.kv_heads, family.kv_width),) if family.kv_heads else ()
        return (Layer(own_parameters(head, is_split=False) // family.layers, rows=rows),) * family.layers
    return Decoder(target).head_layers(head.layers)


def stored_head_parameters(target: Checkpoint) -> int:
    """Of the head inside a checkpoint. Fine-tunes often keep the config's key and drop the tensors."""
    count = built_in_head(target).layers
    if not count or lacks_head_tensors(target, count):
        return 0
    return sum(layer.parameters for layer in Decoder(target).head_layers(count))
