"""Grammars, biases and penalties on an engine, in process: the real loop and session over the stand-in's decoder."""

import asyncio
import functools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from specserve import ServerError, UnsupportedOption
from specserve.runtime.api.manifest import EngineEntry, TensorRtEngine
from specserve.runtime.backends.tensorrt import requests
from specserve.runtime.backends.tensorrt.engine import BlsEngine
from specserve.runtime.backends.tensorrt.requests import check_bias
from specserve.runtime.backends.tensorrt.session import BlsSession
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.loop import SpeculativeLoop
from standins.decoder import Decoder
from support.distribution import p_value
from support.scripted import joined, request

SIZE, END, PROMPT = 6, 5, [0, 1, 1, 3]
ENGINES = {
    "plain": {},
    "float16": {"dtype": "float16"},
    "padded by awq": {"own": 8, "padded": 8},
    "padded by ranks": {"padded": 8},
}


@functools.cache
def logits_after(last_two, seed=0):
    return np.random.default_rng([seed, *last_two]).standard_normal(SIZE)


def target(context):
    return logits_after(tuple(context[-2:])) + 3


def draft(context):
    return target(context) + logits_after(tuple(context[-2:]), 1) / 2


def tilted(context):
    """A third of its weight is on the tokens before 3, so a random number that is used twice shows in few samples."""
    return np.log([0.15, 0.1, 0.08, 0.25, 0.4, 0.02]) + logits_after(tuple(context[-2:])) / 10


def fond_of_one(context):
    return np.log([0.05, 0.8, 0.05, 0.04, 0.03, 0.03]) + logits_after(tuple(context[-2:])) / 10


class Rule:
    """A constraint whose mask is a function of the output."""

    lark, param, is_complete, is_slow = "", "regex", False, False

    def __init__(self, allowed):
        self.allowed, self.output = allowed, []

    def mask(self, path=()):
        mask = np.zeros(SIZE, bool)
        mask[self.allowed([*self.output, *path])] = True
        return mask

    def legal_length(self, tokens):
        return next((i for i, token in enumerate(tokens) if not self.mask(tokens[:i])[token]), len(tokens))

    def forced(self, path=(), most=1):
        only = self.allowed([*self.output, *path])
        return only + self.forced([*path, *only], most - 1) if most and len(only) == 1 and only != [END] else []

    def advance(self, tokens):
        self.output += tokens


def two_of_six(_):
    return [3, 4]


def winding(output):
    """It forces some tokens, and may end from the twentieth on."""
    if len(output) % 7 == 3:
        return [sum(output) % END]
    return [token for token in range(END + (len(output) >= 20)) if (token + sum(output)) % 3]


class Model:
    """In place of `EngineModel`."""

    streams = True

    def __init__(self, rule, own=SIZE, padded=SIZE, dtype="float32"):
        self.rule, self.shape, self.calls = rule, (own, padded, dtype), []
        details = TensorRtEngine("target", "1.2.1", None, [0, 1], padded, dtype, 1)
        entry = EngineEntry("model", None, ".", "none", SIZE, 4096, details, {"takes_bias": own == padded})
        self.engine = BlsEngine(entry, self, 1)

    def on_thread(self, work):
        return work

    async def stream(self, tensors):
        for token in await self.fetch(tensors):
            yield [token]

    async def fetch(self, tensors):
        self.calls.append(tensors)
        decoder, tokens = Decoder(tensors, *self.shape, neighbour=[2, 2, 4]), tensors["input_ids"][0].tolist()
        drafts, made = tensors["draft_input_ids"][0].tolist() if "draft_input_ids" in tensors else [], []
        for _ in range(1 if drafts else tensors["request_output_len"].item()):
            rows = (self.rule(tokens + made + drafts[:row]) for row in range(len(drafts) + 1))
            made += decoder.decide(rows, tokens + made, drafts, tensors.get("draft_logits"))
        return made


class Pair:
    def __init__(self, rule=target, **shape):
        self.target, self.draft = Model(rule, **shape), Model(draft if rule is target else rule, **shape)
        self.draft.engine.details = replace(self.draft.engine.details, triton_model="draft")
        self.failures = []
        methods = [DraftModel(self.draft.engine, SIZE, lambda: self.failures.append(1))]
        self.loop = SpeculativeLoop(self.target.engine, methods, max_draft_tokens=4)

    def answers(self, seeds, allowed=None, **options):
        async def answer(seed):
            asked = replace(
                request(PROMPT, [END] if allowed else [], seed=seed, **options), constraint=allowed and Rule(allowed)
            )
            return joined([chunk async for chunk in self.loop.generate(asked)])

        async def all_of_them():
            return [await answer(seed) for seed in seeds]

        found = asyncio.run(all_of_them())
        assert not self.failures
        return found


