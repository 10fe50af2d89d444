"""The scheduler, with no event loop: shared passes, prefill chunks, cancelling and cached prefixes."""

import inspect

import numpy as np
import pytest

from support.scripted import ScriptedRunner, Stack, chaotic, greedy_oracle, request

SYSTEM = np.random.default_rng(0).integers(0, 12, 500).tolist()


def test_running_requests_share_each_pass_of_both_models():
    target, draft = (ScriptedRunner(chaotic(0), slots=8) for _ in "td")
    loop = Stack(target, draft)

    loop.run_together(request([n], max_tokens=13, draft_tokens=3) for n in range(8))
    assert target.passes == [[1] * 8] + [[4] * 8] * 3
    assert [len(rows) for rows in draft.passes] == [8] * 9


def test_a_step_mixes_decode_rows_with_a_prefill_chunk():
    target = ScriptedRunner(chaotic(0), max_seq_len=999)
    asked = [request(prompt, max_tokens=12, draft_tokens=0) for prompt in ([1], [2], SYSTEM)]
    assert Stack(target).run_together(asked) == [greedy_oracle(chaotic(0), one)[0] for one in asked]
    assert target.passes[:9] == [[1, 1, 64]] * 7 + [[1, 1, 52], [1, 1, 1]]


def test_a_round_carries_one_prefill_chunk_whether_it_is_the_drafts_or_the_targets():
    target, draft = (ScriptedRunner(chaotic(0), max_seq_len=999) for _ in "td")
    Stack(target, draft).run_together(request(prompt, max_tokens=30, draft_tokens=2) for prompt in ([1], SYSTEM[:150]))
    assert [sorted(rows) for rows in target.passes[:6]] == [[1, 64], [3, 64], [3, 22], [3], [3], [3, 3]]
    assert [sorted(rows) for rows in draft.passes[4:10]] == [[2, 64], [1], [2, 64], [1], [2, 23], [1, 1]]


def test_requests_beyond_the_slots_wait_their_turn_and_a_step_says_when_there_is_no_work():
    stack = Stack(target := ScriptedRunner(chaotic(0), slots=2))
    results = [stack.scheduler.add(stack.chunks(request([n], max_tokens=2, draft_tokens=0))) for n in range(3)]
    done = [[result.done() for result in results] for _ in iter(stack.scheduler.step, False)]
    assert done == [[False] * 3, [True, True, False], [True, True, False], [True] * 3]
    assert target.passes == [[1, 1], [1, 1], [1], [1]]


@pytest.mark.parametrize("culprit", ["prefill", "decode"])
def test_when_a_mixed_batch_fails_only_the_part_at_fault_is_lost(culprit):
    class Fussy(ScriptedRunner):
        def forward(self, segments):
            if any((len(segment.tokens) > 1) == (culprit == "prefill") for segment in segments):
                raise MemoryError
            return super().forward(segments)

    stack = Stack(Fussy(chaotic(0), max_seq_len=999))
    asked = {"decode": request([1], max_tokens=9, draft_tokens=0), "prefill": request(SYSTEM, max_tokens=1)}
    results = {name: stack.scheduler.add(stack.chunks(one)) for name, one in asked.items()}
    stack.scheduler.complete()
    assert [name for name, result in results.items() if result.exception()] == [culprit]


def test_a_waiting_request_that_is_cancelled_is_let_go_at_once():
    stack = Stack(ScriptedRunner(chaotic(0), slots=1))
    stack.scheduler.add(stack.chunks(request([1], max_tokens=2, draft_tokens=0)))
    waiting = stack.scheduler.add(coroutine := stack.chunks(request([2])))
    stack.scheduler.step()
    waiting.cancel()
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED
    assert [stack.scheduler.step() for _ in range(2)] == [True, False]


