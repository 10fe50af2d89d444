"""A draft with another tokenizer under the real loop, with models whose logits the test chooses."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from specserve.runtime.engine.sampling import gumbel_noise, noise_for
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.drafters.bridged import BridgedModel
from specserve.runtime.speculation.drafters.coupling import Coupling
from specserve.runtime.speculation.drafters.lookup import PromptLookup
from specserve.runtime.speculation.loop import SpeculativeLoop
from support.bridges import STORY, bridge_between
from support.scripted import ScriptedRecurrent, ScriptedRunner, Stack, chaotic, joined, request

PROMPT = b"Tell:"
KINDS = {"trees": {"max_branches": 16}, "chains": {}, "whole drafts": {}}


@pytest.fixture(scope="module")
def bridges(tmp_path_factory):
    return functools.cache(lambda *names: bridge_between(tmp_path_factory.mktemp("pair"), *names))


def bridged(bridge, target, draft, kind, noise=noise_for, lookup=False, runner=ScriptedRunner, **keys):
    """Drafting is cheap, and verifying many rows costs little more than one."""
    stack = Stack(ScriptedRunner(target, bridge.target.size, 512, **KINDS[kind], **keys))
    stack.scheduler = Scheduler(4)
    stack.draft = LocalEngine(runner(draft, bridge.draft.size, 512, **KINDS[kind], **keys), stack.scheduler)
    stack.target = LocalEngine(stack.target.runner, stack.scheduler)
    stack.draft.gives_confidences = kind != "whole drafts"
    for engine, seconds in ((stack.draft, 0.0005), (stack.target, 0.05)):
        engine.cost.observe(1, seconds)
        engine.cost.observe = lambda *_: None
    model = BridgedModel(stack.draft, bridge, noise, lambda: pytest.fail("The draft failed."))
    stack.loop = SpeculativeLoop(stack.target, [model, *[PromptLookup()] * lookup], 8)
    return stack


def telling(side):
    """It knows the story only in its own tokenizer's tokens, as a real model is lost after a strange split."""
    script = [*side.opening, *side.encode(PROMPT), *side.encode(STORY.encode()), side.ends[0]]

    def rule(context):
        is_on_script = context == script[: len(context)] and len(context) < len(script)
        return 9 * np.eye(1, side.size, script[len(context)] if is_on_script else 9)[0]

    return rule


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names", [("wide", "narrow"), ("narrow", "wide"), ("wide", "sentencepiece")], ids="-".join)
def test_a_draft_that_knows_the_text_is_accepted_across_every_kind_of_boundary(bridges, names, kind):
    bridge = bridges(*names)
    stack = bridged(bridge, telling(bridge.target), telling(bridge.draft), kind)
    asked = request(bridge.target.encode(PROMPT), bridge.target.ends, draft_tokens=None if kind == "trees" else 8)
    tokens, reason, chunks = stack.run(asked)
    assert (bridge.target.spell(tokens).decode(), reason) == (STORY, "stop")
    # A round that is wholly right gives at least eight tokens of the tokenizer that needs more of them.
    assert len(chunks) <= 2 + max(len(tokens), len(bridge.draft.encode(STORY.encode()))) / 8


@pytest.mark.parametrize("kind", ["trees", "chains"])
def test_healing_finds_the_drafts_own_token_wherever_the_target_stops(bridges, kind):
    bridge = bridges("wide", "narrow")
    ours, story = bridge.target.encode(STORY.encode()), STORY.encode()
    stack = bridged(bridge, telling(bridge.target), telling(bridge.draft), kind)
    asked = request(bridge.target.encode(PROMPT), bridge.target.ends)
    drafter, healed = stack.loop._methods[0].open(asked), 0

    async def guess(length):
        session = drafter._bridged
        session.transcript.add([ours[length - 1]])
        session.begin([*asked.prompt, *ours[:length]])
        return (await anext(session.guesses()))[0], session.transcript

    for length in range(1, len(ours)):
        ((piece, transcript),) = stack.scheduler.complete(guess(length))
        if kind == "trees" or len(transcript.ways) == 1:  # A chain can try only one way.
            assert story.startswith(bridge.target.spell([*ours[:length], *piece.text.tokens])), length
        healed += bool(transcript.pending) and piece.path[:-1] not in map(tuple, transcript.ways)
    assert healed >= 2


def by_text(side):
    """Logits that depend on the text alone, and that give weight only to letters which join no others."""
    choices = [side.encode(letter.encode())[0] for letter in "BCDFGH"]

    def rule(context):
        logits = np.full(side.size, -30.0)
        logits[choices] = np.random.default_rng(list(side.spell(context)[-3:])).standard_normal(len(choices)) / 2
        return logits

    return rule


