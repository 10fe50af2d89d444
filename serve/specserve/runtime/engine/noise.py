"""Sampling noise that is a pure function of the seed, the position and the token id.

It comes from Philox4x64-10, a counter-based generator that GPU kernels have too (`tl.philox` in OpenAI's Triton,
given 64-bit counters). So a device can draw the same bits as the host, for any token and in any order:

    key = (seed, 0)
    counter = (token // 8 + 1, position, 0, 0)
    bits = the 32-bit word number token % 8 of the output, with the low half of each 64-bit word first
    noise = -log(-log(1 - u)), where u = (bits + 0.5) / 2**32, kept below 1 in float32
"""

import functools

import numpy as np
from numpy.typing import NDArray

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
# The largest noise comes from the smallest u, where 1 - u loses its digits. Only there is the slow log1p used.
_SMALL = 2**-7


def random_bits(seed: int, position: int, size: int) -> NDArray[np.uint32]:
    """The bits for tokens 0 to `size` - 1."""
    # numpy adds 1 to the counter before it makes each block.
    words = np.random.Philox(key=int(seed), counter=int(position) << 64).random_raw(-(-size // 2))
    return words.astype("<u8", copy=False).view("<u4")[:size]


@functools.lru_cache(maxsize=16)  # All of a tree's nodes at one position, in the draft and the target, share it.
def gumbel_noise(seed: int, position: int, size: int) -> NDArray[np.float32]:
    """Standard Gumbel noise for tokens 0 to `size` - 1. It works in place, because new arrays are slow to get."""
    noise = random_bits(seed, position, size).astype(np.float32)
    noise += 0.5
    noise *= 2**-32
    small = np.flatnonzero(noise < _SMALL)
    precise = np.log1p(-noise[small])
    np.subtract(1, np.minimum(noise, _BELOW_ONE, out=noise), out=noise)
    np.log(noise, out=noise)
    noise[small] = precise
    np.log(np.negative(noise, out=noise), out=noise)
    np.negative(noise, out=noise).flags.writeable = False
    return noise