@pytest.mark.parametrize("steps", range(14))
def test_cancelling_after_any_step_leaves_the_kv_cache_sound(steps):
    rule, prompt = chaotic(0), list(range(12)) * 30
    stack = Stack(*(ScriptedRunner(rule, max_seq_len=999, slots=1) for _ in "td"))
    doomed = stack.scheduler.add(stack.chunks(request(prompt, max_tokens=500, draft_tokens=3)))
    for _ in range(steps):
        assert stack.scheduler.step()
    assert doomed.cancel()
    asked = request(prompt, max_tokens=12, draft_tokens=3)
    assert stack.run(asked)[:2] == greedy_oracle(rule, asked)


def test_scoring_a_prompt_takes_its_turn_as_prefill_does():
    target = ScriptedRunner(chaotic(0), slots=8)
    scored = [request([n] * 200, max_tokens=1, draft_tokens=0, prompt_logprobs=0) for n in range(7)]
    results = Stack(target).chunks_together([request([1], max_tokens=60, draft_tokens=0), *scored])
    assert [sum(len(chunk.prompt_logprobs) for chunk in chunks) for chunks in results[1:]] == [199] * 7
    assert [sum(rows > 1 for rows in each) for each in target.passes[:29]] == [1] * 28 + [0]
    assert max(map(sum, target.passes)) == 1 + 64


def test_a_short_prompt_does_not_wait_behind_a_long_one():
    target = ScriptedRunner(chaotic(0), max_seq_len=999)
    loop = Stack(target)

    loop.run_together(request(prompt, max_tokens=1) for prompt in (SYSTEM, [1] * 40))
    assert target.passes == [[40], [256], [244]]


def test_a_system_prompt_and_earlier_turns_are_not_computed_again():
    target = ScriptedRunner(chaotic(0), max_seq_len=999)
    loop = Stack(target)

    def read_for(prompt, **options):
        asked, before = request(prompt, max_tokens=5, draft_tokens=0, **options), target.tokens_computed
        answer = loop.run(asked)[0]
        assert answer == greedy_oracle(chaotic(0), asked)[0]
        return answer, target.tokens_computed - before - 4

    first, cold = read_for([*SYSTEM, 1, 1])
    assert read_for([3, 3, 3])[1] == 3  # another conversation in between
    assert (cold, read_for([*SYSTEM, 1, 1, *first, 7])[1]) == (502, 2)
    assert read_for([*SYSTEM, 2, 2])[1] == 2
    assert read_for([*SYSTEM, 2, 2], reuse_prefix=False)[1] == 502


@pytest.mark.parametrize("most", [2, 5, 12])
def test_no_pass_exceeds_max_num_tokens_and_the_answers_are_the_same(most):
    target, draft = (ScriptedRunner(chaotic(0), slots=4, max_seq_len=999) for _ in "td")
    loop = Stack(target, draft, max_num_tokens=most)
    asked = [request(prompt, max_tokens=12, draft_tokens=4) for prompt in ([1], [2, 3], SYSTEM[:30], SYSTEM[:99])]

    assert loop.run_together(asked) == [greedy_oracle(chaotic(0), one)[0] for one in asked]
    assert max(sum(rows) for rows in target.passes + draft.passes) == most


@pytest.mark.parametrize(("first", "second", "shared"), [("a", "a", 1), ("a", "b", 0), ("a", None, 0), (None, "b", 0)])
@pytest.mark.parametrize("first_has_ended", [False, True])
def test_both_models_reuse_a_prefix_only_under_its_own_salt(first, second, shared, first_has_ended):
    target, draft = (ScriptedRunner(chaotic(0), max_seq_len=999) for _ in "td")
    stack, prompt = Stack(target, draft), SYSTEM[:49]
    earlier = stack.scheduler.add(stack.chunks(request(prompt, max_tokens=40, draft_tokens=1, cache_salt=first)))
    while not (earlier.done() if first_has_ended else draft.passes):
        stack.scheduler.step()
    del target.passes[:], draft.passes[:]
    asked = request(prompt, max_tokens=4, draft_tokens=1, cache_salt=second)
    tokens, _, chunks = stack.run(asked)
    assert (tokens, chunks[0].cached_tokens) == (greedy_oracle(chaotic(0), asked)[0], 48 * shared)
    assert [max(map(max, runner.passes)) < 49 for runner in (target, draft)] == [shared] * 2
