"""How much memory a head takes, and how much of it a pass reads."""

import math

from specserve.runtime.api.heads import DRAFT_IDS, EMBEDDINGS, LM_HEAD, HeadShape

from ..sizes import Sizes
from . import HeadPlan


def head_sizes(shape: HeadShape) -> Sizes:
    """The head's sizes. Only its LM head counts as a table, because a pass reads only a few rows of the embeddings."""
    counts = {name: math.prod(size) for name, size in shape.tensors().items()}
    layers = sum(count for name, count in counts.items() if name not in (EMBEDDINGS, LM_HEAD, DRAFT_IDS))
    return Sizes(shape.layers, shape.heads, shape.kv_heads, shape.head_size, layers, counts[LM_HEAD])


def own_parameters(head: HeadPlan, is_split: bool) -> int:
    """The parameters that the head does not share with the target. If its tensors cannot be read, all are counted.

    It needs its own copy of the target's LM head if it takes only some rows, or if the target `is_split` over GPUs.
    """
    if family := head.family:
        known = sum(math.prod(size) for name, size in family.tensors.items() if name != LM_HEAD)
        return head.checkpoint.stored_size.elements or known or (head.checkpoint.stored_size.bytes or 0) // 2
    if head.own_shape:
        return head_sizes(head.own_shape).layer_parameters
    assert head.shape
    shapes, stored = head.shape.tensors(), {name.removeprefix("model.") for name in head.checkpoint.tensor_shapes}
    shared = [name for name in (EMBEDDINGS, LM_HEAD) if stored and name not in stored]
    is_copied = is_split or head.shape.draft_vocab_size < head.shape.vocab_size
    return sum(
        math.prod(size) for name, size in shapes.items() if name not in shared or (name == LM_HEAD and is_copied)
    )


def head_file_bytes(head: HeadPlan) -> float:
    """A head that is inside its target has no files of its own."""
    return (head.checkpoint.stored_size.bytes or 2 * own_parameters(head, is_split=False)) if head.has_files else 0
