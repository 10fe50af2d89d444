"""Attention for the transformers runner that reads the KV cache where it lies.

transformers wants a batch's keys in one left-padded tensor, and repeats them for each head that shares them. Both
are copies of the whole cache, in every layer. Here the queries and the mask, which are small, are moved instead. The
model still makes its own mask, so its sliding windows and chunks keep their meaning.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from .cache import Placement

# The kinds of transformers' attention that have a counterpart here, and its name.
IN_PLACE = {"sdpa": "specserve_fused", "eager": "specserve_stepwise"}
_WIDEST = 64  # In a wider pass of one sequence, the arithmetic outweighs the copy.


def _fused(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **rest: Any) -> tuple[Any, Any]:
    def mix(queries: Any, mask: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(queries, key, value, mask, scale=rest.get("scaling"))

    placement = rest.pop("placement", None)
    in_place = placement and placement.owners is not None
    is_narrow = placement and (placement.slots is not None or query.shape[2] <= _WIDEST)
    if (in_place or (is_narrow and attention_mask is not None)) and rest.get("position_bias") is None:
        return _attend(mix, query, key.shape[1], attention_mask, placement), None
    width, length = query.shape[2], key.shape[2]
    if attention_mask is None and 1 < width < length:
        # Gemma 4 may drop its earlier queries. It adds the mask that this needs only under the name "sdpa".
        attention_mask = torch.ones(1, 1, width, length, dtype=torch.bool, device=query.device).tril(length - width)
    result: tuple[Any, Any] = sdpa_attention_forward(module, query, key, value, attention_mask, **rest)
    return result


def _stepwise(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **rest: Any) -> tuple[Any, Any]:
    """For what PyTorch's fused attention lacks: Gemma 2's cap on the scores, and the sinks of gpt-oss."""

    def mix(queries: Any, mask: Any) -> Any:
        scores = queries @ key.transpose(2, 3) * rest["scaling"]
        if cap := rest.get("softcap"):
            scores = torch.tanh(scores / cap) * cap
        scores = (scores + mask).float()
        total = scores.logsumexp(dim=3, keepdim=True)
        if (sinks := rest.get("s_aux")) is not None:
            total = total.logaddexp(sinks.float().repeat_interleave(query.shape[2]).view(key.shape[1], -1, 1))
        return (scores - total).exp().to(value.dtype) @ value

    return _attend(mix, query, key.shape[1], attention_mask, rest.get("placement")), None


def _attend(mix: Callable[[Any, Any], Any], query: Any, kv_heads: int, mask: Any, placement: Placement | None) -> Any:
    """The heads that share keys are given to `mix` as further queries of one head."""
    rows = slice(None)
    if placement and placement.owners is not None:
        rows, mask = placement.slots[:, 0].to(query.device) - placement.slot, _by_slot(mask, placement, query)
        query = query[placement.owners.to(query.device)]
    batch, heads, width, size = query.shape
    mixed = mix(query.reshape(batch, kv_heads, -1, size), mask.repeat(1, 1, heads // kv_heads, 1))
    return mixed.reshape(batch, heads, width, -1)[rows].transpose(1, 2).contiguous()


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


for kind, function in (("sdpa", _fused), ("eager", _stepwise)):
    AttentionInterface.register(IN_PLACE[kind], function)
    AttentionMaskInterface.register(IN_PLACE[kind], ALL_MASK_ATTENTION_FUNCTIONS[kind])
