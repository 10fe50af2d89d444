"""The in-process engine under load: shared passes, chunked prompts and cached prefixes."""

import asyncio

import numpy as np
import pytest

from specserve.runtime.local.slots import SlotPool
from specserve.runtime.lookup import SuffixLookup
from support.scripted import ScriptedModel, chaotic, greedy_oracle, make_loop, request, run, tokens_of

SYSTEM = np.random.default_rng(0).integers(0, 12, 500).tolist()


def test_running_requests_share_each_pass_of_both_models():
    target, draft = (ScriptedModel(chaotic(0), slots=8) for _ in "td")
    loop = make_loop(target, draft)

    async def together():
        await asyncio.gather(*(tokens_of(loop, request([n], max_tokens=12, draft_tokens=3)) for n in range(8)))

    asyncio.run(together())
    assert target.passes == [[4] * 8] * 3
    assert [len(rows) for rows in draft.passes] == [8] * 9


def test_a_running_stream_keeps_moving_while_a_long_prompt_is_read():
    target = ScriptedModel(chaotic(0), max_seq_len=999)
    loop = make_loop(target)

    async def together():
        asked = request([1], max_tokens=40, draft_tokens=0), request(SYSTEM, max_tokens=1, draft_tokens=0)
        await asyncio.gather(*(tokens_of(loop, one) for one in asked))

    asyncio.run(together())
    assert target.passes[:14] == [[64], [1]] * 7


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    target = ScriptedModel(chaotic(0), max_seq_len=999)
    loop = make_loop(target)

    async def together():
        await asyncio.gather(*(tokens_of(loop, request(prompt, max_tokens=1)) for prompt in (SYSTEM, [1] * 40)))

    asyncio.run(together())
    assert target.passes == [[40], [256], [244]]


def test_a_system_prompt_and_earlier_turns_are_not_computed_again():
    target = ScriptedModel(chaotic(0), max_seq_len=999)
    loop = make_loop(target)

    def read_for(prompt, **options):
        asked, before = request(prompt, max_tokens=5, draft_tokens=0, **options), target.tokens_read
        answer = run(loop, asked)[0]
        assert answer == greedy_oracle(chaotic(0), asked)[0]
        return answer, target.tokens_read - before - 4

    first, cold = read_for([*SYSTEM, 1, 1])
    assert read_for([3, 3, 3])[1] == 3  # another conversation in between
    assert (cold, read_for([*SYSTEM, 1, 1, *first, 7])[1]) == (502, 2)
    assert read_for([*SYSTEM, 2, 2])[1] == 2
    assert read_for([*SYSTEM, 2, 2], reuse_prefix=False)[1] == 502


def test_a_prefix_is_copied_from_a_running_request_and_idle_memory_is_bounded():
    model = ScriptedModel(chaotic(0))
    pool = SlotPool(model, idle_bytes=700)
    first = pool.acquire(SYSTEM)
    first.tokens, first.touched, model.cache[first.index] = list(SYSTEM), 500, list(SYSTEM)
    second = pool.acquire([*SYSTEM[:300], 12])
    assert second is not first
    assert second.tokens == model.cache[second.index] == SYSTEM[:300]
    pool.release(first)
    pool.release(second)
    assert (first.touched, model.cache[first.index], second.touched) == (0, [], 300)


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


@pytest.mark.parametrize("most", [2, 5, 12])
def test_no_pass_exceeds_max_num_tokens_and_the_answers_are_the_same(most):
    target, draft = (ScriptedModel(chaotic(0), slots=4, max_seq_len=999) for _ in "td")
    loop = make_loop(target, draft, max_num_tokens=most)
    asked = [request(prompt, max_tokens=12, draft_tokens=4) for prompt in ([1], [2, 3], SYSTEM[:30], SYSTEM[:99])]

    async def together():
        return await asyncio.gather(*(tokens_of(loop, one) for one in asked))

    assert asyncio.run(together()) == [greedy_oracle(chaotic(0), one)[0] for one in asked]
    assert max(sum(rows) for rows in target.passes + draft.passes) == most
