"""Rounds one matrix to int8 or int4, so that its products with the calibration's inputs change as little as they can.

1. Balance. Each input is divided by a factor, and its weights are multiplied by it, as in SmoothQuant and AWQ.
2. Rotation. Activations have a few huge channels, which would set a row's int8 scale and round the rest to nothing. An
   orthogonal rotation spreads them over a block, and the weights undo it exactly.
3. Error feedback. The weights are rounded one input at a time, and later ones make up for the error, as in GPTQ.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specserve.runtime.backends.cpu.library import GROUP
from specserve.runtime.backends.cpu.stored import LARGEST_ROTATION, rotation_signs

Floats = NDArray[np.float32]

_LARGEST_WEIGHT = 63  # AVX2 adds pairs of u8 x s8 products in 16 bits, which wider weights could saturate.
_LEAST_LEVEL, _MOST_LEVEL, _LARGEST_STEP = -8, 7, 15
_BALANCE_POWER = 0.2  # of the ratio of an input's mean square to that of its weights
_SPANS = {False: 512, True: 2048}  # The most inputs among which errors are fed, for int8 and for int4.
_DAMPING = 1.0  # A few thousand tokens show only the strongest correlations. With less, feedback fits their noise.
# A group is rounded once for each of these, with the step that puts its largest weight so many levels from zero.
_PEAK_LEVELS = (7.2, 7.8, 8.5, 9.3)
_OUTPUTS_AT_ONCE = 8192  # A group of so many stays in the processor's cache while it is rounded.


def block_size(width: int) -> int:
    return min(width & -width, LARGEST_ROTATION)


@functools.cache
def rotation(size: int) -> Floats:
    """An orthonormal Hadamard matrix with fixed random signs."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(rotation_signs(size)[:, None] * matrix / np.sqrt(size), np.float32)


def quantize(weights: Floats, inputs: Floats, int4: bool) -> dict[str, NDArray[Any]]:
    """From [inputs, outputs] weights and [tokens, inputs] samples to the stored tensors, by their names' endings.

    Both arrays are overwritten.
    """
    width, size = len(weights), block_size(len(weights))
    factors = (_mean_squares(inputs.T) / _mean_squares(weights)) ** np.float32(_BALANCE_POWER)
    factors /= np.median(factors)
    for start in range(0, width, size):
        block = slice(start, start + size)
        weights[block] = (rotation(size).T * factors[block]) @ weights[block]
        inputs[:, block] = inputs[:, block] @ (rotation(size) / factors[block, None])
    peaks = np.maximum(weights.max(axis=0), -weights.min(axis=0))
    largest = -_LEAST_LEVEL * _LARGEST_STEP if int4 else _LARGEST_WEIGHT
    scales = np.where(peaks > np.finfo(np.float32).tiny, peaks / largest, 1).astype(np.float32)
    weights /= scales
    levels, steps = _round(weights, inputs, int4)
    floats = {".scales": scales, ".balance": 1 / factors}
    if not int4:
        return {"": levels[:width], **floats}
    low, high = (levels - _LEAST_LEVEL).view(np.uint8).reshape(len(steps), 2, GROUP // 2, -1).swapaxes(0, 1)
    return {"": (low | high << 4).reshape(-1, len(scales)), ".steps": steps, **floats}


def _mean_squares(rows: Floats) -> Floats:
    """In proportion to each row's, with a floor, so that a channel that was idle in calibration still has a place."""
    squares = np.einsum("ij,ij->i", rows, rows)
    return np.asarray(squares + np.float32(0.01 * np.median(squares) or squares.mean() or 1))


def _round(weights: Floats, inputs: Floats, int4: bool) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Return the levels, padded to whole groups, and the steps. Each weight is replaced by its error."""
    (width, outputs), groups = weights.shape, -(-len(weights) // GROUP)
    levels, steps = np.zeros((groups * GROUP, outputs), np.int8), np.ones((groups, outputs), np.int8)
    span = GROUP * -(-groups // -(-width // _SPANS[int4]))
    for first in range(0, width, span):
        upper = _upper_cholesky(inputs[:, first : first + span])
        for start in range(0, len(upper), GROUP):
            end = min(start + GROUP, len(upper))
            group, pivots = slice(first + start, first + end), upper.diagonal()[start:end].astype(np.float32)
            earlier, within = np.hsplit(upper[:end, start:end].T.astype(np.float32) / pivots[:, None], [start])
            correction = np.linalg.inv(within) @ earlier
            for column in range(0, outputs, _OUTPUTS_AT_ONCE):
                some = slice(column, column + _OUTPUTS_AT_ONCE)
                wanted = weights[group, some] + correction @ weights[first : first + start, some]
                if int4:
                    chosen, step = _best_steps(wanted, within, pivots)
                    steps[group.start // GROUP, some], levels[group, some] = step, chosen
                    chosen *= step
                else:
                    levels[group, some] = chosen = _in_turn(wanted, within, -_LARGEST_WEIGHT, _LARGEST_WEIGHT)
                weights[group, some] -= chosen
    return levels, steps


def _upper_cholesky(inputs: Floats) -> NDArray[np.float64]:
    """The upper triangular U for which U U' is the inputs' second moment. An error e in the weights costs |U'e|²."""
    backwards = np.ascontiguousarray(inputs[:, ::-1])
    moments = (backwards.T @ backwards).astype(np.float64)
    moments[np.diag_indices_from(moments)] += _DAMPING * moments.diagonal().mean() or 1
    return np.asarray(np.linalg.cholesky(moments)[::-1, ::-1])


def _best_steps(wanted: Floats, feedback: Floats, pivots: Floats) -> tuple[Floats, Floats]:
    """A group's levels and steps. A step's sign gives the largest weight a negative level, since those go further."""
    high, low = wanted.max(axis=0), wanted.min(axis=0)
    peaks = np.where(high > -low, high, low)
    best, steps, least = np.zeros_like(wanted), np.ones_like(peaks), np.full_like(peaks, np.inf)
    for level in _PEAK_LEVELS:
        step = np.copysign(np.rint(np.abs(peaks) / level).clip(1, _LARGEST_STEP), -peaks)
        errors = wanted / step
        levels = _in_turn(errors, feedback, _LEAST_LEVEL, _MOST_LEVEL)
        missed = (feedback * pivots[:, None]) @ errors
        cost = np.einsum("ij,ij->j", missed, missed) * step * step
        levels -= best  # Arithmetic is several times faster here than a copy under a mask.
        levels *= (cost < least).astype(np.float32)
        best += levels
        steps, least = np.where(cost < least, step, steps), np.minimum(cost, least)
    return best, steps


def _in_turn(wanted: Floats, feedback: Floats, least: int, most: int) -> Floats:
    """Round each row, with its share of the errors of the rows before it. `wanted` is left holding the errors."""
    levels = np.empty_like(wanted)
    for index, row in enumerate(levels):
        np.dot(feedback[index, : index + 1], wanted[: index + 1], out=row)
        np.minimum(np.maximum(np.rint(row, out=row), least, out=row), most, out=row)
        wanted[index] -= row
    return levels
