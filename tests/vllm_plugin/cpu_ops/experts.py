"""Mixtures of experts. vLLM's own code routes the tokens."""

import torch
from torch.nn import functional


def install():
    from vllm import _cpu_ops as ops

    ops.cpu_prepack_moe_weight = lambda weight, _: weight.data
    torch.ops._C.cpu_fused_moe = mix


def _gated(activation):
    return lambda rows: activation(rows.chunk(2, -1)[0]) * rows.chunk(2, -1)[1]


def _clamped_swiglu(rows):
    """gpt-oss's, whose gates and values alternate."""
    gate, value = rows[:, ::2].clamp(max=7), rows[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (value + 1)


ACTIVATIONS = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda rows: functional.gelu(rows, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda rows: rows.relu().square(),
}


def mix(out, hidden, up, down, up_bias, down_bias, shares, chosen, already_weighted, activation, _):
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in range(len(up)):
        rows, ranks = torch.where(chosen == expert)
        inner = functional.linear(hidden[rows], up[expert], None if up_bias is None else up_bias[expert])
        result = functional.linear(
            ACTIVATIONS[activation](inner), down[expert], None if down_bias is None else down_bias[expert]
        ).float()
        total.index_add_(0, rows, result if already_weighted else result * shares[rows, ranks, None])
    out.copy_(total)
