"""The loop and the engine with a head, on scripted runners that check what each pass is given."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.engine.runner import Output
from specserve.runtime.engine.sampling import sample_rows
from support.scripted import ScriptedRunner, Stack, chaotic, contrary, greedy_oracle, request

tokens = st.integers(0, 2)  # With so few, prompts often share a prefix.


class ScriptedHead(ScriptedRunner):
    """It guesses by `rule`. An entry is its whole context, and whether it was made from the target's states."""

    is_head = True
    trained_depth = 99  # From here on it is sure, and wrong.

    def __init__(self, rule, target, block_tokens=None):
        super().__init__(rule, slots=target.slots, max_branches=target.max_branches)
        self.target, self.block_tokens, target.taps = target, block_tokens, [1]

    def run(self, segments):
        self.passes.append([len(segment.tokens) for segment in segments])
        return [Output(self._rows(segment)) for segment in segments]

    def _rows(self, segment):
        entries = self.read(segment.pages, segment.start)
        assert all(from_target for _, from_target in entries[: segment.tree_start])
        for entry, token in enumerate(segment.tokens, segment.start):
            parent = segment.tree_start + segment.parents[entry - segment.tree_start] if segment.parents else entry - 1
            assert parent < segment.start or not segment.parents  # A node needs the result of its parent's pass.
            before = entries[parent][0] if entries else ()
            assert segment.parents or not before or self.target.read(segment.target_pages, len(before))[-1] == before
            entries.append(((*before, token), not segment.parents))
        self.write(segment.pages, segment.start, entries[segment.start :])
        if segment.logit_rows > 1:
            contexts = [list(context) for context, _ in entries[-segment.logit_rows :]]
            return sample_rows(segment, np.array([self._guess(segment, each) for each in contexts], np.float32))
        context, logits = list(entries[-1][0]), []
        assert segment.block <= (self.block_tokens or 0)
        for _ in range(segment.block or segment.logit_rows):
            logits.append(self._guess(segment, context))
            context = [*context, int(np.argmax(logits[-1]))]
        rows = replace(segment, tokens=[*segment.tokens, *context[len(entries[-1][0]) : -1]], logit_rows=len(logits))
        return sample_rows(rows, np.array(logits, np.float32))

    def _guess(self, segment, context):
        return self.rule(context) if len(context) - segment.tree_start < self.trained_depth else -self.rule(context)


def stack_with(guess=lambda rule: rule, block_tokens=None, branches=1, **settings):
    target = ScriptedRunner(chaotic(0), max_branches=branches)
    return Stack(target, ScriptedHead(guess(target.rule), target, block_tokens), **settings)


def with_costs(stack, head_seconds):
    """The target's pass takes one second, and each further row a fiftieth."""
    stack.target.cost.seconds = lambda rows: 1 + np.array(rows) / 50
    stack.draft.cost.seconds = lambda rows: np.full(len(rows), head_seconds)
    return stack


@given(
    prompts=st.lists(st.lists(tokens, min_size=1, max_size=40), min_size=1, max_size=7),
    kind=st.sampled_from([(None, 1), (None, 99), (1, 1), (5, 1)]),
    length=st.sampled_from([None, 1, 4]),
    sampling=st.sampled_from([{}, {"temperature": 1.0, "seed": 3}, {"frequency_penalty": 0.5, "min_tokens": 5}]),
    max_num_tokens=st.sampled_from([None, 2, 7]),
)
def test_a_head_always_reads_its_own_sequences_states_and_changes_no_text(
    prompts, kind, length, sampling, max_num_tokens
):
    def half_right(rule):
        return lambda context: (rule if sum(context) % 3 else contrary(rule))(context)

    stack = with_costs(stack_with(half_right, *kind, max_num_tokens=max_num_tokens), 0.05)
    plain = Stack(ScriptedRunner(chaotic(0))).run_together(
        [request(prompt, [7], max_tokens=12, draft_tokens=0, **sampling) for prompt in prompts]
    )
    for _ in range(2):
        asked = [request(prompt, [7], max_tokens=12, draft_tokens=length, **sampling) for prompt in prompts]
        assert stack.run_together(asked) == plain
    assert not stack.fallbacks  # A failed check in the head's pass would be one.


@pytest.mark.parametrize(("block", "passes"), [(None, [[31], [1], [1], [4], [1], [1]]), (5, [[31], [4]])])
def test_a_round_refills_the_head_in_its_first_pass_and_a_known_prompt_is_not_computed_again(block, passes):
    stack, asked = stack_with(block_tokens=block, prompt_lookup=False), request([1] * 30, max_tokens=9, draft_tokens=3)
    _, _, chunks = stack.run(asked)
    assert [(chunk.round.drafted, chunk.round.accepted) for chunk in chunks if chunk.round] == [(3, 3), (3, 3)]
    assert stack.draft.runner.passes == passes
    stack.draft.runner.passes.clear()
    stack.run(asked)
    assert stack.draft.runner.passes[0] == [1]


