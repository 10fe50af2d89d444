"""The block manager: alone under any order of calls, and under the scheduler when pages are short."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specserve.runtime.api.errors import ServerError
from specserve.runtime.api.tokens import matching_prefix
from specserve.runtime.engine.blocks import BlockManager, CacheUsage
from specserve.runtime.engine.runner import Segment
from specserve.runtime.engine.scheduler import Scheduler
from support.scripted import ScriptedRecurrent, ScriptedRunner, Stack, chaotic, greedy_oracle, joined, request

RULE = chaotic(0)
TEXT = np.random.default_rng(0).integers(0, 12, 900).tolist()


def audit(blocks):
    """Every page is in exactly one state, and is counted once for each table that lists it."""
    listed = Counter(page for slot in blocks._slots for page in slot.pages)
    assert blocks._users == listed
    assert sorted([*listed, *blocks._idle, *blocks._freed]) == list(range(blocks._touched))
    assert blocks._touched <= blocks.capacity
    assert blocks._runner.shares_pages or set(listed.values()) <= {1}
    reachable = [blocks._tree.root]
    for node in reachable:
        assert node.keys == sorted(node.children)
        reachable += node.children.values()
    assert sorted(node.page for node in reachable[1:]) == sorted(blocks._tree.nodes)
    assert set(blocks._idle) == set(blocks._tree.nodes) - set(listed)


def asking(tokens, **options):
    return request(tokens, max_tokens=1, draft_tokens=0, **options)


def cached(stack, tokens, **options):
    return stack.run(asking(tokens, **options))[2][0].cached_tokens


@pytest.fixture
def preemptions(monkeypatch):
    seen, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: seen.append(1) or preempt(self))
    return seen


@pytest.mark.parametrize("shares_pages", [True, False])
@pytest.mark.parametrize("pages", [3, 7, 12, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_no_page_is_lost_or_shared_wrongly_under_any_order_of_calls(seed, pages, shares_pages):
    """The scripted runner stores each entry's whole context, so reading a slot back shows any stray write."""
    random, runner = np.random.default_rng(seed), ScriptedRunner(lambda _: [0], pages=pages)
    runner.shares_pages = shares_pages
    blocks, slots, written, reused = BlockManager(runner), [], {"a": [[]], "b": [[]]}, 0
    for _ in range(1500):
        action = random.choice(["open", "reuse", "write", "write", "roll back", "publish", "close"])
        if not slots or (action == "open" and len(slots) < runner.slots):
            slots.append((blocks.open(request([1], cache_salt=(salt := str(random.choice(["a", "b"]))))), salt))
        slot, salt = slots[index := random.integers(len(slots))]
        more = (random.random(random.integers(1, 12)) < 0.15).astype(int).tolist()  # Prefixes are often alike.
        if action == "reuse" and (gained := blocks.reuse(slot, [*slot.tokens, *more])):
            reused += gained
            assert max(matching_prefix(slot.tokens, each) for each in written[salt]) == len(slot.tokens)
        elif action == "write" and blocks.allocate(slot, start := len(slot.tokens), start + len(more)):
            runner.forward([Segment(slot.index, start, more, 1, pages=slot.pages)])
            slot.tokens += more[: random.integers(len(more) + 1)]  # The rest is a rejected draft.
            written[salt].append(list(slot.tokens))
        elif action == "roll back":
            del slot.tokens[random.integers(len(slot.tokens) + 1) :]
        elif action == "publish":
            blocks.publish(slot)
        elif action == "close":
            blocks.close(slots.pop(index)[0])
        audit(blocks)
        for each, _ in slots:
            contexts = [tuple(each.tokens[: end + 1]) for end in range(len(each.tokens))]
            assert runner.read(each.pages, len(each.tokens)) == contexts
    assert reused > 20


@st.composite
def arrivals(draw):
    """A request, the step at which it arrives, and perhaps how many steps later it is cancelled."""
    prompt = TEXT[: draw(st.sampled_from([0, 8, 23, 40, 55]))] + draw(
        st.lists(st.integers(0, 1), min_size=1, max_size=9)
    )
    options = draw(
        st.sampled_from([{}, {"temperature": 1, "seed": 3}, {"frequency_penalty": 1}, {"prompt_logprobs": 0}])
    )
    keys = {"cache_salt": draw(st.sampled_from([None, None, "b"])), "draft_tokens": draw(st.sampled_from([None, 0, 3]))}
    asked = request(prompt, max_tokens=draw(st.integers(1, 30)), **options, **keys)
    return (
        replace(asked, is_probe=draw(st.integers(0, 9)) == 9),
        draw(st.integers(0, 12)),
        draw(st.none() | st.integers(0, 20)),
    )


