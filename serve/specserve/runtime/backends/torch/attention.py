"""Attention for the transformers runner that reads the KV cache where it lies.

transformers wants a batch's keys in one left-padded tensor, and repeats them for each head that shares them. Both
are copies of the whole cache, in every layer. Here the queries and the mask, which are small, are moved instead. The
model still makes its own mask, so its sliding windows and chunks keep their meaning.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from .cache import Placement

IN_PLACE = "specserve"  # its name among transformers' kinds of attention
_WIDEST = 64  # In a wider pass of one sequence, the arithmetic outweighs the copy.


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, placement: Placement | None = None, **rest: Any
) -> tuple[Any, Any]:
    mask, width = attention_mask, query.shape[2]
    if placement and placement.owners is not None:
        rows = placement.slots[:, 0].to(query.device) - placement.slot
        mixed = _grouped(query[placement.owners.to(query.device)], key, value, _by_slot(mask, placement, query), rest)
        return mixed[rows].transpose(1, 2).contiguous(), None
    is_plain = mask is not None and mask.shape[1] == 1 and rest.get("position_bias") is None
    if is_plain and placement and (placement.slots is not None or width <= _WIDEST):
        return _grouped(query, key, value, mask, rest).transpose(1, 2).contiguous(), None
    result: tuple[Any, Any] = sdpa_attention_forward(module, query, key, value, mask, **rest)
    return result


def _grouped(query: Any, key: Any, value: Any, mask: Any, rest: dict[str, Any]) -> Any:
    """The heads that share keys are treated as further queries of one head."""
    batch, heads, width, size = query.shape
    group = heads // key.shape[1]
    queries, masks = query.reshape(batch, -1, group * width, size), mask.repeat(1, 1, group, 1)
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, key, value, masks, scale=rest.get("scaling"))
    return mixed.reshape(batch, heads, width, -1)


def _by_slot(mask: Any, placement: Placement, query: Any) -> Any:
    """Turn the mask of the left-padded batch into one for the slots. Layers of one kind share the result."""
    for known, moved in placement.masks:
        if known is mask and moved.device == query.device:
            return moved
    batch, _, width, _ = query.shape
    padded = mask
    if mask is None:  # transformers leaves out a mask that is only causal.
        padded = torch.ones(width, placement.past + width, dtype=torch.bool, device=query.device).tril(placement.past)
    hidden = False if padded.dtype == torch.bool else torch.finfo(padded.dtype).min
    padded = torch.nn.functional.pad(padded.expand(batch, 1, width, -1), (0, 1), value=hidden)
    columns = placement.columns.to(query.device)[:, None, None].expand(-1, 1, width, -1)
    placement.masks.append((mask, padded[placement.owners.to(query.device)].gather(3, columns)))
    return placement.masks[-1][1]


AttentionInterface.register(IN_PLACE, _attend)
AttentionMaskInterface.register(IN_PLACE, ALL_MASK_ATTENTION_FUNCTIONS["sdpa"])
