"""How far apart two tokens' logits are, found from outside the server.

Where the server gives log probabilities, the gap is their difference. Elsewhere it is sampled: at temperature T,
two tokens are drawn in the ratio exp(gap / T), so counting draws measures the gap.
"""

import math
from collections.abc import Callable, Mapping, Sequence

# Merely reusing a KV cache is reported to move a logit by up to about 0.16, and a gap involves two logits.
NEAR_TIE = 0.5

_DRAWS = 200
_COLD, _HOT = 0.2, 2.5
_TOP_K = 20

Draw = Callable[[int, float, int], Sequence[int | None]]  # (draws, temperature, top-k) -> tokens


def gap_between(logprobs: Mapping[int, float], first: int, second: int) -> tuple[float | None, bool]:
    """Return what `logit_gap` does, computed from the log probabilities of the likeliest tokens."""
    if first not in logprobs or second not in logprobs:
        return None, False
    lower = min(logprobs[first], logprobs[second])
    return abs(logprobs[first] - logprobs[second]), max(logprobs.values()) - lower <= NEAR_TIE


def logit_gap(draw: Draw, first: int | None, second: int | None) -> tuple[float | None, bool]:
    """Return the gap and whether the tokens are in a near-tie for first place. A token too rare to count gives None."""
    for temperature in (_COLD, _HOT):
        tokens = draw(_DRAWS, temperature, _TOP_K)
        rarer, commoner = sorted((tokens.count(first), tokens.count(second)))
        if rarer >= 2:
            gap = temperature * math.log(commoner / rarer)
            return gap, temperature == _COLD and gap <= NEAR_TIE
    return None, False
