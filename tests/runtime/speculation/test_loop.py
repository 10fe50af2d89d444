"""Speculation changes the speed and nothing else."""

from contextlib import aclosing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import InvalidRequest, ServerError, UnsupportedOption
from specserve.runtime.engine.session import LocalEngine, LocalSession
from specserve.runtime.speculation.interfaces import Verdict
from support.scripted import (
    ScriptedRunner,
    Stack,
    chaotic,
    contrary,
    greedy_oracle,
    reciting,
    request,
)

LENGTHS = [None, 0, 1, 2, 5, 8]
DRAFTS = {
    "perfect": lambda rule: ScriptedRunner(rule),
    "close": lambda rule: ScriptedRunner(lambda context: rule(context) + 0.4 * chaotic(99)(context)),
    "random": lambda rule: ScriptedRunner(chaotic(99)),
    "always wrong": lambda rule: ScriptedRunner(contrary(rule)),
    "short context": lambda rule: ScriptedRunner(rule, max_seq_len=16),
    "narrower vocabulary": lambda rule: ScriptedRunner(lambda context: rule(context)[:8], vocab_size=8),
    "wider vocabulary": lambda rule: ScriptedRunner(chaotic(99, 20), vocab_size=20),
    "none": lambda rule: None,
}
tokens = st.integers(0, 11)


@st.composite
def requests(draw, **fixed):
    max_tokens = draw(st.integers(1, 30))
    options = {
        "max_tokens": max_tokens,
        "min_tokens": draw(st.integers(0, max_tokens)),
        "repetition_penalty": draw(st.sampled_from([1.0, 1.0, 1.5])),
        "presence_penalty": draw(st.sampled_from([0.0, 0.0, -0.5, 1.0])),
        "frequency_penalty": draw(st.sampled_from([0.0, 0.0, 0.7])),
        **fixed,
    }
    return draw(st.lists(tokens, min_size=1, max_size=40)), draw(st.sets(tokens, max_size=2)), options


@pytest.mark.parametrize("draft", DRAFTS)
@given(seed=st.integers(0, 50), case=requests(), length=st.sampled_from(LENGTHS))
def test_greedy_output_is_the_targets_own(draft, seed, case, length):
    (prompt, end_ids, options), rule = case, chaotic(seed)
    asked = request(prompt, end_ids, draft_tokens=length, **options)
    target = ScriptedRunner(rule, max_seq_len=len(prompt) + options["max_tokens"])
    assert Stack(target, DRAFTS[draft](rule)).run(asked)[:2] == greedy_oracle(rule, asked)


@pytest.mark.parametrize("draft", ["perfect", "close", "always wrong", "narrower vocabulary", "none"])
@given(seed=st.integers(0, 2**64 - 1), case=requests(temperature=0.9, top_k=9, top_p=0.9), k=st.sampled_from(LENGTHS))
def test_a_seed_gives_the_same_text_at_every_draft_length(draft, seed, case, k):
    (prompt, end_ids, options), rule = case, chaotic(1)
    plain, speculative = (
        Stack(ScriptedRunner(rule), DRAFTS[draft](rule)).run(request(prompt, end_ids, seed=seed, **options, **n))
        for n in ({"draft_tokens": 0}, {"draft_tokens": k})
    )
    assert speculative[:2] == plain[:2]


@pytest.mark.parametrize("slots", [1, 3, 16])
def test_sixteen_interleaved_requests_match_their_solo_runs(slots):
    rule, random = chaotic(3), np.random.default_rng(0)
    shared = random.integers(0, 12, 90).tolist()
    asked = [
        request(shared[: 6 * i] + random.integers(0, 12, 1 + i).tolist(), max_tokens=20, draft_tokens=LENGTHS[i % 6])
        for i in range(16)
    ]
    target = ScriptedRunner(rule, slots=slots)
    loop = Stack(target, ScriptedRunner(DRAFTS["close"](rule).rule, slots=slots))

    assert loop.run_together(asked) == [greedy_oracle(rule, one)[0] for one in asked]
    assert max(map(len, target.passes)) >= min(slots, 3)


@pytest.mark.parametrize("end", [9, 10, 11])
@pytest.mark.parametrize("position", range(6))
def test_nothing_follows_an_end_token_accepted_inside_a_block(end, position):
    script = [1, 2, 3, 4, 5, 6]
    script.insert(position, end)
    rule = reciting(script, 1, 12)
    loop = Stack(ScriptedRunner(rule), ScriptedRunner(rule))
    assert loop.run(request([0], {9, 10, 11}, draft_tokens=8))[:2] == (script[:position], "stop")


def test_a_frequency_penalty_breaks_a_repeating_model_at_any_draft_length():
    def rule(context):
        return [5.0, 2.0, 0.5]

    outputs = {
        tuple(loop.run(request([2], max_tokens=5, frequency_penalty=2, draft_tokens=length))[0])
        for length in LENGTHS
        for loop in [Stack(ScriptedRunner(rule, 3), ScriptedRunner(rule, 3))]
    }
    assert outputs == {(0, 0, 1, 0, 1)}


