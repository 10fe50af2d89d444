"""Norms, rotary embeddings and sampling."""

import torch
import triton.language as tl
from triton.language.extra import libdevice


def install():
    from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton

    compiled = torch.ops._C
    compiled.init_cpu_memory_env = lambda _: None
    compiled.rms_norm = rms_norm
    compiled.rotary_embedding = rotary_embedding
    # The interpreter cannot run vLLM's top-k kernel, so vLLM's own reference for that kernel takes its place.
    reference = topk_topp_sampler.apply_top_k_top_p_pytorch
    topk_topp_sampler.apply_top_k_top_p_cpu = reference
    for module in (topk_topp_sampler, topk_topp_triton):
        module.apply_top_k_top_p_triton = reference
    libdevice.log1p = lambda value: tl.log(value + 1)


def rms_norm(result, hidden, weight, epsilon):
    normed = hidden * torch.rsqrt(hidden.float().square().mean(-1, keepdim=True) + epsilon)
    while 1 < weight.ndim < hidden.ndim:  # DFlash norms all its layers at once, each with its own weight.
        weight = weight.unsqueeze(1)
    result.copy_(normed * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    half = cos_sin_cache.shape[-1] // 2
    turns = torch.complex(*cos_sin_cache[positions].float().unsqueeze(1).split(half, -1))
    columns = torch.arange(2 * half)
    real, imaginary = columns.view(2, half) if is_neox else columns.view(half, 2).T
    for tensor in (each for each in (query, key) if each is not None):
        heads = tensor.view(len(positions), -1, head_size)
        turned = torch.complex(heads[..., real].float(), heads[..., imaginary].float()) * turns
        heads[..., real], heads[..., imaginary] = turned.real.to(heads.dtype), turned.imag.to(heads.dtype)