@pytest.mark.parametrize("kind", [ScriptedRunner, ScriptedRecurrent])
@settings(max_examples=120)
@given(st.lists(arrivals(), min_size=2, max_size=8), st.sampled_from([24, 30, 500]), st.booleans(), st.booleans())
def test_any_order_of_admission_sharing_preemption_and_cancelling_gives_each_its_own_answer(
    kind, plan, pages, shares, trees
):
    runners = [kind(RULE, pages=pages + 16 * trees, max_branches=99 if trees else 1) for _ in "td"]
    for runner in runners:
        runner.shares_pages = shares
    stack, results, step = Stack(*runners), {}, 0
    stack.target.cost.seconds = lambda rows: 1 + np.array(rows) / 100
    stack.draft.cost.seconds = lambda rows: np.full(len(rows), 0.02)
    while stack.scheduler.step() or step < 40:
        for index, (asked, arrival, patience) in enumerate(plan):
            if step == arrival:
                results[index] = stack.add(asked)
            if patience is not None and step == arrival + patience:
                results[index].cancel()
        step += 1
        audit(stack.target.blocks)
        audit(stack.draft.blocks)
    assert (stack.fallbacks, stack.target.blocks._slots, stack.draft.blocks._slots) == ([], set(), set())
    for index, (asked, _, patience) in enumerate(plan):
        if patience is None or not results[index].cancelled():
            alone = replace(asked, options=replace(asked.options, draft_tokens=0))
            tokens, _, chunks = Stack(ScriptedRunner(RULE)).run(alone)
            assert joined(found := results[index].result()) == tokens
            assert [each.prompt_logprobs for each in found if each.prompt_logprobs] == [
                each.prompt_logprobs for each in chunks if each.prompt_logprobs
            ]


@pytest.mark.parametrize("shares_pages", [True, False])
def test_more_chats_than_slots_keep_their_history_beside_short_requests(shares_pages):
    stack = Stack(ScriptedRunner(RULE, slots=2))
    stack.target.runner.shares_pages = shares_pages
    chats = [[*TEXT[:20], number, *TEXT[100:111]] for number in range(12)]
    assert [cached(stack, chat) for chat in chats] == [0] + [20] * 11
    for turn in range(2):
        for chat in chats:
            cached(stack, [turn, 5, 5])
            assert cached(stack, [*chat, 3, 4]) == len(chat)
            chat += [3, 4]


def test_a_full_cache_evicts_the_end_of_the_least_recently_used_chat():
    stack, (first, second, third) = Stack(ScriptedRunner(RULE, pages=25)), ([n] * 40 for n in range(3))
    assert [cached(stack, chat) for chat in (first, second, first, third)] == [0, 0, 39, 0]
    assert stack.target.blocks.usage() == CacheUsage(running=0, idle=100, capacity=100)
    assert cached(stack, second) == 20


@pytest.mark.parametrize("shares_pages", [True, False])
@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_requests_that_arrive_together_prefill_their_common_prompt_once(draft_tokens, shares_pages):
    runners = [ScriptedRunner(RULE, max_seq_len=999, slots=8) for _ in "td"]
    for runner in runners:
        runner.shares_pages = shares_pages
    asked = [request([*TEXT[:600], n], max_tokens=4, draft_tokens=draft_tokens) for n in range(8)]
    results = Stack(*runners).chunks_together(asked)
    assert list(map(joined, results)) == [greedy_oracle(RULE, each)[0] for each in asked]
    assert sorted(chunks[0].cached_tokens for chunks in results) == [0] + [600] * 7
    assert max(runner.tokens_computed for runner in runners) <= 600 + 8 * 4


def test_requests_that_arrive_together_under_other_salts_share_nothing():
    asked = [asking(TEXT[:200], cache_salt=salt) for salt in (None, "None", "a", "a")]
    assert [chunks[0].cached_tokens for chunks in Stack(ScriptedRunner(RULE)).chunks_together(asked)] == [0, 0, 0, 199]


def test_a_shared_page_counts_once_so_eight_run_where_two_copies_would_not_fit(preemptions):
    target = ScriptedRunner(RULE, slots=8, pages=80)
    Stack(target).run_together([request([*TEXT[:200], n], max_tokens=9, draft_tokens=0) for n in range(8)])
    assert (max(map(len, target.passes)), preemptions) == (8, [])