def scores_after(output, allowed=None, rule=target, **keywords):
    """What the options mean, written with no thought of an engine."""
    options, context = request(PROMPT, **keywords).options, PROMPT + output
    scores = np.array([logit + options.biases.get(token, 0) for token, logit in enumerate(rule(context))])
    scores /= options.effective_temperature
    for token in set(context):
        scores[token] *= options.repetition_penalty ** (1 if scores[token] < 0 else -1)
    for token, count in Counter(context if options.penalize_prompt else output).items():
        scores[token] -= options.presence_penalty + options.frequency_penalty * count
    scores = np.where(Rule(allowed).mask(output), scores, -np.inf) if allowed else scores
    best = np.argsort(-scores)[: options.top_k or None]
    chances = np.exp(scores[best]) / np.exp(scores[best]).sum()
    return np.where(np.isin(range(SIZE), best[chances.cumsum() - chances < options.top_p]), scores, -np.inf)


def greedy_answer(allowed=None, **options):
    output = []
    while len(output) < options["max_tokens"]:
        token = int(scores_after(output, allowed, **options).argmax())
        if allowed and token == END:
            break
        output.append(token)
    return output


def fit(samples, rule, allowed=None, **options):
    """The p-value of the answers against the exact distribution."""
    exact = {(): 1.0}
    for _ in range(options["max_tokens"]):
        weights = {answer: np.exp(scores_after(list(answer), allowed, rule, **options)) for answer in exact}
        exact = {
            (*answer, token): exact[answer] * weight / each.sum()
            for answer, each in weights.items()
            for token, weight in enumerate(each)
            if weight
        }
    found = p_value(Pair(rule).answers(range(samples), allowed, **options), exact)
    print(f"p = {found:.3g} over {samples} answers")
    return found


@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_samples_under_a_grammar_have_the_masked_distribution(draft_tokens, monkeypatch):
    options = {"rule": tilted, "allowed": two_of_six, "draft_tokens": draft_tokens, "temperature": 0.9, "max_tokens": 3}
    assert fit(200, **options) > 0.01

    def with_the_same_seed(asked, engine, tokens):
        return requests.generation(asked, engine, tokens, 1, False)

    with monkeypatch.context() as patch:
        patch.setattr(requests, "masked_token", with_the_same_seed)
        assert fit(200, **options) < 0.01

    async def with_no_redraw(session, tokens, made, mask):
        return made, len(made)

    monkeypatch.setattr(BlsSession, "_sift", with_no_redraw)
    assert fit(60, **options) < 0.01


def steep(context):
    """The second token crosses a top_p of 0.9, and the third falls outside it unless a mask removes the second."""
    return np.log([0.7, 0.22, 0.07, 0.006, 0.003, 0.001]) + logits_after(tuple(context[-2:])) / 50


def changing(output):
    return [0, 1, 3] if output[-1:] == [2] or len(output) == 3 else [0, 2, 3]


@pytest.mark.parametrize("draft_tokens", [0, 3])
@pytest.mark.parametrize("cut", [{"top_p": 0.95}, {"top_k": 2}, {"top_k": 2, "top_p": 0.92}], ids=str)
def test_top_k_and_top_p_cut_the_masked_distribution(cut, draft_tokens):
    assert fit(250, steep, changing, draft_tokens=draft_tokens, temperature=1, max_tokens=4, **cut) > 0.01


def test_a_cut_under_a_grammar_speculates_while_the_mask_stays_the_same():
    pair = Pair(steep)
    pair.answers([0], lambda _: [0, 2, 3], draft_tokens=4, temperature=1, top_p=0.95, max_tokens=40)
    assert len(pair.target.calls) <= 20


@pytest.mark.parametrize("draft_tokens", [0, 2])
@pytest.mark.parametrize("top_k", [0, 4])
def test_the_token_that_crosses_top_p_keeps_its_whole_probability(draft_tokens, top_k):
    options = {"draft_tokens": draft_tokens, "temperature": 1, "top_k": top_k, "top_p": 0.75, "max_tokens": 2}
    assert fit(200, steep, **options) > 0.01


