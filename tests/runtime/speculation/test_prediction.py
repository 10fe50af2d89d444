"""A prediction changes only the speed, and its place is found again after each kind of edit."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import UnsupportedOption
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters.prediction import Follower
from specserve.runtime.speculation.interfaces import Preempted
from support.scripted import ScriptedRecurrent, ScriptedRunner, Stack, chaotic, joined, reciting, request

VOCABULARY, PROMPT = 600, [1, 2, 3]
NEW = list(range(500, 600))  # No text below has these tokens.


def prose(seed, length=400):
    """Its few common tokens recur all the time, as in a real text."""
    return random.Random(seed).choices(range(500), [1 / rank for rank in range(1, 501)], k=length)


def code(lines=40):
    """Lines of ten tokens that differ only in a name, which each has twice."""
    return [token for name in range(100, 100 + lines) for token in (1, 2, name, 3, 4, 5, name, 6, 7, 8)]


def misses(prediction, answer, step=1):
    """Where the answer's next token was not the one proposed. The follower is given `step` tokens at a time."""
    follower, missed = Follower(prediction), []
    for start in range(0, len(answer), step):
        if follower.propose(1)[0] != answer[start : start + 1]:
            missed.append(start)
        follower.extend(answer[start : start + step])
    return missed


@pytest.mark.parametrize("text", [prose(0), prose(1), code()], ids=["prose", "more prose", "code"])
@pytest.mark.parametrize(("deleted", "inserted"), [(0, 1), (0, 30), (1, 0), (7, 0), (1, 1), (2, 5), (6, 2), (20, 20)])
def test_the_place_is_found_within_a_few_tokens_after_an_edit(text, deleted, inserted):
    late = []
    for at in range(150, 190):
        answer = text[:at] + NEW[:inserted] + text[at + deleted :]
        missed = misses(text, answer)
        assert min(missed) >= at
        assert max(missed) < at + inserted + 10
        late.append(sum(place >= at + inserted for place in missed))
    assert max(late) <= 4
    assert sum(late) / len(late) <= 2.5


@pytest.mark.parametrize("text", [prose(0), code()], ids=["prose", "code"])
def test_a_long_deletion_and_a_moved_block_are_found(text):
    assert len(misses(text, text[:50] + text[300:])) <= 5
    assert len(misses(text, text[:50] + text[200:300] + text[50:200] + text[300:])) <= 15


def test_a_replaced_token_costs_only_itself():
    text = code()
    renamed = [NEW[0] if token == 4 else token for token in text]
    assert misses(text, renamed) == list(range(4, 400, 10))


def test_the_copy_just_after_the_lost_place_beats_earlier_and_later_ones():
    text = code()
    follower = Follower(text)
    follower.extend([*text[:200], *NEW[:6], 1, 2])
    assert follower.propose(5)[0] == [120, 3, 4, 5, 120]


def test_a_wrong_copy_does_not_make_it_forget_where_it_was():
    text = code()
    answer = text[:100] + text[300:310] + text[100:200]  # The inserted line is like one far below.
    assert [place for place in misses(text, answer) if place > 112] == []


def test_lines_that_are_all_alike_are_left_at_the_right_one():
    text = [*prose(2, 20), *[1, 2, 3, 4] * 30, *prose(3, 20)]
    assert misses(text, [*text[:61], NEW[0], *text[62:]]) == [61]


@pytest.mark.parametrize("text", [prose(0), code()], ids=["prose", "code"])
@pytest.mark.parametrize("before", ["nothing", "a preamble", "reasoning", "reasoning that quotes it"])
def test_it_starts_at_the_beginning(text, before):
    lead = {
        "nothing": [],
        "a preamble": NEW[:6],
        "reasoning": prose(9, 600) + NEW[:2],
        "reasoning that quotes it": prose(9, 100) + text[:60] + prose(8, 100) + text[200:260] + NEW[:2],
    }[before]
    late = [place - len(lead) for place in misses(text, lead + text) if place >= len(lead)]
    assert set(late) <= {"nothing": set(), "a preamble": {0}}.get(before, {0, 1, 2, 3})


