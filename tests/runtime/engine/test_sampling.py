"""Sampled output follows the target's own distribution."""

import numpy as np
import pytest

from specserve.runtime.api.options import Options
from specserve.runtime.engine import sampling
from specserve.runtime.engine.runner import NOT_FINITE, Segment
from specserve.runtime.engine.session import LocalSession
from specserve.runtime.speculation.interfaces import Verdict
from support.distribution import answer_probabilities, next_token_probabilities, p_value
from support.scripted import ScriptedRunner, Stack, request

TARGET = np.log([[0.5, 0.25, 0.15, 0.1], [0.12, 0.6, 0.2, 0.08], [0.3, 0.28, 0.2, 0.22], [0.05, 0.15, 0.3, 0.5]])
DRAFT = np.log([[0.7, 0.1, 0.1, 0.1], [0.25, 0.25, 0.25, 0.25], [0.1, 0.5, 0.2, 0.2], [0.4, 0.1, 0.1, 0.4]])


def target_rule(context):
    return TARGET[context[-1]]


def fit(draft_tokens, **options):
    options = {"max_tokens": 4, **options}  # The first comes from the prompt's own pass.
    loop = Stack(ScriptedRunner(target_rule, 4, slots=64), ScriptedRunner(lambda c: DRAFT[c[-1]], 4, slots=64))

    answers = loop.run_together(request([0], seed=seed, draft_tokens=draft_tokens, **options) for seed in range(1500))
    return p_value(answers, answer_probabilities(target_rule, [0], Options(**options)))


@pytest.mark.parametrize(
    ("draft_tokens", "options"),
    [
        (0, {"temperature": 1}),
        (2, {"temperature": 1}),
        (None, {"temperature": 0.8}),
        (2, {"temperature": 1.4, "top_k": 3}),
        (2, {"temperature": 1, "top_p": 0.72}),
        (1, {"temperature": 0.7, "repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.3}),
    ],
)
def test_answers_follow_the_targets_distribution(draft_tokens, options):
    assert fit(draft_tokens, **options) > 1e-3


def test_the_test_catches_redrawing_from_the_whole_distribution_after_a_rejection(monkeypatch):
    random = np.random.default_rng(0)

    async def biased(self, tokens, proposal):
        produced = []
        for drafted in [*proposal.tokens, None]:
            first, again = random.choice(4, 2, p=np.exp(target_rule([*tokens, *produced]))).tolist()
            produced.append(first if first == drafted else again)
            if first != drafted:
                break
        return Verdict(produced)

    monkeypatch.setattr(LocalSession, "verify", biased)
    assert fit(2, temperature=1) < 1e-9


def test_the_test_catches_one_seed_for_every_round(monkeypatch):
    noise = sampling.gumbel_noise
    monkeypatch.setattr(sampling, "gumbel_noise", lambda seed, position, size: noise(seed, 0, size))
    assert fit(2, temperature=1) < 1e-9


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.3), (0, 0.95), (40, 1), (600, 0.9), (5000, 0.5)])
def test_top_k_and_top_p_keep_exactly_the_right_tokens_of_a_wide_vocabulary(top_k, top_p):
    logits = np.random.default_rng(1).standard_normal(2000).astype(np.float32)
    asked = request([0], temperature=1, top_k=top_k, top_p=top_p)
    kept = np.flatnonzero(np.isfinite(sampling.shaped_scores(logits, asked.options, (), None)))
    assert kept.tolist() == sorted(next_token_probabilities(logits, [], asked.options))


def row_of(probabilities, **asked):
    return sampling.sample_rows(Segment(0, 0, [0], 1, **asked), np.log([probabilities]).astype(np.float32))[0]


def test_a_row_has_candidates_and_log_probabilities_only_if_asked():
    chances = [0.1, 0.5, 0.15, 0.25]
    assert (row_of(chances).token, row_of(chances).candidates, row_of(chances).logprobs) == (1, [], [])
    row = row_of(chances, candidates=3, logprobs=2)
    assert np.array(row.candidates) == pytest.approx(np.array([(1, 0.5), (3, 0.25), (2, 0.15)]))
    assert [(token, np.exp(value).round(4)) for token, value in row.logprobs] == [(1, 0.5), (1, 0.5), (3, 0.25)]


def test_a_mask_changes_the_choice_and_the_candidates_but_not_the_log_probabilities():
    row = row_of([0.1, 0.5, 0.15, 0.25], masks=[np.array([True, False, True, False])], candidates=4, logprobs=0)
    assert np.array(row.candidates) == pytest.approx(np.array([(2, 0.6), (0, 0.4)]))
    assert row.logprobs == [(2, pytest.approx(np.log(0.15)))]
    assert row_of([0.5, 0.5], masks=[np.zeros(2, bool)]).token == NOT_FINITE


def test_only_the_rows_of_the_accepted_path_are_sampled():
    segment = Segment(0, 0, [0, 1, 2, 3, 3], logit_rows=5, parents=[-1, -1, 0, 1])
    rows = sampling.sample_rows(segment, np.eye(4, dtype=np.float32)[[2, 0, 3, 0, 1]])
    assert [row and row.token for row in rows] == [2, None, 3, None, 1]
