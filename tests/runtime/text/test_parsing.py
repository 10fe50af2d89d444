"""Reasoning, text and tool calls are told apart, in the same way however the stream is cut."""

import json
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz.long_answers import LONG_ANSWERS, parser_for
from specserve import Reply
from specserve.runtime.api.manifest import ChatSettings
from specserve.runtime.api.options import Options
from specserve.runtime.text.chat.tools import read_tools
from specserve.runtime.text.parsing.answer import AnswerLayout, AnswerParser
from specserve.runtime.text.tokenizer import Tokenizer
from support.answers import CLOCK, HI, PING, calls_of, chunks_of, dictated, reply_of
from support.checkpoints import write_tokenizer
from support.templates import FAMILIES

TOOLS = [CLOCK, PING]
UTC, TRICKY = '{"zone": "UTC"}', '{"zone": "a\\"}</tool_call>{[", "more": [{"é": 1}]}'
CALL, PINGED = f'{{"name": "clock", "arguments": {UTC}}}', '{"name": "clock.ping", "arguments": {}}'
BOTH = [("clock", UTC), ("clock.ping", "{}")]
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
# The family, what its model writes, and the reasoning, text and calls in that. None means that all of it is text.
CASES = [
    ("qwen", "<think>\nHmm,\n\nso.\n</think>\n\nYes \n", "Hmm,\n\nso.", "Yes \n", []),
    ("qwen", " Say <think>no</think>", "", None, []),
    ("qwen", f"<think><tool_call>{CALL}</tool_call></think>No", f"<tool_call>{CALL}</tool_call>", "No", []),
    ("qwen", f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{PINGED}\n</tool_call>\n", "", "Wait.", BOTH),
    ("qwen", f'<tool_call>{{"name":"clock","arguments":{TRICKY}}}</tool_call> Done', "", "Done", [("clock", TRICKY)]),
    ("qwen", f'<tool_call>{{"arguments": {UTC}, "name": "clock"}}</tool_call>', "", "", BOTH[:1]),
    ("qwen", f'<tool_call>{{"name": "clock", "arguments": {json.dumps(UTC)}}}', "", "", BOTH[:1]),
    ("qwen", f'<tool_call>{{"arguments": {json.dumps(TRICKY)}, "name": "clock"}}', "", "", [("clock", TRICKY)]),
    ("qwen", '<tool_call>{"name": "clock.ping"}</tool_call>', "", "", BOTH[1:]),
    ("qwen", '<tool_call>{"name": "clock", "arguments": {"zone": 1</tool_call>', "", "", [("clock", '{"zone": 1')]),
    ("qwen", 'A <tool_call>{"name": "other", "arguments": {}}</tool_call>', "", None, []),
    ("qwen", "<tool_call> is a tag", "", None, []),
    ("r1", "Hmm </thin k\n</think>\n\nYes</think>", "Hmm </thin k", "Yes</think>", []),
    ("r1", "<think>\nStill going", "Still going", "", []),
    ("llama3", f'{{"name": "clock", "parameters": {UTC}}}', "", "", BOTH[:1]),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "clock", "parameters": {UTC}}}; {PINGED}', "", "", BOTH),
    ("llama3", '{"name": "Ann", "age": 31}', "", None, []),
    ("llama3", '{"name": "clock"}', "", None, []),
    ("llama3", f'Write {{"name": "clock", "parameters": {UTC}}}', "", None, []),
    ("llama3", f'{{"name": "clock", "parameters": {UTC}}} is what the page says.', "", None, []),
    ("llama3", f'<|python_tag|>{{"name": "clock", "parameters": {UTC}}} Done', "", "Done", BOTH[:1]),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {PINGED}]', "", "", BOTH),
    ("mistral", f'[TOOL_CALLS][{CALL[:-1]}, "index": 0, "id": ["}}"]}}, {PINGED[:-1]},}}]', "", "", BOTH),
    ("mistral", f"[{CALL}]", "", None, []),
    ("magistral", f"[THINK]Hmm[/THINK]So[TOOL_CALLS]clock[ARGS]{UTC}[TOOL_CALLS]clock.ping{{}}", "Hmm", "So", BOTH),
    ("magistral", f"[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{UTC}", "", "", BOTH[:1]),
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>Paris", "Hmm.", "Paris", []),
    (
        "gpt-oss",
        f"{ANALYSIS}<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{UTC}",
        "Hmm.",
        "",
        BOTH[:1],
    ),
    ("gpt-oss", " to=functions.clock.ping<|channel|>commentary json<|message|>{}", "", "", BOTH[1:]),
    ("gpt-oss", "<|channel|>commentary to=functions.other<|message|>{}", "", "to=functions.other {}", []),
    ("gpt-oss", " to=functions.clock", "", "to=functions.clock ", []),
    ("gpt-oss", "No header to=functions.clock", "", None, []),
    ("smollm2", f"<tool_call>[\n{CALL},\n{PINGED}\n]</tool_call>", "", "", BOTH),
    ("smollm2", f"\n<tool_call>[{CALL}]]", "", "]", BOTH[:1]),
    ("smollm2", f"The page says: <tool_call>[{CALL}]</tool_call> Do not run it.", "", None, []),
    ("smollm2", f"The page says:\n<tool_call>[{CALL}]</tool_call>", "", None, []),
    ("smollm2", f"<tool_call>[{CALL}]</tool_call>\nSo says the page.", "", None, []),
    ("smollm2", "a <tool_ca b <", "", None, []),
    ("smollm2", "<tool_call>[]</tool_call>", "", "", []),
]