@pytest.mark.parametrize("step", [9, 16, 150])
def test_the_place_is_kept_when_many_tokens_come_at_once(step):
    text = prose(4)
    answer = text[:40] + NEW[:3] + text[40:75] + text[85:]
    assert set(misses(text, answer, step)) <= {*range(40, 46), *range(78, 82)}


@given(st.lists(st.integers(0, 3), max_size=30), st.lists(st.lists(st.integers(0, 4), max_size=9), max_size=12))
def test_whatever_comes_it_proposes_only_a_part_of_the_prediction(prediction, rounds):
    follower = Follower(prediction)
    for tokens in rounds:
        follower.extend(tokens)
        found = follower.propose(4)[0]
        assert len(found) <= 4
        assert bytes(found) in bytes(prediction)


def predictions_for(answer):
    other = [(token + 5) % 12 for token in answer[::-1]]
    edited = answer[:5] + other[:3] + answer[5:14] + answer[18:25] + other[:1] + answer[26:]
    return [answer, other, edited, [], answer[:9], answer + other]


def from_prediction(chunks):
    """How many tokens were proposed from the prediction, and how many of them were accepted."""
    nodes = [node for chunk in chunks if chunk.round for node in chunk.round.nodes if node.source == "prediction"]
    return len(nodes), sum(node.accepted for node in nodes)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 5}], ids=["greedy", "seeded"])
@pytest.mark.parametrize("length", [None, 3])
@pytest.mark.parametrize(
    ("runner", "branches", "drafts"),
    [(ScriptedRunner, 1, False), (ScriptedRunner, 1, True), (ScriptedRunner, 8, True), (ScriptedRecurrent, 8, True)],
)
def test_no_prediction_changes_the_answer_alone_or_under_load(sampling, length, runner, branches, drafts):
    rule, asked = chaotic(3), request(PROMPT, max_tokens=40, draft_tokens=length, **sampling)
    plain = Stack(ScriptedRunner(rule)).run(request(PROMPT, max_tokens=40, draft_tokens=0, **sampling))[0]
    draft = ScriptedRunner(lambda context: rule(context) + chaotic(99)(context), max_branches=branches)
    stack = Stack(runner(rule, max_branches=branches), draft if drafts else None)
    requests = [replace(asked, prediction=each) for each in predictions_for(plain)]
    alone = [stack.run(each)[2] for each in requests]
    assert [*map(joined, alone), *stack.run_together(requests)] == [plain] * 12
    assert from_prediction(alone[0])[1] > 0


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 5}], ids=["greedy", "seeded"])
def test_a_preempted_request_keeps_its_answer_and_finds_its_place(sampling, monkeypatch):
    waits, wait = [], Preempted.__await__
    monkeypatch.setattr(Preempted, "__await__", lambda self: waits.append(len(self.tokens)) or wait(self))
    rule, prompts = chaotic(3), [[number, 1, 2] for number in range(4)]
    plain = [Stack(ScriptedRunner(rule)).run(request(each, max_tokens=70, **sampling))[0] for each in prompts]
    requests = [
        replace(request(prompt, max_tokens=70, draft_tokens=4, **sampling), prediction=answer[:6] + answer[9:])
        for prompt, answer in zip(prompts, plain, strict=True)
    ]
    results = Stack(ScriptedRunner(rule, max_seq_len=80, pages=30)).chunks_together(requests)
    assert max(waits) > 20
    assert list(map(joined, results)) == plain
    assert min(from_prediction(chunks)[1] for chunks in results) >= 44


class FixedCost(CostCurve):
    def observe(self, rows, seconds):
        pass


def reciter(answer, draft_knows=None, branches=16, prompt=PROMPT, **settings):
    """A pass costs about what it does on a CPU, whatever the clock says. The draft is ten times as fast."""
    sizes = {"vocab_size": VOCABULARY, "max_seq_len": 1024, "max_branches": branches}
    draft = None
    if draft_knows:
        chance = random.Random(0)
        guesses = [token if chance.random() < draft_knows else NEW[-1] for token in answer]
        draft = ScriptedRunner(lambda context: reciting(guesses, len(prompt), VOCABULARY)(context) / 6.5, **sizes)
    stack = Stack(ScriptedRunner(reciting(answer, len(prompt), VOCABULARY), **sizes), draft, **settings)
    stack.target.cost = FixedCost(0.1, knee=32)
    if draft:
        stack.draft.cost = FixedCost(0.01, knee=32)
    return stack


