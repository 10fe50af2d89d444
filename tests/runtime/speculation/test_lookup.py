"""Prompt lookup's index."""

import numpy as np

from specserve.runtime.speculation.drafters.lookup import SuffixLookup

SYSTEM = np.random.default_rng(0).integers(0, 12, 500).tolist()


def test_lookup_follows_the_longest_match_and_repeats_a_pattern():
    assert SuffixLookup().propose([1, 2, 3], 4) == ([], 0)
    assert SuffixLookup().propose([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 2) == ([4, 9], 3)
    assert SuffixLookup().propose([7, 1, 2, 1, 2], 5) == ([1, 2, 1, 2, 1], 2)


def test_lookup_reads_only_the_new_tokens():
    class Watched(list):
        def __getitem__(self, index):
            reads.append(super().__getitem__(index))
            return reads[-1]

    lookup, tokens, reads = SuffixLookup(), Watched(SYSTEM), []
    lookup.propose(tokens, 4)
    tokens += SYSTEM[100:110]
    assert lookup.propose(tokens, 4)[0] == SYSTEM[110:114]
    assert reads[1:] == [SYSTEM[100:110]]