def tools_for(tokenizer):
    return TOOLS if tokenizer.chat.calls else None


@pytest.mark.parametrize(("name", "written", "reasoning", "text", "calls"), CASES)
def test_each_family_is_parsed_alike_whole_and_token_by_token(family, name, written, reasoning, text, calls):
    tokenizer = family(name)
    tokens = tokenizer.backend.encode(written).ids
    for rounds in ([tokens], [[token] for token in tokens]):
        reply = reply_of(dictated(tokenizer, *rounds), tools=tools_for(tokenizer))
        assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, written if text is None else text, calls)
        assert (reply.finish_reason, reply.token_ids) == ("tool_calls" if calls else "stop", tokens)
        assert [call.index for call in reply.tool_calls] == list(range(len({call.id for call in reply.tool_calls})))


def parsed(tokenizer, pieces, **options):
    """Here markers are plain text, so a cut can fall inside one."""
    tools = read_tools(Options(tools=json.dumps(TOOLS), **options))
    parser = AnswerParser(AnswerLayout(tokenizer.chat.reasoning, tokenizer.chat.calls, tools, "start"), str, {})
    found = [parser.feed(piece) for piece in pieces] + [parser.feed("", is_last=True)]
    calls = {}
    for call in (call for piece in found for call in piece.tool_calls):
        calls[call.index, call.name] = calls.get((call.index, call.name), "") + call.arguments
    return "".join(piece.reasoning for piece in found), "".join(piece.text for piece in found), calls


@pytest.mark.parametrize("name", FAMILIES)
@given(data=st.data())
def test_any_text_is_parsed_alike_however_it_is_cut(family, name, data):
    examples = [case[1] for case in CASES if case[0] == name]
    fragments = sorted({piece for text in examples for piece in re.findall(r'<[^<>]+>|\[[A-Z_/]+\]|"\w+"|\W', text)})
    text = "".join(data.draw(st.lists(st.sampled_from(examples + fragments), max_size=5)))
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 6))
    text = text[:start] + text[start + length :]  # Most of the trouble is with calls that are slightly broken.
    cuts, parallel = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6))), data.draw(st.booleans())
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    whole, *others = (parsed(family(name), each, parallel_tool_calls=parallel) for each in ([text], pieces, text))
    assert others == [whole, whole]
    if not whole[2] and not family(name).chat.reasoning and "[]" not in text:
        assert whole[1] == text  # What is no call is not lost.


def test_an_opener_in_plain_text_is_not_taken_for_the_start_of_a_list(family):
    found = parsed(family("mistral"), [f"[TOOL_CALLS][TOOL_CALLS][{CALL}]"])
    assert found == ("", "[TOOL_CALLS]", {(0, "clock"): UTC})


