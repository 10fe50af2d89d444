"""Trees that a draft model grows: they change no answer, and their size follows the costs, the draft and the load."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.speculation.acceptance import Acceptance
from specserve.runtime.speculation.drafters.growth import Estimate, tree_predictors
from support.scripted import ScriptedRunner, Stack, chaotic, contrary, reciting, request

TARGET = chaotic(0)


def similar(context):
    return TARGET(context) + 0.5 * chaotic(1)(context)


def server(draft=similar, row=0.01, step=0.02, target=TARGET, lookup=False, vocab_size=12, **settings):
    """Costs are in units of the target's pass for one row."""
    runners = [ScriptedRunner(rule, vocab_size, slots=16, max_branches=99) for rule in (target, draft)]
    stack = Stack(*runners, prompt_lookup=lookup, **settings)
    stack.target.cost.seconds = lambda rows: 1 + row * (np.array(rows) - 1)
    stack.draft.cost.seconds = lambda rows: step * (1 + row * (np.array(rows) - 1))
    return stack


def rounds(stack, load=1, **options):
    asked = [request([n % 12, n // 12], max_tokens=100, **options) for n in range(load)]
    return [chunk.round for chunks in stack.scheduler.complete(*map(stack.chunks, asked)) for chunk in chunks]


def mean_nodes(checked):
    return np.mean([each.drafted if each else 0 for each in checked])


def is_chain(checked):
    return not checked or max(checked.positions) == checked.drafted


@given(
    prompts=st.lists(st.lists(st.integers(0, 11), min_size=1, max_size=30), min_size=1, max_size=3),
    options=st.sampled_from([{}, {"temperature": 1}, {"temperature": 0.7, "top_k": 3}, {"repetition_penalty": 1.5}]),
    seed=st.integers(0, 2**64 - 1),
    min_tokens=st.integers(0, 12),
    max_num_tokens=st.sampled_from([None, 3]),
    lookup=st.booleans(),
)
def test_the_answer_is_that_of_plain_decoding(prompts, options, seed, min_tokens, max_num_tokens, lookup):
    asked = [request(prompt, [5], max_tokens=12, min_tokens=min_tokens, seed=seed, **options) for prompt in prompts]
    plain = [replace(each, options=replace(each.options, draft_tokens=0)) for each in asked]
    stack = server(lookup=lookup, max_num_tokens=max_num_tokens)
    assert stack.run_together(asked) == server().run_together(plain)
    assert not stack.fallbacks


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_tree_makes_more_tokens_a_round_than_the_longest_chain(temperature):
    trees, chains = (rounds(server(), temperature=temperature, seed=1, draft_tokens=n) for n in (None, 8))
    assert len(trees) < 0.85 * len(chains)
    assert all(map(is_chain, chains))
    assert {each.drafted for each in chains[1:-8]} == {8}
    assert max(max(each.positions) for each in trees if each) <= 8 < max(each.drafted for each in trees if each)


def test_dearer_rows_shrink_a_tree_to_a_chain_and_then_to_nothing():
    cheap, dear, dearest = (rounds(server(row=row)) for row in (0.01, 0.35, 1))
    assert mean_nodes(cheap) > 8 > 3 > mean_nodes(dear) > 0.3 > 0.1 > mean_nodes(dearest)
    assert all(map(is_chain, dear))


def test_load_shrinks_it_too():
    assert mean_nodes(rounds(server(row=0.03))) > 2 * mean_nodes(rounds(server(row=0.03), load=12))


def test_a_draft_that_is_always_wrong_is_switched_off():
    stack = server(contrary(TARGET), row=0.05, step=0.15)
    for _ in range(5):
        rounds(stack)
    before = len(stack.draft.runner.passes)
    assert mean_nodes(rounds(stack)) < 0.2
    assert len(stack.draft.runner.passes) - before < 20


def test_lookup_and_the_model_share_a_tree_and_each_node_says_where_it_came_from():
    prompt, answer = [0, 1, 2, 3, 4], [0, 1, 2, 15, 16, 17, 18]
    rule = reciting(answer, len(prompt), 20)
    _, chunk = server(rule, target=rule, lookup=True, vocab_size=20).run(request(prompt, max_tokens=7))[2]
    assert chunk.tokens == answer[1:]
    assert [node.source for node in chunk.round.nodes if node.accepted] == ["lookup"] * 2 + ["model"] * 3


def test_the_draft_may_lack_some_of_the_targets_tokens_and_have_a_shorter_context():
    target = ScriptedRunner(TARGET, max_branches=99)
    draft = ScriptedRunner(lambda context: TARGET(context)[:9], vocab_size=9, max_seq_len=30, max_branches=99)
    stack, asked = Stack(target, draft), request([9, 10, 11] * 3, max_tokens=40)
    stack.target.cost.seconds = lambda rows: np.full(len(rows), 9.0)
    assert stack.run(asked)[0] == server().run(request(asked.prompt, max_tokens=40, draft_tokens=0))[0]
    assert not stack.fallbacks


def test_calibration_learns_how_often_a_confident_draft_is_right():
    estimators, random = list(map(Acceptance, tree_predictors())), np.random.default_rng(0)
    for _ in range(1500):
        estimate = Estimate.of([(1, 0.9), (2, 0.05)], {}, *estimators)
        estimate.observe(random.choice([1, 2, 3], p=[0.5, 0.2, 0.3]))
    assert estimate.rates == pytest.approx({1: 0.5, 2: 0.2}, abs=0.1)
    agreed, opposed = (Estimate.of([(1, 0.9), (2, 0.05)], {token: 0.9}, *estimators).rates for token in (1, 7))
    assert agreed[1] > estimate.rates[1] > opposed[1]
    assert sum(opposed.values()) < 1


def test_in_a_burst_that_is_too_large_for_drafts_no_request_prefills_the_draft():
    stack = server()
    stack.target.cost.seconds = lambda rows: np.maximum(1, np.array(rows) / 8)
    stack.run_together([request([n] * 17, max_tokens=30) for n in range(12)])
    assert sum(size >= 17 for sizes in stack.draft.runner.passes for size in sizes) == 0