def test_a_head_catches_up_on_a_long_prompt_between_two_passes_of_the_target():
    stack, order = stack_with(prompt_lookup=False), []
    for prompt in ([1] * 200, [2]):
        stack.scheduler.add(stack.chunks(request(prompt, max_tokens=40, draft_tokens=1)))
    while batch := stack.scheduler.schedule():
        order.append("long" if batch.queue.runner.is_head and max(len(s.tokens) for s in batch.segments) > 8 else "")
        stack.scheduler.finish(batch, batch.run())
    assert order[order.index("long") :][:5] == ["long"] * 4 + [""]


def test_a_block_is_priced_once_so_it_pays_where_a_step_for_each_token_would_not():
    def accepted(block):
        stack = with_costs(stack_with(block_tokens=block, prompt_lookup=False), head_seconds=1.0)
        return sum(chunk.round.accepted for chunk in stack.run(request([1], max_tokens=100))[2] if chunk.round)

    assert accepted(8) > 70 > 10 > accepted(None)


def test_a_head_whose_second_choice_is_often_right_gains_from_a_tree_beside_lookup():
    def unsure(rule):
        return lambda context: rule(context) + chaotic(1)(context) / 2

    def rounds(branches):
        stack = with_costs(stack_with(unsure, branches=branches), head_seconds=0.03)
        tokens, _, chunks = stack.run(asked := request([1], max_tokens=200))
        assert (tokens, stack.fallbacks) == (greedy_oracle(chaotic(0), asked)[0], [])
        return [chunk.round for chunk in chunks]

    chains, trees = rounds(1), rounds(99)
    assert len(trees) < 0.8 * len(chains)
    assert any({node.source for node in each.tree} == {"model", "lookup"} for each in trees if each)


@pytest.mark.parametrize(("block", "branches"), [(None, 1), (None, 99), (8, 1)])
def test_drafts_end_where_a_head_stops_being_right_however_sure_it_is(block, branches):
    stack = stack_with(lambda rule: lambda context: 99 * rule(context), block, branches, prompt_lookup=False)
    stack.draft.runner.trained_depth, stack.draft.cost.seconds = 3, lambda rows: np.full(len(rows), 0.1)
    stack.target.cost.seconds = lambda rows: 1 + np.array(rows) / 10
    stack.run(request([1], max_tokens=100 if branches == 1 else 240))  # Trees learn more slowly.
    rounds = [chunk.round for chunk in stack.run(request([2], max_tokens=200))[2] if chunk.round]
    accepted, drafted = (sum(getattr(each, key) for each in rounds) for key in ("accepted", "drafted"))
    assert accepted > (0.9 if branches == 1 else 0.8) * drafted > 125  # A tree holds second choices too.


@pytest.mark.parametrize(("block", "branches"), [(None, 1), (None, 99), (8, 1)])
def test_a_useless_head_is_soon_left_alone(block, branches):
    stack = with_costs(stack_with(contrary, block, branches, prompt_lookup=False), head_seconds=0.2)
    stack.run(request([1], max_tokens=100))
    stack.draft.runner.passes.clear()
    stack.run(request([2], max_tokens=200))
    assert 0 < 0.2 * len(stack.draft.runner.passes) < 0.02 * 200


def test_lookup_drafts_beside_a_head_and_after_the_head_has_failed():
    def broken(rule):
        return lambda context: rule(context) if len(context) < 10 else 1 / 0

    target = ScriptedRunner(lambda context: 9 * np.eye(12)[(context[-1] + 1) % 12])
    stack, asked = Stack(target, ScriptedHead(broken(target.rule), target)), request([0], max_tokens=40, draft_tokens=2)
    *answer, chunks = stack.run(asked)
    assert tuple(answer) == greedy_oracle(target.rule, asked)
    assert list(dict.fromkeys(chunk.round.source for chunk in chunks if chunk.round)) == ["model", "lookup"]
    assert stack.fallbacks == [1]


@pytest.mark.parametrize("block", [None, 5])
def test_a_head_reuses_a_prefix_only_under_its_own_salt(block):
    stack, first_passes = stack_with(block_tokens=block, prompt_lookup=False), []
    for salt in "aba":
        stack.draft.runner.passes.clear()
        stack.run(request([1] * 30, max_tokens=9, draft_tokens=3, cache_salt=salt))
        first_passes.append(stack.draft.runner.passes[0])
    assert (first_passes, stack.fallbacks) == ([[31], [31], [1]], [])