@pytest.mark.parametrize("kind", ["trees", "chains"])
def test_a_sampling_draft_draws_what_the_target_draws_though_their_ids_differ(bridges, kind):
    bridge = bridges("wide", "sentencepiece")
    asked = request(bridge.target.encode(PROMPT), max_tokens=90, temperature=1, seed=3)
    asked = replace(asked, options=replace(asked.options, draft_tokens=None if kind == "trees" else 8))
    coupled, greedy = (
        bridged(bridge, by_text(bridge.target), by_text(bridge.draft), kind, noise).run(asked)
        for noise in (noise_for, None)
    )
    assert coupled[0] == greedy[0]
    assert len(coupled[2]) < (40 if kind == "trees" else 13) < 45 < len(greedy[2])  # rounds


@pytest.mark.parametrize(("error", "least", "most"), [(0, 0.85, 1), (3, 0.1, 0.55)])
def test_the_noise_counts_for_less_where_the_drafts_scores_are_too_timid(error, least, most):
    """The target's logits are the draft's, made sharper and with an error of their own."""
    coupling, random, tokens = Coupling(noise_for), np.random.default_rng(0), range(5)
    for position in range(600):
        logits = random.standard_normal(5)
        scores = logits * (1 + error) + error * random.standard_normal(5) + noise_for(1, position, tokens)
        chances = (np.exp(logits) / np.exp(logits).sum()).tolist()
        _, evidence = coupling.drawn(1, position, (), [(token,) for token in tokens], chances)
        for token in tokens:
            coupling.observe(token == scores.argmax(), evidence[token])
    assert least <= coupling.trust <= most


def test_a_piece_that_changes_the_token_before_it_is_drawn_against_that_token():
    noise = {(10, 1): 0.0, (10, 2): 9.0, (11, 3): 9.0, (11, 4): 0.0}
    coupling = Coupling(lambda _, position, tokens: [noise[position, token] for token in tokens])
    (third, fourth, merged), _ = coupling.drawn(0, 10, (1,), [(1, 3), (1, 4), (2,)], [0.4, 0.4, 0.2])
    assert merged > 0.9 > 0.1 > third > 10 * fourth


def test_the_noise_for_a_few_tokens_is_the_samplers():
    tokens = [128255, 0, 7, 8, 9, 4001, 7]
    assert noise_for(2**64 - 1, 77, tokens) == gumbel_noise(2**64 - 1, 77, 128256)[tokens].tolist()


def fond_of_spaces(side, seed):
    """Random tokens, stray bytes and control tokens among them, but often those that need healing."""
    bonus = [4.0 * (piece.isspace() or piece.endswith(b"\n")) for piece in side.pieces]
    return lambda context: chaotic(seed, side.size)(context[-2:]) + bonus


@pytest.mark.parametrize(
    ("names", "kind", "runner"),
    [
        (("wide", "narrow"), "trees", ScriptedRunner),
        (("wide", "narrow"), "chains", ScriptedRecurrent),
        (("wide", "narrow"), "whole drafts", ScriptedRecurrent),
        (("sentencepiece", "wide"), "trees", ScriptedRecurrent),
        (("narrow", "strict"), "chains", ScriptedRunner),
    ],
)
def test_answers_are_plain_decodings_under_load_preemption_cancels_and_reuse(bridges, names, kind, runner, monkeypatch):
    bridge, preempted = bridges(*names), []
    preempt = Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(preempt(self)))
    rules = fond_of_spaces(bridge.target, 0), fond_of_spaces(bridge.draft, 1)
    stack = bridged(bridge, *rules, kind, lookup=True, runner=runner, pages=32 if kind == "trees" else 26)
    settings = [{}, {"temperature": 1, "seed": 1}, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2}]
    asked = [
        request([40 + index % 2] * 9, max_tokens=40, draft_tokens=length, **options)
        for index, options in enumerate(settings)
        for length in (None, 3)
    ]
    plain = [stack.run(replace(each, options=replace(each.options, draft_tokens=0)))[0] for each in asked]
    leaving, results = stack.add(asked[0]), list(map(stack.add, asked))
    for _ in range(12):
        stack.scheduler.step()
    leaving.cancel()
    stack.scheduler.complete()
    assert [joined(result.result()) for result in results] == plain
    assert preempted
    assert all(any(chunk.round for chunk in result.result()) for result in results[1::2])


def test_a_draft_that_is_far_behind_reads_a_bounded_part_in_each_round_and_stops_at_its_context(bridges, monkeypatch):
    bridge, sizes = bridges("wide", "narrow"), []
    monkeypatch.setattr("specserve.runtime.speculation.drafters.bridged._MOST_IN_A_ROUND", 1)
    encode = bridge.draft.encode
    monkeypatch.setattr(bridge.draft, "encode", lambda data, **keys: sizes.append(len(data)) or encode(data, **keys))
    stack = bridged(bridge, telling(bridge.target), telling(bridge.draft), "chains")
    stack.draft.max_seq_len, sizes[:] = 60, []
    tokens, _, chunks = stack.run(request(bridge.target.encode(PROMPT), bridge.target.ends, draft_tokens=4))
    assert bridge.target.spell(tokens).decode() == STORY
    assert max(sizes) < 40
    assert any(chunk.round for chunk in chunks)
    assert not any(chunk.round for chunk in chunks[-15:])
