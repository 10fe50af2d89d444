"""Any tree gives the output of plain decoding, and leaves the accepted path in the KV cache."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.speculation.policy import FreeOffer
from specserve.runtime.speculation.tree import ROOT, Tree
from support.scripted import ScriptedRunner, Stack, chaotic, greedy_oracle, request

VOCABULARY = 3  # It is so small that random trees often hold the target's tokens.
tokens = st.integers(0, VOCABULARY - 1)
SAMPLING = [{}, {"temperature": 1.5}, {"temperature": 0.8, "top_k": 2}, {"temperature": 1, "top_p": 0.8}]
PENALTIES = [{}, {"repetition_penalty": 1.4, "frequency_penalty": 0.6}]


@st.composite
def trees(draw):
    tree = Tree()
    for _ in range(draw(st.integers(1, 14))):
        parent = draw(st.integers(ROOT, len(tree) - 1))
        chance = draw(st.floats(0.5, 1)) * (1 if parent == ROOT else tree.nodes[parent].chance)
        tree.add(draw(tokens), parent, "model", chance)
    return tree


def runner(seed=0, **settings):
    return ScriptedRunner(chaotic(seed, VOCABULARY), VOCABULARY, **{"max_branches": 99, **settings})


def branches(tree):
    return len(tree) - len(set(tree.parents) - {ROOT})


class Proposing:
    """A draft method, and its drafter, that proposes the given trees in turn and records what it observes."""

    def __init__(self, proposals, source="model"):
        self.proposals, self.source = proposals, source
        self.verdicts = []

    def open(self, request):
        return self

    def offer(self, tokens, max_tokens, load):
        return FreeOffer(self.source, [1.0] * max_tokens)

    async def propose(self, tree, tokens, plan):
        added = {ROOT: ROOT}
        for index, node in enumerate(self.proposals[len(self.verdicts) % len(self.proposals)].nodes):
            added[index] = tree.add(node.token, added[node.parent], self.source, node.chance)
        return tree

    def observe(self, verdict):
        self.verdicts.append(verdict)

    def close(self):
        pass


def eager(target, *methods, **settings):
    """A server on which verifying is free, so that the policy keeps every node that it may."""
    stack = Stack(target, methods=methods, prompt_lookup=False, max_draft_tokens=14, **settings)
    stack.target.cost.seconds = lambda rows: np.ones(len(rows))
    return stack


@pytest.mark.parametrize("sampling", SAMPLING, ids=str)
def test_output_with_any_trees_is_that_of_plain_decoding(sampling):
    paths_moved = []

    @given(
        proposals=st.lists(trees(), min_size=1, max_size=4),
        prompt=st.lists(tokens, min_size=1, max_size=30),
        seed=st.integers(0, 2**64 - 1),
        penalties=st.sampled_from(PENALTIES),
        end_ids=st.sets(tokens, max_size=1),
        min_tokens=st.integers(0, 20),
        max_branches=st.sampled_from([99, 2, 1]),
        max_num_tokens=st.sampled_from([None, 2, 5]),
    )
    def check(proposals, prompt, seed, penalties, end_ids, min_tokens, max_branches, max_num_tokens):
        options = {"max_tokens": 20, "min_tokens": min_tokens, "seed": seed, **sampling, **penalties}
        target = runner(seed % 50, max_branches=max_branches, max_seq_len=len(prompt) + 20)
        stack = eager(target, Proposing(proposals), max_num_tokens=max_num_tokens)
        plain = Stack(runner(seed % 50)).run(asked := request(prompt, end_ids, draft_tokens=0, **options))[:2]
        assert stack.run(request(prompt, end_ids, **options))[:2] == plain
        assert sampling or plain == greedy_oracle(target.rule, asked)
        paths_moved.append(target.paths_moved)

    check()
    assert sum(map(bool, paths_moved)) >= 10  # Many cases accepted a branch other than the first.


@given(tree=trees(), prompt=st.lists(tokens, min_size=1, max_size=5), most=st.sampled_from([None, 3]))
def test_a_verdict_is_the_longest_right_path_and_the_bonus_token_and_only_that_path_keeps_its_kv(tree, prompt, most):
    stack, asked = Stack(target := runner(), max_num_tokens=most), request(prompt, max_tokens=16)
    target.taps = [1]
    (verdict,) = stack.scheduler.complete(stack.target.open(asked).verify(prompt, tree))

    spelled = {ROOT: ()}
    for index, node in enumerate(tree.nodes):
        spelled[index] = (*spelled[node.parent], node.token)
    plain = greedy_oracle(target.rule, asked)[0]
    accepted = max(len(path) for path in spelled.values() if list(path) == plain[: len(path)])
    assert verdict.tokens == plain[: accepted + 1]

    kept = [*prompt, *plain[:accepted]]
    contexts = [tuple(kept[:length]) for length in range(1, len(kept) + 1)]
    assert target.read(verdict.hidden_states.pages, verdict.hidden_states.length) == contexts


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_half_computed_tree_is_never_taken_for_a_prefix(cancelled):
    siblings = Tree()
    for token in range(1, 6):
        siblings.add(token, ROOT, "model", 1.0)
    target = ScriptedRunner(chaotic(0), max_branches=9)
    stack = eager(target, Proposing([siblings]), max_num_tokens=4)
    first = stack.scheduler.add(stack.chunks(request([0], max_tokens=9)))
    stack.scheduler.step()
    stack.scheduler.step()
    start = (0, greedy_oracle(target.rule, request([0], max_tokens=1))[0][0])
    assert target.read([0, 1], 5)[1:] == [start, (*start, 1), (*start, 2), (*start, 3)]
    if cancelled:
        first.cancel()
    asked = request([*start, 1, 2, 3, 7], max_tokens=3, draft_tokens=0)
    assert stack.run(asked)[:2] == greedy_oracle(target.rule, asked)


def test_two_drafters_add_to_one_tree_and_the_round_credits_the_one_that_was_right():
    asked = request([0], max_tokens=9)
    right = greedy_oracle(runner().rule, asked)[0][1:4]
    chains = {"model": [right[0], (right[1] + 1) % VOCABULARY], "lookup": right}
    drafters = []
    for source, chain in chains.items():
        drafters.append(Proposing([Tree()], source))
        drafters[-1].proposals[0].add_chain(chain, source, [1.0] * 3)
    first = Stack(runner(), methods=drafters, prompt_lookup=False).run(asked)[2][1]
    assert (first.round.source, first.round.drafted, first.round.accepted, len(first.tokens)) == ("lookup", 4, 3, 4)


@given(tree=trees(), max_branches=st.integers(1, 4), count=st.integers(0, 14))
def test_the_likeliest_nodes_are_a_tree_within_the_branches_allowed(tree, max_branches, count):
    order = tree.likeliest(max_branches)
    chances = [tree.nodes[node].chance for node in order]
    assert np.all(np.diff(chances) <= 0)
    assert branches(tree.subtree(order[:count])) <= max_branches
    assert (len(order) == len(tree)) == (branches(tree) <= max_branches)