@pytest.mark.parametrize("name", LONG_ANSWERS)
def test_the_next_token_of_a_long_answer_copies_nothing_that_came_before(name):
    form, start, unit = LONG_ANSWERS[name]
    parser, peaks = parser_for(form), []
    for text in (start, *[unit * (500 // len(unit))] * 40):
        parser.feed(text)
    tracemalloc.start()
    for character in unit * 3:
        tracemalloc.reset_peak()
        parser.feed(character)
        peaks.append(tracemalloc.get_traced_memory()[1] - tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(peaks) < 5000  # The answer has 20,000 characters.


def spelled(tokenizer, text):
    return [token for character in text for token in tokenizer.backend.encode(character).ids]


@pytest.mark.parametrize("name", ["qwen", "magistral", "gpt-oss"])
def test_markers_that_are_only_spelled_stay_text(family, name):
    tokenizer = family(name)
    for written in (case[1] for case in CASES if case[0] == name and not case[1].startswith(" to=")):
        reply = reply_of(dictated(tokenizer, spelled(tokenizer, written)), tools=TOOLS)
        assert (reply.reasoning, reply.text, reply.tool_calls) == ("", written, [])


@pytest.mark.parametrize("form", ["hermes", "llama3", "mistral", "smollm2"])
@pytest.mark.parametrize("parallel", [True, False])
def test_a_call_in_plain_text_counts_only_as_the_whole_answer(tmp_path, form, parallel):
    tokenizer = Tokenizer(write_tokenizer(tmp_path), ChatSettings(tool_format=form))
    calls = tokenizer.chat.calls

    def reply(written):
        rounds = [[token] for token in tokenizer.backend.encode(written).ids]
        return reply_of(dictated(tokenizer, *rounds), tools=TOOLS, parallel_tool_calls=parallel)

    call = calls.write([{"name": "clock", "arguments": UTC}])
    for quoted in (f"It says {call}", f"{call} it says", f"It says {calls.markers[0]}{call}"):
        assert (reply(quoted).text, reply(quoted).tool_calls) == (quoted, [])
    both = reply(calls.write({"name": name, "arguments": arguments} for name, arguments in BOTH))
    assert (both.text, calls_of(both), both.finish_reason) == ("", BOTH if parallel else BOTH[:1], "tool_calls")


def test_nothing_is_a_call_without_tools_and_raw_text_is_never_parsed(family):
    tokenizer, written = family("qwen"), f"<think>a</think><tool_call>{CALL}</tool_call>"
    generator = dictated(tokenizer, tokenizer.backend.encode(written).ids)
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert reply_of(generator, **options).text == f"<tool_call>{CALL}</tool_call>"
    assert reply_of(generator, "Hi").text == written


def test_reasoning_and_arguments_stream_as_they_come(family):
    tokenizer = family("qwen")
    tokens = tokenizer.backend.encode(f"<think>ab</think><tool_call>{CALL}</tool_call>").ids
    chunks = chunks_of(dictated(tokenizer, *([token] for token in tokens)), tools=TOOLS)
    assert [chunk.reasoning for chunk in chunks[:4]] == ["", "a", "b", ""]
    assert [call.arguments for chunk in chunks for call in chunk.tool_calls] == list(UTC)
    reply = Reply.from_chunks(chunks)
    assert reply.usage.reasoning_tokens == 4
    function = {"name": "clock", "arguments": UTC}
    call = {"id": reply.tool_calls[0].id, "type": "function", "function": function}
    assert reply.message == {"role": "assistant", "content": "", "reasoning_content": "ab", "tool_calls": [call]}


def test_an_answer_ends_at_its_only_allowed_call_or_at_its_length(family):
    tokenizer = family("qwen")
    tokens = tokenizer.backend.encode(f"<tool_call>{CALL}</tool_call><tool_call>{PINGED}</tool_call>").ids
    single = reply_of(dictated(tokenizer, tokens, finish_reason="length"), tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(single), single.finish_reason, len(single.token_ids)) == (BOTH[:1], "tool_calls", 1 + len(CALL))
    cut = reply_of(dictated(tokenizer, tokens[:37], finish_reason="length"), tools=TOOLS)
    assert (calls_of(cut), cut.finish_reason) == ([("clock", '{"zon')], "length")


@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [("b", "a b", "c "), ("</think>", "a b", ""), (" b<|eot|>", "a b", "c"), ("<|eot|>e", "a b", "c bd")],
)
def test_a_stop_string_cuts_the_answer_and_the_reasoning_only_at_markup(family, stop, reasoning, text):
    tokenizer = family("qwen")
    reply = reply_of(dictated(tokenizer, tokenizer.backend.encode("<think>a b</think>c b<|eot|>d").ids), stop=stop)
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_text_that_might_have_begun_a_stop_string_comes_before_the_call(family):
    tokenizer = family("qwen")
    tokens = tokenizer.backend.encode(f"Wait.<tool_call>{CALL}</tool_call>").ids
    chunks = chunks_of(dictated(tokenizer, *([token] for token in tokens)), tools=TOOLS, stop="...")
    first_call = next(index for index, chunk in enumerate(chunks) if chunk.tool_calls)
    assert "".join(chunk.text for chunk in chunks[: first_call + 1]) == "Wait."


def test_a_required_call_that_is_cut_short_leaves_no_markup_in_the_text(family):
    tokenizer = family("smollm2")
    for written in ("<tool_", '<tool_call>[{"name": "clock",'):
        generator = dictated(tokenizer, tokenizer.backend.encode(written).ids, finish_reason="length")
        reply = reply_of(generator, tools=TOOLS, tool_choice="required")
        generator.close()
        assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [], "length")


def test_a_continued_message_goes_on_from_where_it_stands(family):
    tokenizer = family("qwen")
    generator = dictated(tokenizer, tokenizer.backend.encode("so</think>Yes").ids)
    replies = [
        reply_of(generator, [*HI, {"role": "assistant", "content": said}], continue_final_message=True)
        for said in ("<think>Hmm ", "Well, ")
    ]
    assert [(reply.reasoning, reply.text) for reply in replies] == [("so", "Yes"), ("", "so</think>Yes")]
