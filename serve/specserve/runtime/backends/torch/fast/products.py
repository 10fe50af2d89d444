"""Kernels for a layer's norms and matrix products.

A row's result must not depend on what shares its pass, so every sum runs in one order: a product is never split
along its inner size, and a norm always reduces the same block. Each kernel reads the number of real rows from the
device's memory. So one CUDA graph serves any number up to its own, and its padding costs next to nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor


@dataclass(frozen=True)
class Matrix:
    weight: Any  # [outputs, inputs], in 16 bits or int8
    scales: Any = None  # for each output of an int8 matrix
    bias: Any = None


def quantized(weight: Any) -> tuple[Any, Any]:
    """The weight in int8, and a float32 scale for each output."""
    scales = weight.abs().amax(dim=1).float().clamp_min(1e-12) / 127
    return weight.to(torch.float32, copy=True).div_(scales[:, None]).round_().to(torch.int8), scales


def multiply(rows: Any, count: Any, matrix: Matrix, out: Any, *, gated: bool = False, add: bool = False) -> None:
    """Multiply the first `count[0]` rows by the matrix, into `out` or adding to it.

    A `gated` matrix has the gate's and the up projection's outputs in turn, and gives silu(gate) * up.
    """
    outputs, inputs = matrix.weight.shape
    tile_rows, tile_outputs, tile_inputs, warps, stages = _tile(len(rows), outputs)
    _multiply[triton.cdiv(len(rows), tile_rows), triton.cdiv(outputs, tile_outputs)](
        *(rows, count, matrix.weight, matrix.scales, matrix.bias, out, outputs, inputs),
        *(tile_rows, tile_outputs, tile_inputs, gated, add),
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=False,  # Otherwise one tile size might fuse a multiply and an add that another does not.
    )


def normalize(state: Any, count: Any, gain: Any, epsilon: float, out: Any, sources: Any = None) -> None:
    """RMSNorm into the first `count[0]` rows of `out`, each from the same row of `state` or the one in `sources`."""
    width = len(gain)
    _normalize[(len(out),)](
        state, count, sources, gain, out, epsilon, width, triton.next_power_of_2(width), num_warps=8
    )


def _tile(rows: int, outputs: int) -> tuple[int, int, int, int, int]:
    """A tile's rows, outputs and inputs, and its warps and stages. They are reasoned, and not yet tuned on a GPU.

    With few rows the product is bound by memory, so the tile is narrow enough to give about a hundred
    multiprocessors one each. Every tile fits the 99 KiB of shared memory that the smallest GPUs have.
    """
    if rows <= 32:
        return max(rows, 16), 32 if outputs <= 8192 else 64, 128, 4, 5 if outputs <= 8192 else 4
    if rows <= 64 or (rows <= 256 and outputs <= 8192):
        return 64, 32 if rows <= 64 and outputs <= 8192 else 64, 128, 4, 3
    return 128, 128, 64, 8, 3


@triton.jit
def _multiply(
    rows: tensor, count: tensor, weight: tensor, scales: tensor, bias: tensor, out: tensor, outputs: tensor,
    inputs: tensor, ROWS: constexpr, OUTPUTS: constexpr, INPUTS: constexpr, GATED: constexpr, ADD: constexpr,
) -> None:  # fmt: skip
    real_rows = tl.load(count)
    if tl.program_id(0) * ROWS < real_rows:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        lane, is_row, is_output = tl.arange(0, INPUTS), (row < real_rows)[:, None], (output < outputs)[None, :]
        left = rows + row[:, None] * inputs + lane[None, :]
        right = weight + output.to(tl.int64)[None, :] * inputs + lane[:, None]
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for done in range(0, inputs, INPUTS):
            values = tl.load(left + done, mask=is_row & (lane[None, :] < inputs - done), other=0)
            weights = tl.load(right + done, mask=is_output & (lane[:, None] < inputs - done), other=0)
            total = tl.dot(values, weights.to(values.dtype), total)
        if scales is not None:
            total *= tl.load(scales + output[None, :], mask=is_output, other=0)
        if bias is not None:
            total += tl.load(bias + output[None, :], mask=is_output, other=0).to(tl.float32)
        if GATED:
            gate, up = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
            pair = (tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2))[None, :]
            activated = gate * tl.sigmoid(gate) * up
            tl.store(out + row[:, None] * (outputs // 2) + pair, activated, mask=is_row & (pair < outputs // 2))
        else:
            place = out + row[:, None] * outputs + output[None, :]
            if ADD:
                total += tl.load(place, mask=is_row & is_output, other=0)
            tl.store(place, total, mask=is_row & is_output)


@triton.jit
def _normalize(
    state: tensor, count: tensor, sources: tensor, gain: tensor, out: tensor, epsilon: tensor,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(count):
        source, lane = row, tl.arange(0, BLOCK)
        if sources is not None:
            source = tl.load(sources + row)
        values = tl.load(state + source * WIDTH + lane, mask=lane < WIDTH, other=0)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
        values *= tl.load(gain + lane, mask=lane < WIDTH, other=0).to(tl.float32)
        tl.store(out + row * WIDTH + lane, values, mask=lane < WIDTH)