def with_three_changes(answer):
    return answer[:60] + answer[63:150] + NEW[:4] + answer[150:230] + NEW[5:7] + answer[232:]


def run(stack, prediction, length=300, prompt=PROMPT, **options):
    return stack.run(replace(request(prompt, max_tokens=length, **options), prediction=prediction))[2]


@pytest.mark.parametrize("branches", [1, 16])
@pytest.mark.parametrize("draft_knows", [None, 0.8])
@pytest.mark.parametrize("answer", [prose(5, 300), code(30)], ids=["prose", "code"])
def test_a_good_prediction_takes_the_rounds_at_once_even_beside_a_draft_model(answer, draft_knows, branches):
    chunks = run(reciter(answer, draft_knows, branches), with_three_changes(answer))
    assert joined(chunks) == answer
    assert [(chunk.round.source, chunk.round.drafted, chunk.round.accepted) for chunk in chunks[1:4]] == [
        ("prediction", 8, 8)
    ] * 3
    assert len(answer) / len(chunks) > 7


def test_a_sure_prediction_shares_its_round_with_no_guess_of_lookup():
    answer = prose(5, 300)
    assert {chunk.round.drafted for chunk in run(reciter(answer), answer)[1:-1]} == {8}


def test_the_recipes_draft_length_bounds_a_round():
    answer = prose(5, 300)
    chunks = run(reciter(answer, max_draft_tokens=20), with_three_changes(answer))
    assert max(chunk.round.accepted for chunk in chunks if chunk.round) == 20
    assert len(answer) / len(chunks) > 12


@pytest.mark.parametrize(("draft_knows", "length"), [(None, None), (0.8, None), (0.8, 4)])
def test_a_wrong_prediction_costs_next_to_nothing(draft_knows, length):
    answer, work = prose(5, 300), []
    for prediction in ([], prose(6, 300)):
        run(stack := reciter(answer, draft_knows), prediction, draft_tokens=length)
        work.append(sum(stack.target.cost.seconds(sum(rows)) for rows in stack.target.runner.passes))
    assert work[1] < 1.03 * work[0]


def test_wrong_predictions_spoil_neither_lookup_nor_a_later_good_one():
    answer = prose(5, 100)
    stack = reciter(answer, prompt=answer)

    def rounds(prediction):
        return [chunk.round for chunk in run(stack, prediction, 100, answer)]

    copied = len(rounds([]))
    for seed in range(8):
        rounds(prose(10 + seed))
    assert len(rounds([])) <= copied
    assert {(each.source, each.accepted) for each in rounds(answer)[1:]} == {("prediction", 8)}


def test_a_long_reasoning_block_leaves_no_doubt_behind():
    answer = prose(5, 100)
    chunks = run(reciter(prose(7, 500) + answer, 0.7), answer, 600)
    assert {(chunk.round.source, chunk.round.drafted) for chunk in chunks[-9:-1]} == {("prediction", 8)}


def test_no_draft_tokens_turns_the_prediction_off_too():
    answer = prose(5, 20)
    assert not any(chunk.round for chunk in run(reciter(answer), answer, 20, draft_tokens=0))


def test_it_is_refused_where_lookup_is_off():
    with pytest.raises(UnsupportedOption, match=r"speculation\.prompt_lookup: true") as refusal:
        run(reciter([1], 0.8, prompt_lookup=False), [1, 2])
    assert refusal.value.param == "prediction"


def test_it_is_refused_where_it_would_change_what_a_seed_samples():
    class Unrepeatable(LocalEngine):
        seed_fixes_text = False

    stack = reciter(answer := prose(5, 20), engine=Unrepeatable)
    with pytest.raises(UnsupportedOption, match="Leave out prediction or seed"):
        run(stack, answer, 20, seed=1, temperature=1)
    for options in ({"seed": 1}, {"temperature": 1}):
        assert from_prediction(run(stack, answer, 20, **options))[1] > 12
