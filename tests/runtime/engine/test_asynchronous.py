"""Asynchronous runners, whose drafts stay on the device until they are verified, with few pages or many."""

import asyncio
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.api.errors import ServerError
from specserve.runtime.speculation import planner
from specserve.runtime.text.generator import TextGenerator
from specserve.runtime.text.tokenizer import Tokenizer
from support.answers import reply_of
from support.checkpoints import END, write_tokenizer
from support.scripted import ScriptedRunner, Stack, chaotic, greedy_oracle, request

TARGET = chaotic(0)


def often_right(context):
    return TARGET(context) * (1 if len(context) % 4 else -1)


class RoundRunner(ScriptedRunner):
    is_asynchronous, drafting_seconds = True, 1e-6

    def __init__(self, rule, pages=None, polls=1, **settings):
        super().__init__(rule, pages=pages, **settings)
        self.polls, self.rounds = polls, 0

    def run(self, segments):
        filled = [self._drafted(segment) if segment.draft else segment for segment in segments]
        outputs = super().run(filled)
        for segment, output in zip(filled, outputs, strict=True):
            output.drafted = segment.tokens[-segment.draft.steps :] if segment.draft else []
        return outputs

    def launch(self, segments):
        yield from itertools.repeat(None, self.polls)
        return self.run(segments)

    def _drafted(self, segment):
        self.rounds += 1
        step, tokens = segment.draft.segment, list(segment.tokens[: -segment.draft.steps])
        assert len(step.tokens) <= 2
        for _ in range(segment.draft.steps):
            tokens.append(segment.draft.runner.run([step])[0].rows[0].token)
            step = replace(step, start=step.end, tokens=tokens[-1:], cached=[*step.cached[: step.start], *step.tokens])
        return replace(segment, tokens=tokens)


