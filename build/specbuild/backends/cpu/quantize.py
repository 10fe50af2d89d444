"""int8 weights for a matrix product whose input is rotated first.

Activations have a few huge channels, which would set a row's int8 scale and round the rest to
nothing. An orthogonal rotation spreads them over a block, and the weights undo it exactly.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from specserve.runtime.backends.cpu.stored import LARGEST_ROTATION, rotation_signs

# AVX2 adds pairs of u8 x s8 products in 16 bits, which wider weights could saturate.
_LARGEST_WEIGHT = 63


def block_size(width: int) -> int:
    return min(width & -width, LARGEST_ROTATION)


@functools.cache
def rotation(size: int) -> NDArray[np.float32]:
    """An orthonormal Hadamard matrix with fixed random signs."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(rotation_signs(size)[:, None] * matrix / np.sqrt(size), np.float32)


def quantize(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """From [outputs, inputs] floats to rotated [inputs, outputs] integers and a scale for each output."""
    size = block_size(weight.shape[1])
    rotated = (weight.reshape(-1, size) @ rotation(size)).reshape(weight.shape)
    peaks = np.maximum(rotated.max(axis=1), -rotated.min(axis=1))
    scales = np.where(peaks > 0, peaks / _LARGEST_WEIGHT, 1).astype(np.float32)
    rotated /= scales[:, None]
    return np.ascontiguousarray(np.rint(rotated, out=rotated).astype(np.int8).T), scales
