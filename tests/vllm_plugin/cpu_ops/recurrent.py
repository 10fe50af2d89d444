"""The recurrent layers of hybrid models: short convolutions, Mamba 2 and the gated delta rule.

Under speculation a request has one slot of state for each token of a step. A kernel starts from the slot of the last
token that was accepted, and writes the state after each new token to that token's slot. vLLM chooses all the slots.
"""

import typing
from itertools import pairwise

import torch
from torch.nn import functional


def install():
    # With these, vLLM would want kernels that read packed weights. Without them, every machine takes the same path.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False

    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
    from vllm.model_executor.layers.mamba.short_conv import ShortConv

    from vllm import _cpu_ops as ops

    # vLLM's CPU code for these two ignores rejected drafts, so they follow its GPU code.
    causal_conv1d.causal_conv1d_update_cpu = gdn_attention.causal_conv1d_update_cpu = convolve
    ShortConv.forward_native = ShortConv.forward_cuda

    ops.mamba_chunk_scan_fwd_cpu = mamba_prefill
    ops.selective_state_update_cpu = mamba_decode
    ops.fused_gdn_gating_cpu = delta_gates
    ops.chunk_gated_delta_rule_cpu = delta_prefill
    ops.fused_sigmoid_gating_delta_rule_update_cpu = delta_decode
    ops.fused_sigmoid_gating_delta_rule_update_spec_cpu = delta_verify
    delta_layer.__annotations__ = typing.get_type_hints(gdn_attention.cpu_gdn_attention_core) | {
        "return": None
    }  # PyTorch reads these.
    gdn_attention.cpu_gdn_attention_core = delta_layer


def _requests(bounds, rows):
    """Each request's rows. Without bounds, each has one."""
    return [range(*pair) for pair in pairwise(range(rows + 1) if bounds is None else bounds.tolist())]


def _last_accepted(accepted, request):
    return 0 if accepted is None else max(int(accepted[request]) - 1, 0)


def convolve(x, conv_state, weight, bias, activation, conv_state_indices, query_start_loc=None, *_, **more):
    """A request's one slot holds its last inputs, with room for those of its drafted tokens."""
    output, before = torch.zeros_like(x), weight.shape[1] - 1
    for request, rows in enumerate(_requests(query_start_loc, len(x))):
        if rows:
            stored = conv_state[int(conv_state_indices[request].flatten()[0])]
            first = _last_accepted(more.get("num_accepted_tokens"), request)
            inputs = torch.cat([stored[:, first : first + before], x[rows].T.to(stored.dtype)], 1)
            output[rows] = functional.conv1d(inputs.to(x.dtype), weight[:, None], bias, groups=len(weight)).T
            stored[:, : inputs.shape[1] - 1] = inputs[:, 1:]
    return functional.silu(output) if activation else output


def _mamba_step(state, x, dt, rate, write, read):
    """The state has the axes head, width and state size. Groups of heads share `write` and `read`."""
    write, read = (each.float().repeat_interleave(len(state) // len(each), 0)[:, None] for each in (write, read))
    state = state * torch.exp(dt[..., None] * rate) + (dt * x)[..., None] * write
    return state, (state * read).sum(-1)


def mamba_prefill(out, states, x, dt, rate, write, read, skip, z, bounds, chunk_states, chunk_bounds):
    assert z is None
    chunk_ends = {} if chunk_states is None else {end - 1: i for i, end in enumerate(chunk_bounds.tolist()[1:])}
    for request, rows in enumerate(_requests(bounds, len(x))):
        for row in rows:
            inputs = x[row], dt[row, :, None], rate[:, None, None], write[row], read[row]
            states[request], result = _mamba_step(states[request], *inputs)
            out[row] = result + skip.view(len(rate), -1) * x[row]
            if row in chunk_ends:
                chunk_states[chunk_ends[row]] = states[request]


def mamba_decode(states, x, dt, rate, write, read, skip, z, dt_bias, softplus, sources, targets, null, out, *drafts):
    assert z is None
    assert softplus
    accepted, bounds = drafts
    dt = functional.softplus(dt.float() + dt_bias)
    sources, targets = (
        each.view(len(each), -1).tolist() for each in (sources, sources if targets is None else targets)
    )
    for request, rows in enumerate(_requests(bounds, len(x))):
        state = states[sources[request][_last_accepted(accepted, request)]].float()
        for place, row in enumerate(rows):
            state, result = _mamba_step(state, x[row], dt[row], rate, write[row], read[row])
            out[row] = result + skip * x[row]
            if (slot := targets[request][place]) != null:
                states[slot] = state


def delta_layer(mixed_qkv, b, a, core_attn_out, layer_name):
    """vLLM's own CPU code for the layer, without its demand for bfloat16, in which near-ties would be common."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as upstream

    context = upstream.get_forward_context()
    layer = context.no_compile_layers[upstream._resolve_layer_name(layer_name)]
    if context.attn_metadata and (step := context.attn_metadata[layer.prefix]).num_actual_tokens:
        width, kept = layer.conv_kernel_size, upstream._conv_buffer_view(layer).shape[-1]
        if kept < width:
            upstream._cpu_gdn_attention_nonspec(layer, step, mixed_qkv, b, a, core_attn_out)
        else:
            upstream._cpu_gdn_attention_spec_aware(layer, step, mixed_qkv, b, a, core_attn_out, width, kept)


def delta_gates(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * functional.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def _delta_rule(query, key, value, decay, strength, bounds, load, store):
    """The state has the axes head, key width and value width. Groups of heads share a query and a key."""
    query, key, value = (each.flatten(0, -3) for each in (query, key, value))
    query, key = (
        (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(
            len(value[0]) // len(each[0]), 1
        )
        for each in (query.float(), key.float())
    )
    output = torch.zeros_like(value)
    for request, rows in enumerate(_requests(bounds, len(value))):
        state = load(request).float()
        for place, row in enumerate(rows):
            state = state * decay[0, row].exp()[:, None, None]
            error = (value[row] - torch.einsum("hk,hkv->hv", key[row], state)) * strength[0, row, :, None]
            state = state + key[row, :, :, None] * error[:, None]
            output[row] = torch.einsum("hk,hkv->hv", query[row], state) * query.shape[-1] ** -0.5
            store(request, place, state)
    return output


def delta_prefill(*, query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **more):
    offsets, slots = more.get("checkpoint_offsets"), initial_state_indices

    def store(request, place, state):
        initial_state[slots[request]] = state
        if offsets is not None and place + 1 == offsets[request]:
            initial_state[more["checkpoint_slots"][request]] = state

    return _delta_rule(query, key, value, g, beta, cu_seqlens, lambda at: initial_state[slots[at]], store)[None], None


def delta_verify(*, q, k, v, initial_state_source, spec_state_indices, num_accepted_tokens, cu_seqlens, **more):
    def load(request):
        return initial_state_source[spec_state_indices[request, _last_accepted(num_accepted_tokens, request)]]

    def store(request, place, state):
        initial_state_source[spec_state_indices[request, place]] = state

    gates = delta_gates(more["A_log"], more["a"], more["b"], more["dt_bias"])
    return _delta_rule(q, k, v, *gates, cu_seqlens, load, store)


def delta_decode(*, initial_state_indices, **more):
    return delta_verify(spec_state_indices=initial_state_indices[:, None], num_accepted_tokens=None, **more)[:, None]
