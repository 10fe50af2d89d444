"""The whole engine on models with recurrent layers, whose answers must always be those of plain decoding."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from specbuild import LocalClient
from specserve.runtime.backends.torch import recurrent_obstacle
from specserve.runtime.engine.scheduler import Scheduler
from support.commands import write_recipe
from support.recurrent_models import COMMONEST, OTHERS, uncached_logits, write_recurrent
from support.scripted import ScriptedRunner, Stack, joined, request
from support.transformers_models import load

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(recurrent_obstacle()), reason="transformers is too old.")]

TEXT = np.random.default_rng(0).integers(0, 256, 200).tolist()
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 5}


def families(*quick):
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.full) for each in (*COMMONEST, *OTHERS)]


def plain(model, asked):
    """The answer of transformers' passes with no cache, and so with no state to get wrong."""
    runner = ScriptedRunner(lambda context: uncached_logits(model, context)[-1], vocab_size=264)
    return Stack(runner, prompt_lookup=False).run(replace(asked, options=replace(asked.options, draft_tokens=0)))[0]


def erring(folder):
    """The same model with noise in its weights, so that some of its drafts are accepted and some are not."""
    runner, noise = load(folder), torch.Generator().manual_seed(0)
    for weight in runner._lm.parameters():
        weight *= 1 + 0.06 * torch.randn(weight.shape, generator=noise).to(weight)
    return runner


@pytest.mark.parametrize("drafter", ["lookup", "model"])
@pytest.mark.parametrize(
    "family", ["lfm2", *(pytest.param(each, marks=pytest.mark.full) for each in ("qwen3.5", "nemotron-3", "jamba"))]
)
def test_answers_are_plain_decodings_under_load_cancels_preemption_and_reuse(tmp_path, monkeypatch, family, drafter):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(1) or preempt(self))
    model, target = write_recurrent(tmp_path, family), load(tmp_path)
    target.pages = 6  # Three of these prompts fit, but not with their answers.
    stack = Stack(target, erring(tmp_path) if drafter == "model" else None, prompt_lookup=drafter == "lookup")
    # A bias towards a few tokens makes the answers repeat themselves, so that lookup is sometimes right.
    bias = {"logit_bias": json.dumps(dict.fromkeys(TEXT[:3], 30.0))} if drafter == "lookup" else {}
    asked = [
        request([*TEXT[:52], *TEXT[60 + n : 64 + 2 * n]], max_tokens=20, draft_tokens=2 + n, **bias, **options)
        for n, options in enumerate([{}, SAMPLED, {}, SAMPLED, {}])
    ]
    results = list(map(stack.add, asked))
    for _ in range(5 if drafter == "lookup" else 12):
        stack.scheduler.step()
    assert results[0].cancel()
    stack.scheduler.complete()
    answers = [*stack.chunks_together(asked[:1]), *(each.result() for each in results[1:])]
    assert list(map(joined, answers)) == [plain(model, each) for each in asked]
    chunks = [chunk for answer in answers for chunk in answer]
    rounds = [chunk.round for chunk in chunks if chunk.round]
    assert 0 < sum(each.accepted for each in rounds) < sum(each.drafted for each in rounds)
    assert preempted
    assert any(chunk.cached_tokens for chunk in chunks)
    assert not stack.fallbacks


@pytest.mark.parametrize("family", families("qwen3.5"))
def test_what_check_passes_is_served_and_its_next_turn_resumes_from_a_state(tmp_path, family):
    model = write_recurrent(folder := tmp_path / "model", family)
    spec, limits = {"model": str(folder), "dtype": "float32"}, {"max_seq_len": 128, "max_batch_size": 2}
    options, prompt = {"max_tokens": 12, "end_id": -1, "draft_tokens": 3}, TEXT[:40]
    with LocalClient(write_recipe(tmp_path, spec, spec, backend="torch", limits=limits)) as client:
        first = client.generate("", input_ids=prompt, **options)
        longer = [*prompt, *first.token_ids, *TEXT[100:105]]
        second = client.generate("", input_ids=longer, **options)
    for tokens, reply in ((prompt, first), (longer, second)):
        logits = uncached_logits(model, [*tokens, *reply.token_ids])
        assert reply.token_ids == logits[len(tokens) - 1 : -1].argmax(1).tolist()
        assert reply.speculation.accepted == reply.speculation.drafted > 0  # So the draft's state is right too.
    assert len(prompt) + 8 <= second.usage.cached_tokens < len(prompt) + 12
