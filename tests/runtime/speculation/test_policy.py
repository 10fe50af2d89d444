"""The policy is a function of its arguments, and follows the formula in its docstring."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.speculation.policy import DraftPlan, FreeOffer, PaidOffer, RoundPlan, plan_round, worth_verifying
from specserve.runtime.speculation.tree import ROOT, Tree

VERIFY = 0.1 + 0.005 * np.arange(9)


def model(rate, step=0.01, **more):
    return PaidOffer("model", rate, rate, step, **more)


def plan_for(*offers, verify=VERIFY, load=1, remaining=100, **more):
    return plan_round(verify, offers, load, remaining, **more)


def lengths(plan):
    return {source: draft.max_tokens for source, draft in plan.drafts.items()}


@given(rate=st.floats(0.05, 0.95), step=st.floats(0.001, 0.1), per_node=st.floats(0, 0.05))
def test_a_draft_models_length_is_the_best_by_the_closed_form(rate, step, per_node):
    verify = 0.1 + per_node * np.arange(9)
    speedups = [(1 - rate ** (n + 1)) / (1 - rate) * 0.1 / (verify[n] + n * step) for n in range(1, 9)]
    plan = plan_for(model(rate, step), verify=verify)
    assert plan == plan_for(model(rate, step), verify=verify)
    assert plan.model_pays == bool(plan.drafts) == (max(speedups) > 0.98)
    if plan.drafts:
        assert speedups[lengths(plan)["model"] - 1] == pytest.approx(max(speedups)) == plan.speedup


def test_a_draft_that_breaks_even_stays_as_it_was():
    even = model(0.15)  # One token gains 15% and takes 15% longer.
    assert [plan_for(even, was_drafting=was).model_pays for was in (True, False)] == [True, False]


def test_a_catch_up_prefill_pays_only_if_enough_tokens_remain():
    behind = model(0.8, catch_up_seconds=2)
    assert [bool(plan_for(behind, remaining=remaining).drafts) for remaining in (10, 500)] == [False, True]


def test_under_load_the_pooled_acceptance_rate_decides():
    lucky = PaidOffer("model", acceptance_rate=0.9, pooled_acceptance_rate=0.05, step_seconds=0.01)
    assert [bool(plan_for(lucky, load=load).drafts) for load in (1, 64)] == [True, False]


def test_free_tokens_take_the_round_only_if_they_beat_the_model():
    sure, doubtful = FreeOffer("lookup", [0.95] * 8), FreeOffer("lookup", [0.3] * 8)
    assert lengths(plan_for(model(0.7), sure)) == {"lookup": 8}
    assert set(plan_for(model(0.7), doubtful).drafts) == {"model"}
    assert lengths(plan_for(doubtful)) == {"lookup": 2}  # Its third token has a chance of 2.7%, and costs 5%.


def test_doubtful_free_tokens_join_the_models_tree_where_the_engine_takes_branches():
    assert set(plan_for(model(0.7), FreeOffer("lookup", [0.3] * 8), max_branches=2).drafts) == {"model", "lookup"}


def test_a_plan_stops_a_doubtful_draft_early_and_lets_a_confident_one_run_on():
    draft = plan_for(model(0.7, calibration=np.linspace(0.05, 0.99, 10).tolist())).drafts["model"]

    def drafted(confidence):
        return next(n for n in range(10) if not draft.goes_on([confidence] * n))

    assert drafted(0.1) == 1 < lengths(plan_for(model(0.7)))["model"] < drafted(0.99) == 8


def test_a_plan_without_thresholds_drafts_its_whole_length():
    assert [DraftPlan(2).goes_on([0.0] * n) for n in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    ("plan", "kept"),
    [
        (RoundPlan(max_nodes=9, max_branches=9), [1, 2, 3, 4]),
        (RoundPlan(max_nodes=9, max_branches=1), [1, 2, 3]),
        (RoundPlan(max_nodes=3, max_branches=9), [1, 2, 4]),
        (RoundPlan(max_nodes=9, max_branches=9, prices=[1, 1.35, 1.7, 2.05, 2.4]), [1, 2]),
        (RoundPlan(max_nodes=0), []),
    ],
)
def test_the_target_verifies_the_likeliest_nodes_that_are_worth_their_price(plan, kept):
    tree = Tree()
    tree.add_chain([1, 2, 3], "model", [0.6, 0.7, 0.2])
    tree.add(4, ROOT, "lookup", 0.3)
    assert worth_verifying(tree, plan).tokens == kept