def stack_of(draft_len=256, pages=1000, slots=4, **settings):
    draft = RoundRunner(
        often_right, pages if draft_len == 256 else -(-draft_len // 4) + 2, max_seq_len=draft_len, slots=slots
    )
    stack = Stack(RoundRunner(TARGET, pages, slots=slots), draft, **settings)
    for engine, seconds in ((stack.target, 6e-3), (stack.draft, 5e-4)):  # The plans must not depend on this machine.
        engine.cost.observe(1, seconds)
        engine.cost.observe = lambda rows, seconds: None
    return stack


@st.composite
def requests(draw):
    prompt = [1, 2, 3, 4, 5, 6][: draw(st.integers(0, 6))] + draw(st.lists(st.integers(0, 11), min_size=1, max_size=18))
    most = draw(st.integers(1, 24))
    options = {
        "max_tokens": most,
        "min_tokens": draw(st.integers(0, most)),
        "frequency_penalty": draw(st.booleans()) / 2,
    }
    asked = request(
        prompt, draw(st.sampled_from([(), (7,)])), draft_tokens=draw(st.sampled_from([None, 0, 1, 5])), **options
    )
    return replace(asked, is_probe=draw(st.integers(0, 7)) == 0)


@given(
    st.lists(requests(), min_size=1, max_size=7),
    st.sampled_from([14, 256]),
    st.sampled_from([12, 20, 1000]),
    st.sampled_from([2, 7, None]),
)
def test_any_mix_of_requests_gets_the_targets_answers_within_the_budget(asked, draft_len, pages, max_num_tokens):
    stack = stack_of(draft_len, pages, max_num_tokens=max_num_tokens)

    async def serve():
        return await asyncio.gather(*map(stack.served, asked))

    assert asyncio.run(serve()) == [greedy_oracle(TARGET, each)[0] for each in asked]
    assert not stack.fallbacks
    assert max(map(sum, stack.target.runner.passes)) <= (max_num_tokens or 1000)
    assert stack.target.blocks.usage().running == stack.draft.blocks.usage().running == 0


def test_requests_that_ask_for_all_that_fits_run_together_and_give_way_as_they_grow():
    """Each could fill the cache alone."""
    stack, options = stack_of(pages=16), {"max_tokens": 60, "temperature": 1, "frequency_penalty": 0.1}
    asked = [request([seed], seed=seed, reuse_prefix=False, **options) for seed in range(4)]

    async def serve():
        tasks = [asyncio.create_task(stack.served(each)) for each in asked]
        for _ in range(10_000):
            await asyncio.sleep(0)
            if stack.scheduler._waiting and len(stack.target.runner.passes) > 4:
                break
        assert stack.scheduler._waiting
        tasks[3].cancel()  # The youngest is the one that has had to pause.
        return await asyncio.gather(*tasks[:3])

    assert asyncio.run(serve()) == Stack(ScriptedRunner(TARGET)).run_together(asked[:3])
    assert max(map(len, stack.target.runner.passes)) == 4
    assert stack.target.blocks.usage().running == 0


def test_preemption_and_pending_drafts_keep_log_probabilities_and_the_penalties_start():
    options = {"logprobs": 1, "prompt_logprobs": 0, "frequency_penalty": 2, "penalize_prompt": False}
    asked = [request([3, 1, seed], max_tokens=40, draft_tokens=3, **options) for seed in range(3)]
    names = "tokens", "logprobs", "prompt_logprobs"

    def results(stack):
        answers = stack.chunks_together(asked)
        return [[each for chunk in chunks for each in getattr(chunk, name)] for chunks in answers for name in names]

    stack = stack_of(pages=16)
    assert results(stack) == results(Stack(ScriptedRunner(TARGET)))
    assert max(map(max, stack.target.runner.passes)) > 4  # A preempted request computed its tokens again.
    assert stack.target.runner.rounds


def test_under_a_grammar_rounds_go_step_by_step(tmp_path):
    tokenizer, rule = Tokenizer(write_tokenizer(tmp_path)), chaotic(0, 259)
    stack = Stack(RoundRunner(rule, 16, vocab_size=259), RoundRunner(rule, 16, vocab_size=259))
    generator = TextGenerator(tokenizer, stack.source, 64, [END])
    replies = [reply_of(generator, "Hi", regex="([a-z]{3}, ){6}", draft_tokens=length) for length in (0, 4, None)]
    generator.close()
    assert re.fullmatch("([a-z]{3}, ){6}", replies[0].text)
    assert [(reply.text, reply.finish_reason) for reply in replies] == [(replies[0].text, "stop")] * 3
    assert replies[1].speculation.accepted == replies[1].speculation.drafted > 20
    assert not stack.target.runner.rounds


def test_a_round_is_reported_as_it_would_be_step_by_step():
    answer = greedy_oracle(TARGET, request([3, 1], max_tokens=14))[0]
    asked = request([3, 1], end_ids=[max(answer, key=answer.index)], draft_tokens=3)  # the token that comes latest
    stack = stack_of()
    whole, stepwise = (
        each.run(asked)[2][1:] for each in (stack, Stack(ScriptedRunner(TARGET), ScriptedRunner(often_right)))
    )
    assert [(c.tokens, c.finish_reason, c.round.accepted) for c in whole] == [
        (c.tokens, c.finish_reason, c.round.accepted) for c in stepwise
    ]
    assert stack.target.runner.rounds == len(whole) > 1


@pytest.mark.parametrize(("load", "fewest", "most"), [(1, 1.0, 1.1), (32, 0.05, 0.15)])
def test_under_load_a_plan_holds_for_several_rounds(monkeypatch, load, fewest, most):
    plans, plan_round = [], planner.plan_round
    monkeypatch.setattr(planner, "plan_round", lambda *arguments: plans.append(1) or plan_round(*arguments))
    stack = stack_of(pages=2000, slots=load, prompt_lookup=False)
    stack.run_together([request([seed % 12, seed // 12], max_tokens=200) for seed in range(load)])
    assert fewest <= len(plans) / stack.target.runner.rounds <= most


def test_a_draft_that_fails_to_catch_up_is_left_behind():
    stack, asked = stack_of(), request([1, 2, 3, 4], max_tokens=8, draft_tokens=2)
    stack.draft.runner.rule = lambda context: np.zeros(1)[5]
    assert stack.run(asked)[0] == greedy_oracle(TARGET, asked)[0]
    assert stack.fallbacks == [1]


def test_a_pass_that_never_ends_times_out_and_one_that_is_only_slow_does_not(monkeypatch):
    monkeypatch.setattr("specserve.runtime.engine.driver._POLL_SECONDS", 0)
    asked, target = request([1], max_tokens=3), RoundRunner(TARGET, polls=3)
    assert asyncio.run(Stack(target).served(asked)) == greedy_oracle(TARGET, asked)[0]
    is_stuck, target.timeout = [True], 0.05
    target.launch = lambda segments: (None for _ in iter(lambda: is_stuck[0], False))
    with pytest.raises(ServerError, match="gave no answer"):
        asyncio.run(Stack(target).served(asked))
    is_stuck[0] = False
