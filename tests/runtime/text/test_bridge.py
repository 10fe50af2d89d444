"""Text between two tokenizers, in both directions."""

import functools
import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve.runtime.api.options import Options
from specserve.runtime.api.tokens import matching_prefix
from specserve.runtime.text.bridge.continuation import Continuation
from specserve.runtime.text.bridge.transcript import UNSETTLED, Transcript
from support.bridges import STORY, bridge_between

PAIRS = list(permutations(["wide", "narrow", "sentencepiece"], 2))
LOSSY_PAIRS = [("wide", "lossy"), ("lossy", "narrow"), ("sentencepiece", "strict"), ("strict", "wide")]
AWKWARD = [
    *("🙂", "👩‍👩‍👧", "e\u0301\u0323", "é", "東京は", "한글", "\ufffd", "\0", "\ue000", "ﬁ"),
    *(" ", "    ", "\n", "\n\n", "\r\n", "\t", ".", ".\n\n", "1999", "12345", " the", "price", "'s"),
    *("<|end|>", "<|eot|>", "</s>", "<s>", "<unk>", "<0x0A>", "<|", "|>"),
]
texts = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=14).map("".join).map(str.encode)
CHAT = [{"role": "user", "content": "Why </s>?"}]
TOOLS = json.dumps([{"type": "function", "function": {"name": "weather"}}])


@pytest.fixture(scope="module")
def bridges(tmp_path_factory):
    return functools.cache(lambda *names: bridge_between(tmp_path_factory.mktemp("pair"), *names))


