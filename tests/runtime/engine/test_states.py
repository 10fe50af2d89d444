"""Where a recurrent model's state is saved, and who may resume from it."""

import numpy as np
import pytest

from specserve.runtime.speculation.policy import DraftPlan
from support.scripted import ScriptedRecurrent, Stack, chaotic, greedy_oracle, request

RULE = chaotic(0)
TEXT = np.random.default_rng(0).integers(0, 12, 900).tolist()


def recurrent(**keys):
    return ScriptedRecurrent(RULE, max_seq_len=999, **keys)


def ask(stack, prompt, max_tokens=1, **options):
    """The answer, which must be the right one, and how many of the prompt's tokens were not computed."""
    asked = request(prompt, max_tokens=max_tokens, **options)
    tokens, _, chunks = stack.run(asked)
    assert tokens == greedy_oracle(RULE, asked)[0]
    return tokens, chunks[0].cached_tokens


@pytest.mark.parametrize("branches", [1, 99])
def test_the_next_turn_resumes_from_the_end_of_the_answer(branches):
    stack = Stack(recurrent(max_branches=branches), recurrent(max_branches=branches))
    answer, _ = ask(stack, TEXT[:100], 60)
    assert 160 - 10 <= ask(stack, [*TEXT[:100], *answer, 1, 2, 3], 20)[1] < 160
    assert not stack.fallbacks


@pytest.mark.parametrize("changed", [0, 5])
def test_a_turn_that_the_template_rewrites_resumes_from_just_before_it(changed):
    stack = Stack(recurrent())
    ask(stack, TEXT[:300], 60)
    assert ask(stack, [*TEXT[: 300 - changed], *TEXT[500 : 500 + 8 * changed]])[1] == 284


def test_a_shared_system_prompt_is_saved_once_two_requests_have_shown_where_it_ends():
    stack = Stack(recurrent())
    assert [ask(stack, [*TEXT[:301], n, *TEXT[400:500]])[1] for n in range(4)] == [0, 0, 301, 301]


def test_choices_that_arrive_together_prefill_their_prompt_once():
    stack = Stack(recurrent(slots=8))
    results = stack.chunks_together([request(TEXT[:600], max_tokens=1) for _ in range(8)])
    assert sorted(chunks[0].cached_tokens for chunks in results) == [0] + [584] * 7


def test_a_state_is_found_only_under_its_own_salt_and_the_oldest_makes_room():
    stack = Stack(recurrent(slots=1, pages=999))
    assert [ask(stack, TEXT[:60], cache_salt=salt)[1] for salt in "abacdab"] == [0, 0, 44, 0, 0, 44, 0]


def test_the_state_of_a_failed_pass_is_never_saved():
    runner = recurrent()
    stack = Stack(runner)
    runner.rule = lambda context: RULE(context) if len(context) < 190 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        stack.run(request(TEXT[:100], max_tokens=100, draft_tokens=0))
    assert list(map(len, runner.saved.values())) == [84]


@pytest.mark.parametrize(("changed", "computed"), [(4, 4), (10, 16)])
def test_a_draft_takes_back_its_unsettled_tokens_for_nothing_and_others_from_a_saved_state(changed, computed):
    stack = Stack(recurrent(), draft := recurrent())
    session, later = (
        stack.draft.open(request(TEXT[:100])),
        [*TEXT[: 100 - changed], *[11 - TEXT[100 - changed]] * changed],
    )
    session.unsettled = 4
    stack.scheduler.complete(session.draft(TEXT[:100], DraftPlan(3)))
    draft.passes.clear()
    (found,) = stack.scheduler.complete(session.draft(later, DraftPlan(1)))
    assert found.tokens == [RULE(later).argmax()]
    assert draft.tokens_computed == computed
