"""Log probabilities, cached tokens and the options that shape logits, with drafts and without."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from specserve.runtime.api.options import Options
from specserve.runtime.engine.sampling import shaped_scores
from support.scripted import ScriptedRunner, Stack, chaotic, request

TARGET = chaotic(0)
PROMPT = [token * token % 11 for token in range(70)]


def stack_of(branches=1, **settings):
    def draft(context):
        return TARGET(context) * (1 if len(context) % 4 else -1)

    return Stack(*(ScriptedRunner(rule, max_branches=branches) for rule in (TARGET, draft)), **settings)


def expected(tokens, start, count):
    rows = [log_softmax(TARGET(tokens[:position])) for position in range(start, len(tokens))]
    return [
        [(each, row[each]) for each in (token, *np.argsort(-row)[:count])]
        for token, row in zip(tokens[start:], rows, strict=True)
    ]


@pytest.mark.parametrize(("branches", "draft_tokens", "max_num_tokens"), [(1, 0, None), (1, 3, 5), (8, None, None)])
def test_they_are_the_models_own_for_the_prompt_and_the_output(branches, draft_tokens, max_num_tokens):
    stack = stack_of(branches, max_num_tokens=max_num_tokens)
    options = {"max_tokens": 20, "temperature": 0.7, "top_k": 4, "logit_bias": '{"3": 2}', "draft_tokens": draft_tokens}
    answer = stack.run(request(PROMPT, **options))[0]  # The prompt is then in the cache, which must not skip its rows.
    tokens, _, chunks = stack.run(request(PROMPT, logprobs=2, prompt_logprobs=1, **options))
    assert tokens == answer
    found = [each for chunk in chunks for each in chunk.logprobs]
    np.testing.assert_allclose(found, expected(PROMPT + tokens, len(PROMPT), 2), atol=1e-5)
    found = [each for chunk in chunks for each in chunk.prompt_logprobs]
    np.testing.assert_allclose(found, expected(PROMPT, 1, 1), atol=1e-5)


@pytest.mark.parametrize("length", [1, 2, 65])
def test_a_prompt_can_be_scored_without_an_answer(length):
    tokens, reason, chunks = stack_of().run(request(PROMPT[:length], max_tokens=0, prompt_logprobs=0))
    assert (tokens, reason, sum(len(chunk.prompt_logprobs) for chunk in chunks)) == ([], "length", length - 1)


def test_cached_tokens_are_those_that_the_target_did_not_compute():
    stack = stack_of()
    for prompt, reuse, cached in [
        (PROMPT, True, 0),
        (PROMPT, True, 69),
        ([*PROMPT[:50], 11, 11], True, 50),
        (PROMPT, False, 0),
    ]:
        stack.target.runner.passes.clear()
        chunks = stack.run(request(prompt, max_tokens=1, reuse_prefix=reuse))[2]
        assert chunks[0].cached_tokens == cached == len(prompt) - stack.target.runner.tokens_computed


def test_the_bias_comes_before_the_temperature_and_min_p_after_it():
    logits = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))
    biased = shaped_scores(logits, Options(temperature=0.5, logit_bias='{"3": 1.5, "99": 1}'), [], None)
    np.testing.assert_allclose(biased, 2 * (logits + np.array([0, 0, 0, 1.5])), rtol=1e-6)
    kept = [np.isfinite(shaped_scores(logits, Options(temperature=t, min_p=0.25), [], None)).sum() for t in (1, 0.5, 2)]
    assert kept == [3, 2, 4]


@pytest.mark.parametrize("draft_tokens", [0, 3, None])
def test_penalties_can_leave_the_prompt_out_except_for_the_repetition_penalty(draft_tokens):
    options = {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.5, "max_tokens": 25}
    asked, output = request([1, 1, 1, 2, 3], penalize_prompt=False, draft_tokens=draft_tokens, **options), []
    while len(output) < 25:
        scores, seen = TARGET(asked.prompt + output), list({*asked.prompt, *output})
        scores[seen] *= np.where(scores[seen] < 0, 1.5, 1 / 1.5)
        counts = np.bincount(np.array(output, int), minlength=12)
        output.append(int((scores - (counts > 0) - 0.5 * counts).argmax()))
    assert stack_of(8).run(asked)[0] == output
    assert stack_of(8).run(replace(asked, options=Options(**options)))[0] != output