def test_a_long_prompt_waits_for_room_in_its_turn_and_a_cancelled_request_gives_its_room_back():
    stack, lengths = Stack(ScriptedRunner(RULE, pages=20)), (30, 20, 50, 2)
    asked = [request([n] * length, max_tokens=8, draft_tokens=0) for n, length in enumerate(lengths)]
    results = list(map(stack.add, asked))
    stack.scheduler.step()
    assert list(stack.scheduler._waiting) == results[2:]  # The short one would fit, but it came after the long one.
    results[0].cancel()
    stack.scheduler.step()
    assert not stack.scheduler._waiting
    stack.scheduler.complete()
    assert [joined(result.result()) for result in results[1:]] == [greedy_oracle(RULE, each)[0] for each in asked[1:]]


def test_the_last_to_arrive_is_preempted_and_resumes_under_its_own_salt(preemptions):
    stack, ended = Stack(ScriptedRunner(RULE, pages=30)), []
    asked = [request([n], max_tokens=70, draft_tokens=0, cache_salt="a") for n in range(2)]
    for number, result in enumerate(results := list(map(stack.add, asked))):
        result.add_done_callback(lambda _, number=number: ended.append(number))
    stack.scheduler.complete()
    assert [joined(result.result()) for result in results] == [greedy_oracle(RULE, each)[0] for each in asked]
    assert (ended, preemptions) == ([0, 1], [1])
    assert stack.target.runner.tokens_computed == 2 * 70 + 12  # Only its three evicted pages were computed again.
    assert [cached(stack, [1, *joined(results[1].result())], cache_salt=salt) for salt in ("a", None)] == [70, 0]


def test_a_prompt_that_is_preempted_while_it_is_scored_gets_each_log_probability_once(preemptions):
    scored, stack = asking(TEXT[:196], prompt_logprobs=0), Stack(ScriptedRunner(RULE, pages=50))
    chunks = stack.chunks_together([request([1, 2, 3], max_tokens=30, draft_tokens=0), scored])[1]
    assert chunks == Stack(ScriptedRunner(RULE)).run(scored)[2]
    assert (preemptions, sum(64 in rows for rows in stack.target.runner.passes)) == ([1], 6)


def test_a_request_that_could_never_fit_fails_instead_of_waiting():
    with pytest.raises(ServerError, match="does not fit in the KV cache"):
        Stack(ScriptedRunner(RULE, pages=5)).run(request([1], max_tokens=30))


def test_a_health_probe_takes_nothing_from_the_cache_and_leaves_nothing_in_it():
    stack = Stack(ScriptedRunner(RULE, slots=1))
    cached(stack, TEXT[:33])
    for prompt in (TEXT[:9], [7] * 9):
        assert stack.run(replace(asking(prompt), is_probe=True))[2][0].cached_tokens == 0
    assert stack.target.blocks.usage() == CacheUsage(running=0, idle=36, capacity=256)
    assert cached(stack, TEXT[:34]) == 33


@pytest.mark.parametrize("shares_pages", [True, False])
def test_a_copy_that_fails_loses_only_its_own_request_and_caches_nothing_wrong(shares_pages):
    stack = Stack(runner := ScriptedRunner(RULE))
    runner.shares_pages, runner.copy_pages = shares_pages, lambda *_: 1 / 0
    first, second = request(TEXT[:40], max_tokens=9, draft_tokens=0), asking([*TEXT[:30], *[5] * 30])
    results = [stack.add(first), stack.add(replace(second, prompt=[*second.prompt, 1]))]
    stack.scheduler.complete()
    assert joined(results[0].result()) == greedy_oracle(RULE, first)[0]
    assert isinstance(results[1].exception(), ZeroDivisionError)
    audit(stack.target.blocks)
    del runner.copy_pages
    assert stack.run(second)[:2] == greedy_oracle(RULE, second)


def test_usage_counts_a_prompt_from_its_admission_and_nothing_for_a_draft_that_is_never_called():
    stack = Stack(*(ScriptedRunner(RULE, max_seq_len=999, pages=200) for _ in "td"))
    cached(stack, [1] * 400)
    stack.add(asking(TEXT[:600]))
    stack.add(request([2], max_tokens=1))
    stack.scheduler.schedule()
    assert stack.target.blocks.usage() == CacheUsage(running=604, idle=196, capacity=800)
    assert stack.draft.blocks.usage() == CacheUsage(running=0, idle=0, capacity=800)
    stack.scheduler.cancel_all()
