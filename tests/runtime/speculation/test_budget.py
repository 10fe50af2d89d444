"""The policy on engines whose scheduler lets only a few calls start in each step."""

import pytest

from benchmarks.engine_load import LONG, SHORT, Server, speedup


@pytest.mark.parametrize("shares_gpu", [True, False])
def test_under_load_long_requests_decode_plainly(shares_gpu):
    assert speedup([LONG] * 12, draft_tokens=4, shares_gpu=shares_gpu) < 0.6
    assert speedup([LONG] * 12, shares_gpu=shares_gpu) > 0.95


@pytest.mark.parametrize(("length", "load"), [(LONG, 1), (LONG, 4), (SHORT, 2), (SHORT, 12)])
def test_requests_that_fit_in_the_steps_still_draft(length, load):
    assert speedup([length] * load, shares_gpu=False) > 1.3


def test_a_draft_that_shares_the_targets_gpu_is_used_only_where_it_gains():
    assert speedup([SHORT]) > 1.5
    assert speedup([SHORT] * 4, draft_tokens=4, target_ms=6.3) < 0.8
    assert speedup([SHORT] * 4, target_ms=6.3) > 0.93


@pytest.mark.parametrize("length", [SHORT, LONG])
def test_a_new_server_finds_a_gain_that_its_first_guess_denies(length):
    assert speedup([length], waves=3, target_ms=6.3) > 1.15


def test_trying_a_useless_draft_costs_little():
    plain, ours = (Server(acceptance=0).rates([SHORT], tokens=4000, draft_tokens=each) for each in (0, None))
    assert ours > 0.95 * plain


def test_short_requests_draft_beside_long_ones_that_do_not():
    server = Server(shares_gpu=False)
    server.rates([SHORT] * 2 + [LONG] * 10)
    long = sum(length >= LONG for length in server.target.verified)
    assert len(server.target.verified) - long > 100 > long


def test_a_request_that_takes_a_call_for_each_plain_token_goes_on_drafting():
    assert speedup([LONG] * 8, options={"temperature": 1.0, "top_p": 0.9}, shares_gpu=False) > 2


def test_waiting_does_not_count_as_the_cost_of_a_step():
    server = Server()
    server.rates([LONG], draft_tokens=4)
    before = server.engine.cost.seconds([5, 10])
    server.rates([LONG] * 12, draft_tokens=4)
    assert before[0] == pytest.approx(0.014, rel=0.1)
    assert server.engine.cost.seconds([5, 10]) == pytest.approx(before, rel=0.1)
