"""The policy with the measurements that the planner and the drafters give it, on a simulated clock."""

from itertools import groupby

import numpy as np
import pytest

from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters.model import DraftModel
from support.scripted import ScriptedRunner, Stack, chaotic, reciting, request
from support.simulation import LOADS, SimulatedEngine, against_hindsight, recorded_traces, simulate


def trace(*phases):
    random = np.random.default_rng(0)
    return [bool(hit) for acceptance, length in phases for hit in random.random(length) < acceptance]


@pytest.mark.parametrize("load", LOADS)
def test_it_is_within_5_percent_of_the_best_fixed_length(load):
    _, fixed, adaptive = against_hindsight(load)
    assert adaptive >= 0.95 * fixed


def test_the_length_rises_drops_to_zero_and_recovers():
    engines = SimulatedEngine(20, 0.2, plain_run=1), SimulatedEngine(3, 0.01)
    acceptance = trace((0.9, 600), (0.1, 600), (0.9, 3000))
    _, steps = simulate([acceptance], lambda _: 1, None, 1200, engines)
    at, lengths = 0, {}
    for (length,) in steps:
        lengths[at] = length
        at += 1 + [*acceptance[at : at + length], False].index(False)

    def between(start, end):
        return [length for position, length in lengths.items() if start <= position < end]

    assert np.median(between(300, 600)) >= 5
    assert np.median(between(800, 1200)) == 0
    assert np.median(between(1700, 2000)) >= 5


@pytest.mark.parametrize("load", [1, 16])
def test_a_useless_draft_costs_almost_nothing(load):
    adaptive, plain = (simulate([[False] * 64], lambda _: load, length, 1000)[0] for length in (None, 0))
    assert adaptive >= 0.95 * plain


def test_drafting_stops_under_load_and_comes_back_after_it():
    _, steps = simulate(recorded_traces(), lambda step: 300 if 50 <= step < 150 else 2, None, 260)
    assert [max(map(max, steps[a:b])) > 1 for a, b in ((30, 50), (110, 150), (220, 260))] == [True, False, True]


@pytest.mark.parametrize("load", [70, 85, 100, 120])
def test_load_that_hovers_at_the_threshold_does_not_make_it_flap(load):
    _, steps = simulate([trace((0.7, 5000))], lambda step: load + step % 7, None, 300)
    spells = [(on, len(list(run))) for on, run in groupby(np.mean(step) > 0.5 for step in steps[40:])]
    # One plain step on its own is a measurement, not a change of mind.
    assert len(list(groupby(on for on, length in spells if length > 2))) <= 3


def test_the_cost_curve_learns_the_shape_through_a_drifting_level():
    curve, random = CostCurve(seconds=1, knee=200), np.random.default_rng(0)
    for step in range(600):
        rows = int(random.choice([1, 2, 4, 8, 16, 32]))
        curve.observe(rows, (0.05 + 0.005 * rows) * (1 + 0.3 * np.sin(step / 40)) * (9 if step % 97 == 0 else 1))
    one, eight, many = curve.seconds([1, 8, 32])
    assert (eight / one, many / one) == pytest.approx((90 / 55, 210 / 55), rel=0.1)


def test_an_answer_that_repeats_its_prompt_is_drafted_by_lookup():
    prompt = np.random.default_rng(0).permutation(100).tolist()
    target = ScriptedRunner(reciting(prompt, 100, 100), vocab_size=100)
    tokens, _, chunks = Stack(target).run(request(prompt, max_tokens=100))
    assert tokens == prompt
    assert {chunk.round.source for chunk in chunks if chunk.round} == {"lookup"}
    assert len(chunks) < 25


def test_lookup_never_drafts_from_another_request():
    script = list(range(1, 12))
    loop = Stack(ScriptedRunner(reciting(script, 1, 12)))
    for _ in range(2):
        assert not any(chunk.round for chunk in loop.run(request([0], max_tokens=11, draft_tokens=4))[2])


def test_lookup_can_be_turned_off():
    loop = Stack(ScriptedRunner(chaotic(0)), prompt_lookup=False)
    assert not any(chunk.round for chunk in loop.run(request([1, 2] * 20, max_tokens=30))[2])


@pytest.mark.parametrize("unseen", [1, 7, 40])
def test_a_probe_is_priced_at_the_tokens_that_the_draft_has_not_seen(unseen):
    stack = Stack(ScriptedRunner(chaotic(0)), ScriptedRunner(chaotic(1)))
    drafter = DraftModel(stack.draft, stack.target.vocab_size).open(request([1] * unseen))
    assert drafter.offer([1] * unseen, 8, 1).probe_seconds == pytest.approx(stack.draft.cost.seconds(unseen))
