"""Paged attention. A cache has the axes block, KV head, position in the block, and width."""

import torch


def install():
    from vllm import _cpu_ops as ops

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = write_cache
    ops.cpu_attention_with_kv_cache = attend


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    slots, block_size = slot_mapping[: len(key)], key_cache.shape[2]
    is_real = slots >= 0
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots[is_real] // block_size, :, slots[is_real] % block_size] = rows[is_real].to(cache.dtype)


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **settings):
    if settings["alibi_slopes"] is not None:
        raise NotImplementedError("The test plugin has no ALiBi.")
    output.zero_()
    bounds, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()[: len(bounds) - 1]):
        rows = slice(bounds[request], bounds[request + 1])
        if length and rows.stop > rows.start:
            positions = torch.arange(length)
            blocks = block_table[request].long()[positions // block_size]
            keys, values = (cache[blocks, :, positions % block_size] for cache in (key_cache, value_cache))
            causal = settings["causal"] if settings["dynamic_causal"] is None else settings["dynamic_causal"][request]
            output[rows] = _attention(query[rows], keys, values, bool(causal), settings)


def _attention(query, keys, values, causal, settings):
    keys, values = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("qhw,khw->hqk", query.float(), keys) * settings["scale"]
    if cap := settings["softcap"]:
        scores = cap * torch.tanh(scores / cap)
    ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(query), len(keys))[:, None]
    if causal:
        scores.masked_fill_(ahead > 0, -torch.inf)
    if settings["sliding_window"] > 0:
        scores.masked_fill_(ahead.abs() >= settings["sliding_window"], -torch.inf)
    if (sinks := settings["s_aux"]) is not None:  # A sink takes a share of the attention, and has no value.
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(keys)], values)
