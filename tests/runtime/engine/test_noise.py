"""The sampling noise is what its docstring says, so that a device's kernel can be written from that."""

import math

import numpy as np
import pytest
from scipy.stats import kstest

from specserve.runtime.engine.sampling import gumbel_noise

WORD = 2**64


def philox(counter, key):
    """Philox4x64-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(0xD2E7470EE14C6C93 * a, WORD), divmod(0xCA5A826395121157 * c, WORD)
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = (first + 0x9E3779B97F4A7C15) % WORD, (second + 0xBB67AE8584CAA73B) % WORD
    return a, b, c, d


def one_noise(seed, position, token):
    word = philox((token // 8 + 1, position, 0, 0), (seed, 0))[token % 8 // 2]
    bits = word >> 32 if token % 2 else word % 2**32
    return -math.log(-math.log1p(-(bits + 0.5) / 2**32))


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (7, 3), (2**64 - 1, 131_071)])
def test_each_tokens_noise_can_be_computed_on_its_own(seed, position):
    noise = gumbel_noise(seed, position, 128_257)
    for token in [*range(20), int(noise.argmax()), 128_256]:
        assert noise[token] == pytest.approx(one_noise(seed, position, token), abs=1e-4)


def test_noise_for_a_token_does_not_depend_on_the_vocabularys_width():
    assert np.array_equal(gumbel_noise(7, 3, 1001), gumbel_noise(7, 3, 5000)[:1001])


def test_it_is_gumbel_across_tokens_positions_and_seeds():
    positions, seeds = [gumbel_noise(5, n, 1)[0] for n in range(2000)], [gumbel_noise(n, 5, 1)[0] for n in range(2000)]
    for noise in (gumbel_noise(1, 1, 100_000), positions, seeds):
        assert kstest(noise, "gumbel_r").pvalue > 1e-3
