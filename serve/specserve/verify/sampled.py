"""Compares sampled answers with reference answers that are drawn one token at a time, in separate requests.

A reference has a fresh seed and no speculation at every position, so it shows what the target's own
distribution is. No top-k or top-p is used, because their cut-off would turn rounding into a large difference.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..cli.progress import say
from .comparison import Outcome, Sides

# A suspicious result is tested again on twice as many new answers. A correct server fails both tests once in 10,000.
_SUSPICIOUS, _CONFIRMED = 0.05, 0.002

# This text has many likely continuations, and it repeats itself so that prompt lookup drafts too.
_PROMPT = "Coin tosses: heads, tails, tails, heads, tails, heads, heads, tails,"
_LENGTH = 4
_TEMPERATURES = (2.0, 1.5, 1.0, 0.7, 0.5, 0.3, 0.15)
_TRIAL, _COMMON_SHARE = 48, 0.4
_FLAT = {"temperature": 100, "end_id": -1}

Answers = Sequence[Sequence[int]]


def sampling_checks(sides: Sides, samples: int) -> Iterator[Outcome]:
    say("Sampling")
    yield _fresh_randomness(sides)
    temperature = _sensitive_temperature(sides)
    options = {"temperature": temperature, "end_id": -1}

    @functools.cache
    def reference(count: int) -> Answers:
        answers: list[list[int]] = [[] for _ in range(count)]
        for _ in range(_LENGTH):
            for answer, token in zip(answers, sides.next_tokens(_PROMPT, answers, **options), strict=True):
                answer.append(token or 0)
        return answers

    runs = {"with speculation": (sides.client, 1 if sides.lengths else None), "without": (sides.plain, 0)}
    for name, (client, length) in runs.items():
        for count, threshold in ((samples, _SUSPICIOUS), (2 * samples, _CONFIRMED)):
            replies = sides.generate_many(client, [_PROMPT] * count, max_tokens=_LENGTH, draft_tokens=length, **options)
            if (chance := p_value([reply.token_ids for reply in replies], reference(count))) >= threshold:
                break
        detail = f"{count} answers at temperature {temperature:g} fit the target's distribution with p = {chance:.2g}."
        if chance < threshold:
            yield Outcome(f"sampled, {name}", "bug", f"{detail} The sampler is biased, or reuses its random numbers.")
        elif length == 1 and not any(reply.speculation.drafted for reply in replies):
            yield Outcome(f"sampled, {name}", "skipped", "The server drafted nothing for the test's prompt.")
        else:
            yield Outcome(f"sampled, {name}", "pass", detail)


def p_value(first: Answers, second: Answers) -> float:
    """The chance that two samples of one distribution differ this much, at any length of prefix."""
    chances = [
        _permutation_test(*(Counter(tuple(answer[:length]) for answer in side) for side in (first, second)))
        for length in range(1, _LENGTH + 1)
    ]
    return min(1.0, len(chances) * min(chances))


def _permutation_test(first: Counter[tuple[int, ...]], second: Counter[tuple[int, ...]]) -> float:
    """The p-value of the chi-square statistic under shuffles of the two samples. Rare outcomes are pooled."""
    both = first + second
    common = [outcome for outcome, count in both.items() if count >= max(8, both.total() / 50)]
    ours, totals = (np.array([*(c[o] for o in common), c.total() - sum(c[o] for o in common)]) for c in (first, both))
    expected = totals * first.total() / both.total()
    shuffled = np.random.default_rng(0).multivariate_hypergeometric(totals, first.total(), size=100_000)
    found, by_chance = (((counts - expected) ** 2 / np.maximum(expected, 1e-9)).sum(-1) for counts in (ours, shuffled))
    return float((1 + (by_chance >= found - 1e-9).sum()) / (1 + len(shuffled)))


def _fresh_randomness(sides: Sides) -> Outcome:
    """Check that seeds are not reused. At temperature 100 all tokens are about as likely, so repeats should be rare."""
    name = "sampled, fresh seeds"
    between = len(set(sides.next_tokens(_PROMPT, [()] * _TRIAL, **_FLAT)))
    if between < _TRIAL / 4:
        detail = f"{_TRIAL} requests without a seed drew only {between} different tokens at temperature 100."
        return Outcome(name, "bug", f"{detail} They share a seed, or the temperature is ignored.")
    tokens = sides.generate(sides.client, _PROMPT, max_tokens=_TRIAL, **_FLAT).token_ids
    detail = (
        f"One answer has {len(set(tokens))} different tokens in {len(tokens)}, and {_TRIAL} requests drew {between}."
    )
    if len(set(tokens)) / len(tokens) < between / _TRIAL / 2:
        return Outcome(name, "bug", f"{detail} Its rounds share a seed.")
    return Outcome(name, "pass", detail)


def _sensitive_temperature(sides: Sides) -> float:
    """The highest temperature at which one first token is common. A bias is easiest to see there."""
    for temperature in _TEMPERATURES:
        drawn = Counter(sides.next_tokens(_PROMPT, [()] * _TRIAL, temperature=temperature, end_id=-1))
        if max(drawn.values()) >= _COMMON_SHARE * _TRIAL:
            break
    return temperature