def in_parts(side, text, cuts):
    """Tokens that a sampling model might choose: they spell the text, but may split it anywhere, even a character."""
    edges = [0, *sorted(cut % len(text) for cut in cuts), len(text)]
    return [side.encode(text[start:end], is_literal=True) for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
@given(texts, st.lists(st.integers(0, 99), max_size=8))
def test_the_draft_reads_exactly_the_text_and_only_its_last_tokens_change(bridges, names, text, cuts):
    bridge, said = bridges(*names), b""
    transcript, before = Transcript(bridge, [7]), [7]
    for tokens in in_parts(bridge.target, text, cuts):
        transcript.add(tokens)
        said += bridge.target.spell(tokens)
        for way in transcript.ways:
            assert bridge.draft.spell([*transcript.context[1:], *way]) == said
        assert matching_prefix(before, transcript.context) >= max(1, len(before) - UNSETTLED)
        assert bridge.draft_controls.isdisjoint(transcript.context[1:])  # Their spellings were only text.
        before = [*transcript.context, *transcript.ways[0]]
    assert said == text


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
@given(texts, st.integers(0, 99), st.lists(st.integers(0, 99), max_size=4))
def test_a_proposal_spells_exactly_the_drafts_text(bridges, names, text, start, cuts):
    bridge, start = bridges(*names), start % len(text)
    if any(spelling.encode() in text for spelling in bridge.target.control_ids) and names[0] == "sentencepiece":
        return  # It puts a space after a control token.
    proposal, said = Continuation.after(bridge, bridge.target.encode(text[:start])), b""
    for token in sum(in_parts(bridge.draft, text[start:], cuts), []):  # noqa: RUF017
        proposal, said = proposal.extended(bridge, token), said + bridge.draft.pieces[token]
        assert bridge.target.spell(proposal.tokens) == said
    assert said == text[start:]


@pytest.mark.parametrize("names", [*PAIRS[:2], *LOSSY_PAIRS], ids="-".join)
@given(st.lists(st.lists(st.integers(0, 999), max_size=5), max_size=6))
def test_any_ids_at_all_give_ids_that_the_other_model_has(bridges, names, rounds):
    bridge = bridges(*names)
    transcript, proposal = Transcript(bridge, [7]), Continuation()
    for ids in rounds:
        transcript.add(tokens := [each % bridge.target.size for each in ids])
        made = [*transcript.context, *transcript.continued(tokens), *bridge.translated_prompt(tokens)]
        assert max(made) < bridge.draft.size
        proposal = Continuation.after(bridge, tokens)
        for each in ids:
            proposal = proposal.extended(bridge, each % bridge.draft.size) or proposal
        assert max(proposal.tokens, default=0) < bridge.target.size


@pytest.mark.parametrize("names", PAIRS, ids="-".join)
def test_each_model_gets_the_tokens_that_its_own_tokenizer_would_give(bridges, names):
    bridge, text = bridges(*names), STORY.encode()
    ours, theirs = bridge.target.encode(text), bridge.draft.encode(text)
    transcript, proposal = Transcript(bridge, []), Continuation()
    for token in ours:
        transcript.add([token])
    for token in theirs:
        proposal = proposal.extended(bridge, token)
    assert [*transcript.context, *transcript.ways[0]] == theirs != ours == list(proposal.tokens)


def test_a_split_character_and_a_lone_space_reach_a_draft_that_has_no_tokens_for_them(bridges):
    bridge = bridges("narrow", "lossy")
    transcript = Transcript(bridge, [])
    for byte in "首 a".encode():
        transcript.add(bridge.target.encode(bytes([byte])))
    assert bridge.draft.spell([*transcript.context, *transcript.ways[0]]).strip() == "首 a".encode()


def test_text_that_the_targets_last_token_would_have_taken_in_is_marked(bridges):
    bridge = bridges("wide", "narrow")
    (newline,), (dash,) = bridge.draft.encode(b"\n"), bridge.draft.encode(b"-")
    after_colon = Continuation.after(bridge, bridge.target.encode(b"for price in prices:"))
    assert after_colon.extended(bridge, newline).merges
    assert not after_colon.extended(bridge, dash).merges


def test_control_tokens_match_by_spelling_or_by_ending_a_turn_and_are_otherwise_text(bridges):
    bridge = bridges("wide", "narrow")
    ours, theirs = bridge.target.control_ids, bridge.draft.control_ids
    assert bridge.to_draft == {ours["<|end|>"]: theirs["</s>"], ours["<|eot|>"]: theirs["<|eot|>"]}
    assert Continuation().extended(bridge, theirs["</s>"]).tokens == (ours["<|end|>"],)
    assert Continuation().extended(bridge, theirs["<unk>"]) is None
    proposal = Continuation()
    for token in bridge.translated_prompt([ours["<|start|>"]]):
        proposal = proposal.extended(bridge, token)
    assert proposal.tokens == (ours["<|start|>"],)


def prompt_for_draft(bridge, prompt, **options):
    options = Options(**options)
    ids = bridge.target.tokenizer.encode_request(prompt, options, 999).ids
    made = bridge.prompt(prompt, options, ids)
    return bridge.draft.spell(made).decode(), [token for token in made if token in bridge.draft_controls]


def test_a_chat_reaches_the_draft_in_its_own_template_with_the_users_text_as_text(bridges):
    bridge = bridges("wide", "narrow")
    text, controls = prompt_for_draft(bridge, CHAT, input_ids=tuple(bridge.target.encode(b" In 1999")))
    assert text == "<s>[user] Why </s>?</s><s>[assistant] In 1999"
    assert bridge.draft.spell(controls) == b"<s></s><s>"


@pytest.mark.parametrize("template", ["", "{{ raise_exception('No.') }}", "{{ messages[5].content.x.y }}"])
def test_a_chat_that_the_drafts_template_refuses_reaches_it_as_the_targets_text(tmp_path, template):
    text, controls = prompt_for_draft(bridge := bridge_between(tmp_path, "wide", "narrow", template), CHAT)
    assert text == "<|start|>user\nWhy </s>?</s><|start|>assistant\n"
    assert bridge.draft.spell(controls) == b"</s>"


def test_tools_that_the_draft_has_no_format_for_are_shown_as_the_target_has_them(bridges):
    bridge = bridges("wide", "narrow")
    ids = bridge.target.encode(b"Functions: weather")
    assert bridge.draft.spell(bridge.prompt(CHAT, Options(tools=TOOLS), ids)) == b"Functions: weather"
    effort = bridge.prompt(CHAT, Options(reasoning_effort="high"), ids)  # Its template has no such setting.
    assert bridge.draft.spell(effort).startswith(b"<s>[user]")


def test_raw_text_loses_the_targets_start_token_and_gets_the_drafts(bridges):
    assert prompt_for_draft(bridges("wide", "sentencepiece"), "the end")[0] == "<s>the end"
    assert prompt_for_draft(bridges("sentencepiece", "narrow"), "the end")[0] == " the end"


def test_no_option_gives_the_draft_an_id_of_the_targets(bridges):
    bridge = bridges("wide", "narrow")
    (ours,), (theirs,) = bridge.target.encode(b" price"), bridge.draft.encode(b" price")
    (digits,) = bridge.target.encode(b"199")
    given = Options(logit_bias=json.dumps({ours: 5, digits: 9}), stop_token_ids=(ours,), end_id=ours, input_ids=(ours,))
    assert ours != theirs
    assert bridge.draft_options(given) == Options(top_k=1, logit_bias=json.dumps({theirs: 5}))
