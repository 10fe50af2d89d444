"""/v1/responses, with no server."""

import json

import openai
import pytest

from gateway.canned import FUNCTION, INFO, TOOL, canned, finished, token
from specserve import Unavailable
from specserve.gateway.openai.responses import read_request
from specserve.runtime.api.results import Chunk, ToolCall

ASK = {"model": "tiny", "input": "Hi"}
EVERY_ITEM = finished(
    Chunk("", reasoning="I will "),
    Chunk("Wait.", reasoning="look.", tool_calls=[ToolCall("one", "weather", "")]),
    Chunk("", tool_calls=[ToolCall("one", "weather", "{}"), ToolCall("two", "weather", "{}", 1)]),
    reason="tool_calls",
)


def without_ids(response):
    return [item.model_dump(exclude={"id"}, exclude_none=True, warnings=False) for item in response.output]


def test_a_stream_has_every_event_and_builds_the_whole_response():
    with canned(EVERY_ITEM) as web, web.api.responses.stream(**ASK) as stream:
        events, whole = list(stream), web.api.responses.create(**ASK, store=True)
        assert without_ids(stream.get_final_response()) == without_ids(whole)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(stem, deltas):
        return item("content_part.added", *[f"{stem}.delta"] * deltas, f"{stem}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    kinds = ["created", "in_progress", *text("reasoning_text", 2), *text("output_text", 1), *call, *call, "completed"]
    assert [(event.sequence_number, event.type.removeprefix("response.")) for event in events] == list(enumerate(kinds))
    assert (whole.status, whole.store, whole.output_text) == ("completed", False, "Wait.")
    assert whole.usage.input_tokens_details.cached_tokens == 4
    assert whole.usage.output_tokens_details.reasoning_tokens == 2


def test_the_items_of_an_answer_are_replayed_as_one_message():
    results = [{"type": "function_call_output", "call_id": name, "output": "Rain"} for name in ("one", "two")]
    with canned(EVERY_ITEM) as web:
        first = web.api.responses.create(**ASK)
        asked = [
            {"role": "developer", "content": "B"},
            {"role": "user", "content": [{"type": "input_text", "text": "C"}]},
        ]
        web.api.responses.create(model="tiny", instructions="A", input=[*asked, *first.output, *results])
    calls = [ToolCall(name, "weather", "{}").to_json() for name in ("one", "two")]
    assert web.calls[-1][0] == [
        {"role": "system", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
        {"role": "user", "content": "C"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "I will look.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": "Rain"} for name in ("one", "two")),
    ]


def test_its_fields_become_those_of_a_chat():
    named = {"type": "function", "name": "weather"}
    body = ASK | {
        "tools": [{"type": "function", **FUNCTION, "description": None}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [named]},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "integer"}, "strict": True}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 9,
    }
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    assert read_request(body, INFO)[-1].options == {
        "tools": [TOOL],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "json_schema": {"type": "integer"},
        "reasoning_effort": "low",
        "max_tokens": 9,
        "temperature": 1,
    }


def test_an_answer_that_is_cut_short_is_incomplete():
    with canned(finished(Chunk("Hel"), reason="length")) as web:
        last = list(web.api.responses.create(**ASK, stream=True))[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert last.response.status == last.response.output[0].status == "incomplete"


def test_an_empty_answer_is_an_empty_message():
    with canned(finished(Chunk(""))) as web:
        assert [item.content[0].text for item in web.api.responses.create(**ASK).output] == [""]


def test_logprobs_are_those_of_the_text_alone():
    chunks = finished(
        Chunk("", reasoning="Yes", logprobs=[token("<think>"), token("Yes", -5)]),
        Chunk("Yes", logprobs=[token("</think>"), token("Yes"), token(", s")]),
        Chunk(",", logprobs=[]),
        Chunk(" sir", logprobs=[token("ir"), token("</s>")]),
    )
    with canned(chunks) as web, web.api.responses.stream(**ASK, top_logprobs=1) as stream:
        whole = web.api.responses.create(**ASK, include=["message.output_text.logprobs"])
        for response in (whole, stream.get_final_response()):
            found = [(each.token, each.logprob) for each in response.output[1].content[0].logprobs]
            assert found == [("Yes", -1), (", s", -1), ("ir", -1)]


def test_logprobs_leave_out_a_call_that_repeats_the_text_or_lies_within_it():
    chunks = finished(
        Chunk("Oslo", logprobs=[token("Oslo")]),
        Chunk(
            "", tool_calls=[ToolCall("one", "weather", '{"city": "Oslo"}')], logprobs=[token('{"city": "Oslo"}', -5)]
        ),
        Chunk(".", logprobs=[token(".")]),
    )
    with canned(chunks) as web:
        output = web.api.responses.create(**ASK, tools=[{"type": "function", **FUNCTION}], top_logprobs=1).output
    assert [[each.token for each in item.content[0].logprobs] for item in output[::2]] == [["Oslo"], ["."]]


def test_a_stream_that_breaks_fails_and_the_package_raises():
    with canned([Chunk("Hel"), Unavailable("gone")]) as web:
        with pytest.raises(openai.APIError, match="No model server"):
            list(web.api.responses.create(**ASK, stream=True))
        name, data = web.post("/v1/responses", json=ASK | {"stream": True}).text.splitlines()[-3:-1]
    assert name == "event: response.failed"
    assert json.loads(data.removeprefix("data: "))["response"]["error"]["code"] == "server_error"
