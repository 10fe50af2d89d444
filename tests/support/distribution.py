"""Exact distributions of short sampled answers, and a chi-square test against them."""

from collections import Counter

import numpy as np
from scipy.stats import chisquare

from .scripted import penalized


def next_token_probabilities(logits, context, options):
    scores = penalized(logits, context, options)
    order = np.argsort(-scores)[: options.top_k or None]
    weights = np.exp(scores[order] - scores.max())
    weights /= weights.sum()
    kept = np.cumsum(weights) - weights < options.top_p
    return dict(zip(order[kept].tolist(), weights[kept] / weights[kept].sum(), strict=True))


def answer_probabilities(rule, prompt, options, smallest=0.0):
    """Every answer of max_tokens tokens whose chance is above `smallest`."""
    answers = {(): 1.0}
    for _ in range(options.max_tokens):
        longer = {}
        for answer, chance in answers.items():
            context = [*prompt, *answer]
            for token, probability in next_token_probabilities(rule(context), context, options).items():
                if chance * probability > smallest:
                    longer[(*answer, token)] = chance * probability
        answers = longer
    return answers


def p_value(answers, probabilities):
    """The chance of a fit this bad from a true sampler. Rare answers are pooled."""
    counts, total = Counter(map(tuple, answers)), len(answers)
    common = [answer for answer, chance in probabilities.items() if chance * total >= 5]
    observed, expected = [counts[a] for a in common], [probabilities[a] * total for a in common]
    if total - sum(expected) > 1e-6:
        observed, expected = [*observed, total - sum(observed)], [*expected, total - sum(expected)]
    elif sum(observed) < total:
        return 0.0
    return chisquare(observed, expected).pvalue
