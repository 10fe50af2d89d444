"""`specserve verify`, on a sound server and on ones whose copy of the runtime has been broken."""

import json
import math

import numpy as np
import pytest

from specserve.verify.greedy import gap_between, logit_gap
from specserve.verify.sampled import p_value
from support.commands import cli, serving, with_edited_runtime

VERDICT = "        states = HiddenStates(slot.pages, len(slot.tokens)) if self._engine.runner.taps else None\n"
ROW = "        rows[entry] = _row(segment, logits[index], scores)\n"
BUGS = {
    # The first wrong draft is kept.
    "off by one": (
        "engine/session.py",
        VERDICT,
        "        tokens[-1:] = proposal.tokens[len(tokens) - 1 : len(tokens)] or tokens[-1:]\n" + VERDICT,
    ),
    # The likeliest token is kept if the target draws it, or else the target draws again: p becomes 2p - p².
    "biased sampler": (
        "engine/sampling.py",
        ROW,
        "        if segment.parents and entry < segment.end - 1 and scores.argmax() != logits[index].argmax():\n"
        "            scores = shaped_scores(logits[index], segment.options, context, None)\n"
        "            scores += np.random.default_rng().gumbel(size=len(scores)) * (not segment.options.greedy)\n" + ROW,
    ),
    "one seed for every round": ("engine/sampling.py", "int(position) << 64", "0"),
    "one seed for every request": ("text/generator.py", "secrets.randbits(53)", "0"),
}


def verify(repository, *options, status):
    with serving(repository, "--no-checksums") as server:
        arguments = ["verify", "--url", server.url, "--limit", 2, "--max-tokens", 16, "--concurrency", 4, *options]
        return cli(*arguments, status=status).stdout


def broken(repository, folder, bug):
    return with_edited_runtime(repository, folder, *BUGS[bug])


def test_a_sound_server_passes(tiny_repository):
    report = json.loads(verify(tiny_repository, "--json", "--samples", 60, status=0))
    assert [check["status"] for check in report["checks"]] == ["pass"] * 6


def test_an_off_by_one_in_acceptance_is_a_bug_with_its_first_position(tiny_repository, tmp_path, monkeypatch):
    monkeypatch.delattr("specserve.verify.greedy.logit_gap")  # This server gives log probabilities, so none is sampled.
    output = verify(broken(tiny_repository, tmp_path, "off by one"), "--samples", 0, status=1)
    assert "BUG      greedy, alone" in output
    assert ": position " in output


@pytest.mark.full
@pytest.mark.parametrize(
    ("bug", "samples", "check"),
    [
        # The first token is never drafted, and a bias in later ones is fainter. With 200, one run in four missed it.
        ("biased sampler", 800, "sampled, with speculation"),
        ("one seed for every round", 50, "sampled, fresh seeds"),
        ("one seed for every request", 50, "sampled, fresh seeds"),
    ],
)
def test_a_broken_sampler_is_a_bug_that_greedy_answers_do_not_show(tiny_repository, tmp_path, bug, samples, check):
    report = json.loads(verify(broken(tiny_repository, tmp_path, bug), "--json", "--samples", samples, status=1))
    statuses = {each["check"]: each["status"] for each in report["checks"]}
    assert (statuses["greedy, alone"], statuses[check]) == ("pass", "bug")


@pytest.mark.parametrize(("gap", "is_tie"), [(0.01, True), (0.16, True), (1.5, False), (5.0, False)])
def test_the_gap_between_two_logits_tells_a_near_tie_from_a_bug(gap, is_tie):
    random = np.random.default_rng(0)

    def draw(count, temperature, _):
        weights = np.exp(np.array([0, -gap, -6, -7]) / temperature)
        return random.choice(4, count, p=weights / weights.sum()).tolist()

    found, verdict = logit_gap(draw, 0, 1)
    assert verdict == is_tie
    assert math.isclose(found, gap, abs_tol=0.1 if is_tie else 1)


def test_log_probabilities_give_the_gap_at_once_and_a_tie_must_be_for_first_place():
    logprobs = {0: -1.0, 1: -1.25, 2: -3.0, 3: -3.125}
    gaps = [gap_between(logprobs, *pair) for pair in ((1, 0), (0, 2), (2, 3), (0, 9))]
    assert gaps == [(0.25, True), (2.0, False), (0.125, False), (None, False)]


@pytest.mark.full
def test_the_test_of_sampling_is_calibrated():
    random = np.random.default_rng(0)
    chances = [p_value(*random.choice(4, (2, 200, 4), p=[0.5, 0.3, 0.15, 0.05]).tolist()) for _ in range(10)]
    assert min(chances) > 0.005
