"""Sampled output follows the target's own distribution."""

import asyncio

import numpy as np
import pytest

from specserve.runtime import sampling
from specserve.runtime.local.engine import LocalSession
from specserve.runtime.options import Options
from support.distribution import answer_probabilities, next_token_probabilities, p_value
from support.scripted import ScriptedModel, make_loop, request, tokens_of

TARGET = np.log([[0.5, 0.25, 0.15, 0.1], [0.12, 0.6, 0.2, 0.08], [0.3, 0.28, 0.2, 0.22], [0.05, 0.15, 0.3, 0.5]])
DRAFT = np.log([[0.7, 0.1, 0.1, 0.1], [0.25, 0.25, 0.25, 0.25], [0.1, 0.5, 0.2, 0.2], [0.4, 0.1, 0.1, 0.4]])


def target_rule(context):
    return TARGET[context[-1]]


def fit(draft_tokens, **options):
    options = {"max_tokens": 3, **options}
    loop = make_loop(ScriptedModel(target_rule, 4, slots=64), ScriptedModel(lambda c: DRAFT[c[-1]], 4, slots=64))

    async def sample():
        asked = (request([0], seed=seed, draft_tokens=draft_tokens, **options) for seed in range(1500))
        return await asyncio.gather(*(tokens_of(loop, one) for one in asked))

    return p_value(asyncio.run(sample()), answer_probabilities(target_rule, [0], Options(**options)))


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
        for drafted in [*proposal, None]:
            first, again = random.choice(4, 2, p=np.exp(target_rule([*tokens, *produced]))).tolist()
            produced.append(first if first == drafted else again)
            if first != drafted:
                break
        return produced

    monkeypatch.setattr(LocalSession, "verify", biased)
    assert fit(2, temperature=1) < 1e-9


def test_the_test_catches_one_seed_for_every_round(monkeypatch):
    noise = sampling.gumbel_noise
    monkeypatch.setattr(sampling, "gumbel_noise", lambda seed, position, size: noise(seed, 0, size))
    assert fit(2, temperature=1) < 1e-9


def test_noise_for_a_token_does_not_depend_on_the_vocabularys_width():
    assert np.array_equal(sampling.gumbel_noise(7, 3, 1000), sampling.gumbel_noise(7, 3, 5000)[:1000])


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.3), (0, 0.95), (40, 1), (600, 0.9), (5000, 0.5)])
def test_top_k_and_top_p_keep_exactly_the_right_tokens_of_a_wide_vocabulary(top_k, top_p):
    logits = np.random.default_rng(1).standard_normal(2000).astype(np.float32)
    asked = request([0], temperature=1, top_k=top_k, top_p=top_p)
    kept = np.flatnonzero(np.isfinite(sampling.Sampler(asked, 2000)._scores(logits, ())))
    assert kept.tolist() == sorted(next_token_probabilities(logits, [], asked.options))
