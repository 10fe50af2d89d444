"""Chunks as chat completions and completions, with no server."""

import json
import math

import pytest

from gateway.canned import CHAT, FUNCTION, TOOL, canned, finished, token
from specserve.gateway.openai.logprobs import Columns
from specserve.runtime.api.results import Chunk, ToolCall

CALLS = finished(
    Chunk("", reasoning="I will "),
    Chunk("", reasoning="look.", tool_calls=[ToolCall("one", "weather", '{"city": ')]),
    Chunk("", tool_calls=[ToolCall("one", "weather", '"Oslo"}'), ToolCall("two", "weather", "{}", 1)]),
    reason="tool_calls",
)


def test_parallel_calls_and_reasoning_are_the_same_whole_and_streamed():
    request = {"model": "tiny", "messages": CHAT, "tools": [TOOL]}
    with canned(CALLS) as web, web.api.chat.completions.stream(**request) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        whole = web.api.chat.completions.create(**request)
        for choice in (whole.choices[0], stream.get_final_completion().choices[0]):
            message = choice.message
            assert (choice.finish_reason, message.content) == ("tool_calls", None)
            assert message.reasoning == message.reasoning_content == "I will look."
            assert [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls] == [
                ("one", "weather", '{"city": "Oslo"}'),
                ("two", "weather", "{}"),
            ]
    pieces = [call.to_dict() for delta in deltas for call in delta.tool_calls or ()]
    assert pieces[1] == {"index": 0, "function": {"arguments": '"Oslo"}'}}
    assert whole.usage.prompt_tokens_details.cached_tokens == 4
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2


def test_the_legacy_functions_get_a_function_call():
    request = {"model": "tiny", "messages": CHAT, "functions": [FUNCTION]}
    chunks = finished(*(Chunk("", tool_calls=[ToolCall("a", "weather", part)]) for part in "{}"), reason="tool_calls")
    with canned(chunks) as web, web.api.chat.completions.stream(**request) as stream:
        for answer in (web.api.chat.completions.create(**request), stream.get_final_completion()):
            assert (answer.choices[0].finish_reason, answer.choices[0].message.tool_calls) == ("function_call", None)
            assert answer.choices[0].message.function_call.to_dict() == {"name": "weather", "arguments": "{}"}


def test_each_choice_has_each_logprob_once_even_where_the_text_lags():
    chunks = finished(
        Chunk("", logprobs=[token(b"\xc3", top=[token("a", -math.inf)])]), Chunk("é", logprobs=[token(b"\xa9")])
    )
    request = {"model": "tiny", "messages": CHAT, "logprobs": True, "top_logprobs": 1, "n": 2}
    with canned(chunks) as web, web.api.chat.completions.stream(**request) as stream:
        whole = web.api.chat.completions.create(**request)
        for choice in (*whole.choices, *stream.get_final_completion().choices):
            first, second = choice.logprobs.content
            assert (first.token, first.top_logprobs[0].logprob) == ("bytes:\\xc3", -9999)
            assert bytes(first.bytes + second.bytes).decode() == choice.message.content


def test_an_echo_has_the_prompts_tokens_in_their_places():
    prompt = [token("<s>", None), token(" Hi", -2, [token(" Ho", -1)])]
    chunks = finished(Chunk(" you", logprobs=[token(" you"), token("</s>")], prompt_logprobs=prompt))
    with canned(chunks) as web:
        answer = web.post("/v1/completions", json={"prompt": list(b"Hi"), "echo": True, "logprobs": 1}).json()
    assert answer["choices"][0]["text"] == "Hi you"
    assert answer["choices"][0]["logprobs"] == {
        "tokens": ["<s>", " Hi", " you", "</s>"],
        "token_logprobs": [None, -2, -1, -1],
        "top_logprobs": [None, {" Ho": -1, " Hi": -2}, {" you": -1}, {"</s>": -1}],
        "text_offset": [0, 0, 2, 6],
    }


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_offsets_do_not_depend_on_how_the_text_is_cut(size):
    text, columns = "aé b and c", Columns()
    columns.add([token(each) for each in ("a", b"\xc3", b"\xa9", "<pad>", " b", " and", " c", "STOP")], "", ends=False)
    for start in range(0, len(text), size):
        columns.add([], text[start : start + size], ends=start + size >= len(text))
    assert columns.take()["text_offset"] == [0, 1, 1, 2, 2, 4, 8, 10]


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_alone_needs_no_model(stream):
    body = {"prompt": ["Hi", list(b"Ho")], "echo": True, "max_tokens": 0, "stream": stream}
    with canned([AssertionError()]) as web:
        lines = web.post("/v1/completions", json=body).text.removesuffix("data: [DONE]\n\n").split("data: ")
    choices = [choice for line in lines if line for choice in json.loads(line)["choices"]]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == [("Hi", "length"), ("Ho", "length")]


@pytest.mark.parametrize("model", [None, "tiny"], ids=["every model", "one model"])
@pytest.mark.parametrize("stream", [False, True])
def test_all_choices_of_all_prompts_are_one_call_and_come_back_in_their_places(model, stream):
    body = {"prompt": ["A", "B"], "n": 3, "echo": True, "seed": 7, "stream": stream}
    with canned(finished(Chunk("x", [1]), Chunk("y", [2])), model) as web:
        answer = web.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}})
    events = [json.loads(line) for line in answer.text.removesuffix("data: [DONE]\n\n").split("data: ") if line]
    texts = [""] * 6
    for choice in (choice for event in events for choice in event["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == ["Axy"] * 3 + ["Bxy"] * 3
    assert (events[-1]["usage"]["prompt_tokens"], events[-1]["usage"]["completion_tokens"]) == (2 * 5, 6 * 2)
    (sent,) = web.requests
    assert (sent.prompts, sent.num_choices, sent.options.seed, sent.stream) == (("A", "B"), 3, 7, stream)


def test_a_prompt_of_token_ids_is_sent_as_input_ids():
    with canned() as web:
        assert web.post("/v1/completions", json={"prompt": [40, 41]}).status_code == 200
    assert (web.calls[0][0], web.calls[0][1]["input_ids"]) == ("", (40, 41))