def test_rounds_are_counted_and_the_cache_is_reused_between_them():
    target, draft = ScriptedRunner(chaotic(0)), ScriptedRunner(chaotic(0))
    _, _, chunks = Stack(target, draft).run(request([1] * 10, max_tokens=14, draft_tokens=4))
    assert [(len(c.tokens), c.round.drafted, c.round.accepted) for c in chunks[1:]] == [(5, 4, 4), (5, 4, 4), (3, 2, 2)]
    assert target.passes == [[10], [5], [5], [3]]
    assert draft.tokens_computed == 22


def test_without_speculation_the_draft_is_never_called():
    draft = ScriptedRunner(chaotic(0))
    _, _, chunks = Stack(ScriptedRunner(chaotic(0)), draft).run(request([1, 1, 1], max_tokens=9, draft_tokens=0))
    assert draft.passes == []
    assert [(len(chunk.tokens), chunk.round) for chunk in chunks] == [(1, None)] * 9


def test_a_prompt_too_long_for_the_draft_finishes_on_the_target_alone():
    rule, asked = chaotic(0), request(list(range(10)) * 2, max_tokens=44, draft_tokens=3)
    draft = ScriptedRunner(rule, max_seq_len=16)
    assert Stack(ScriptedRunner(rule, max_seq_len=64), draft).run(asked)[:2] == greedy_oracle(rule, asked)
    assert draft.passes == []


def test_a_draft_that_fails_does_not_fail_the_request():
    def breaks(context):
        return chaotic(0)(context) if len(context) < 8 else 1 / 0

    asked = request([1, 2], max_tokens=20, draft_tokens=3)
    loop = Stack(ScriptedRunner(chaotic(0)), ScriptedRunner(breaks))
    assert loop.run(asked)[:2] == greedy_oracle(chaotic(0), asked)


def test_a_target_that_fails_fails_only_the_request_and_frees_its_slot():
    loop = Stack(ScriptedRunner(lambda context: chaotic(0)(context) if context[0] else 1 / 0, slots=1))
    with pytest.raises(ZeroDivisionError):
        loop.run(request([0]))
    assert len(loop.run(request([1], max_tokens=3))[0]) == 3


def test_a_target_that_returns_nothing_is_an_error_and_not_an_endless_loop(monkeypatch):
    async def nothing(self, tokens, proposal):
        return Verdict([])

    monkeypatch.setattr(LocalSession, "verify", nothing)
    with pytest.raises(ServerError, match="no token"):
        Stack(ScriptedRunner(chaotic(0)), ScriptedRunner(chaotic(0))).run(request([1], draft_tokens=2))


def test_requests_that_the_engines_cannot_take_are_refused():
    loop = Stack(ScriptedRunner(chaotic(0)), max_draft_tokens=4)
    with pytest.raises(UnsupportedOption, match=r"draft_tokens is 1000.*at most 4"):
        loop.run(request([1], draft_tokens=1000))
    with pytest.raises(UnsupportedOption, match="no draft model"):
        Stack(ScriptedRunner(chaotic(0)), prompt_lookup=False).run(request([1], draft_tokens=1))
    with pytest.raises(InvalidRequest, match="token 12"):
        loop.run(request([12]))


def test_where_a_seed_depends_on_the_draft_length_a_seeded_request_keeps_one_length():
    class RoundSeededEngine(LocalEngine):
        seed_fixes_text = False

    loop = Stack(ScriptedRunner(chaotic(0)), ScriptedRunner(chaotic(5)), engine=RoundSeededEngine)
    _, _, chunks = loop.run(request([1], max_tokens=40, temperature=1, seed=7))
    assert {chunk.round.drafted for chunk in chunks[1:-4]} == {4}


@pytest.mark.parametrize("draft_tokens", [None, 3])
@pytest.mark.parametrize("prompt", [[1], [1, 2, 3] * 100])
def test_the_first_token_takes_the_same_passes_as_without_a_draft(prompt, draft_tokens):
    async def until_the_first_token(length):
        async with aclosing(stack.loop.generate(request(prompt, max_tokens=50, draft_tokens=length))) as chunks:
            return (await anext(chunks)).tokens, list(target.passes), list(draft.passes)

    found = []
    for length in (0, draft_tokens):
        target, draft = (ScriptedRunner(chaotic(0), max_seq_len=999) for _ in "td")
        stack = Stack(target, draft)
        found += stack.scheduler.complete(until_the_first_token(length))
    assert found[0] == found[1]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3}, {"min_tokens": 20}])
def test_a_draft_that_reads_only_the_ends_of_a_prompt_still_draws_what_the_target_draws(options):
    def by_last_token(tokens):
        return chaotic(0)(tokens[-1:])

    target, draft = (ScriptedRunner(by_last_token, max_seq_len=999) for _ in "td")
    draft.draft_context, prompt = 100, [1, 2, 3, 4, 5] * 100
    stack, options = Stack(target, draft), {"max_tokens": 41, "end_ids": [2] * ("min_tokens" in options), **options}
    tokens, _, chunks = stack.run(request(prompt, draft_tokens=3, **options))
    assert 100 < draft.tokens_computed <= 100 + 2 * 41
    assert len(tokens) >= 20
    assert all(chunk.round.accepted == chunk.round.drafted for chunk in chunks[:-1] if chunk.round)
    assert tokens == stack.run(request(prompt, draft_tokens=0, **options))[0]
