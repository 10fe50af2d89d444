"""Mixtures of experts. vLLM's own code routes the tokens."""

import torch
from torch.nn import functional


def install():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    # The real kernels want their weights in orders of their own. These take them as they are.
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight.data
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
    cpu_moe.CPUExpertsMxfp4._supports_current_device = staticmethod(lambda: True)
    cpu_moe.fused_experts_cpu = mix_mxfp4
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


def mix_mxfp4(out, hidden, up, down, shares, chosen, method, up_scales, down_scales, *rest):
    up_bias, down_bias, alpha, limit = rest[3:7]
    if (method.name, alpha, limit) != ("MXFP4", 1.702, 7):
        raise NotImplementedError("The only quantized experts of the test plugin are gpt-oss's.")
    up, down = _unpacked(up, up_scales), _unpacked(down, down_scales)
    mix(out, hidden.float(), up, down, up_bias, down_bias, shares, chosen, False, "swigluoai", None)


def _unpacked(packed, scales):
    """A byte holds two floats of four bits, the first in its low half. Each 32 of them share a power of two."""
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return torch.cat([sizes, -sizes])[codes] * torch.exp2(scales.float() - 127).repeat_interleave(32, -1)