@pytest.mark.parametrize("draft_tokens", [0, 3, None])
@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_penalty_never_counts_another_requests_tokens(penalty, draft_tokens):
    options = {"max_tokens": 24, "draft_tokens": draft_tokens, penalty: 1.5}
    assert Pair().answers([0], **options) == [greedy_answer(**options)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("draft_tokens", [0, 3, None])
def test_greedy_is_masked_greedy(engine, draft_tokens):
    for penalties in ({}, {"frequency_penalty": 0.25, "repetition_penalty": 1.25}):
        options = {"max_tokens": 40, "draft_tokens": draft_tokens, **penalties}
        assert Pair(**ENGINES[engine]).answers([0], winding, **options) == [greedy_answer(winding, **options)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("temperature", [2e-5, 100])
def test_the_mask_holds_at_any_temperature_when_the_model_wants_nothing_legal(engine, temperature):
    def stubborn(context):
        return np.array([60000, -30, -20, 60000, -40, 60000])

    (answer,) = Pair(stubborn, **ENGINES[engine]).answers([0], lambda _: [1, 2], temperature=temperature, max_tokens=20)
    # In float16 the engine clamps every score that a tiny temperature makes, so the best legal one is lost.
    assert set(answer) <= ({2} if temperature < 1 and engine != "float16" else {1, 2})
    assert len(answer) == 20


def test_logits_that_the_mask_cannot_beat_are_an_error_and_never_an_illegal_answer():
    def overflowing(context):
        return np.full(SIZE, -np.inf)

    with pytest.raises(ServerError, match="chose no token that regex allows"):
        Pair(overflowing).answers([0], lambda _: [1, 2], max_tokens=2, draft_tokens=0)


def test_a_seeded_request_repeats_and_no_two_calls_share_a_seed():
    pair = Pair()
    (first,) = pair.answers([7], winding, temperature=1, max_tokens=40)
    seeds = [call["seed"].item() for call in pair.target.calls]
    assert len(set(seeds)) == len(seeds)
    assert [first, first] == pair.answers([7, 7], winding, temperature=1, max_tokens=40)
    assert [first] != pair.answers([8], winding, temperature=1, max_tokens=40)


@pytest.mark.parametrize(("allowed", "most_calls", "most_steps"), [([0, 1], 20, 200), ([1, 2], 230, 240)])
def test_plain_runs_are_long_while_the_model_obeys_and_short_while_it_does_not(allowed, most_calls, most_steps):
    def single_minded(context):
        return np.eye(SIZE)[0]

    pair = Pair(single_minded)
    pair.answers([0], lambda _: allowed, max_tokens=200, draft_tokens=0)
    assert len(pair.target.calls) <= most_calls
    assert sum(call["request_output_len"].item() for call in pair.target.calls) <= most_steps


def test_a_draft_that_starts_illegally_is_drawn_again_so_that_there_is_a_proposal():
    pair = Pair()
    pair.answers(
        [0], lambda output: np.argsort(draft(PROMPT + output)[:END])[:2].tolist(), max_tokens=9, draft_tokens=2
    )
    assert sum("draft_input_ids" in call for call in pair.target.calls) >= 4


@pytest.mark.parametrize("draft_tokens", [0, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": '{"1": -100, "4": 0.75}', "frequency_penalty": 0.25},
        {"penalize_prompt": False, "frequency_penalty": 0.5},
        {"penalize_prompt": False, "presence_penalty": 2.0},
        {"penalize_prompt": False, "presence_penalty": -1.0, "frequency_penalty": 0.5, "logit_bias": '{"3": 1}'},
        {"penalize_prompt": False, "presence_penalty": 2.0, "temperature": 0.5, "top_k": 1},
        {"penalize_prompt": False, "presence_penalty": 2.0, "frequency_penalty": 0.25, "allowed": winding},
    ],
)
def test_a_bias_and_penalties_that_spare_the_prompt_give_the_right_greedy_answer(options, draft_tokens):
    options = {"max_tokens": 24, "draft_tokens": draft_tokens, **options}
    expected = greedy_answer(**options)
    assert expected != greedy_answer(**options | {"penalize_prompt": True, "logit_bias": None})
    assert Pair().answers([0], **options) == [expected]


def test_samples_with_penalties_that_spare_the_prompt_have_the_right_distribution():
    penalties = {"penalize_prompt": False, "presence_penalty": 3.0, "frequency_penalty": 0.5}
    options = {"rule": fond_of_one, "draft_tokens": 2, "temperature": 0.75, "max_tokens": 3, **penalties}
    assert fit(120, **options) > 0.01


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ("padded by ranks", {"logit_bias": '{"1": 1}'}, "logit_bias is .* 2 GPUs do not split the vocabulary"),
        ("padded by ranks", {"frequency_penalty": 1.0}, "frequency_penalty is 1.0, which needs a bias"),
        (
            "plain",
            {"presence_penalty": 1.0, "repetition_penalty": 1.5},
            "repetition_penalty is 1.5, .* presence_penalty",
        ),
    ],
)
def test_what_a_bias_cannot_carry_is_refused_by_name(engine, options, message):
    engine = Model(target, **ENGINES[engine]).engine
    with pytest.raises(UnsupportedOption, match=message) as caught:
        check_bias(request(PROMPT, penalize_prompt=False, **options), engine.details, engine.takes_bias)
    assert caught.value.param == message.split()[0]
    check_bias(request(PROMPT, **options | {"logit_bias": None}), engine.details, engine.takes_bias)
