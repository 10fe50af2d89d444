"""The limits on what a body holds, and where the work on a large one runs."""

import gc
import json
import threading
import tracemalloc

import pytest

from gateway.canned import CHAT, INFO, canned, finished, token
from specserve.gateway import app, exchange
from specserve.gateway.errors import ApiError
from specserve.gateway.http import bodies
from specserve.gateway.http.bodies import parse, parsed_size
from specserve.gateway.limits import (
    BODY_LIMIT,
    MAX_FLOATS,
    MAX_NUMBER_LENGTH,
    MAX_REPEATED_BYTES,
    TOKENS_BODY_LIMIT,
)
from specserve.gateway.openai import completions
from specserve.gateway.openai.logprobs import Columns
from specserve.gateway.openai.responses import read_request
from specserve.runtime.api.limits import MAX_TOOLS
from specserve.runtime.api.options import MAX_INPUT_IDS
from specserve.runtime.api.results import Chunk

CHATS, TEXTS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ROUTES = {CHATS: BODY_LIMIT, RESPONSES: BODY_LIMIT, "/tokenize": BODY_LIMIT}
ROUTES |= {TEXTS: TOKENS_BODY_LIMIT, "/detokenize": TOKENS_BODY_LIMIT}


@pytest.fixture(scope="module")
def web():
    with canned() as web:
        yield web


def repeated(item, count):
    return f"[{','.join([item] * count)}]"


def refusal(answer):
    return answer.status_code, answer.json()["error"]["message"]


@pytest.mark.parametrize("mib", [1, 15])
def test_nested_lists_under_an_extra_key_are_refused_unparsed(web, mib, monkeypatch):
    junk = repeated("[[]]", mib * 2**20 // 5)
    body = f'{{"n": 8, "messages": [{{"role": "user", "content": "Hi", "extra": {junk}}}]}}'
    monkeypatch.setattr(bodies, "parse", None)
    answer = web.post(CHATS, content=body)
    status, message = refusal(answer)
    assert (status, answer.json()["error"]["code"]) == (413, "request_too_large")
    assert f"more than {BODY_LIMIT.containers} lists and objects" in message


def test_token_ids_beyond_the_context_never_reach_the_model_server(web):
    web.calls.clear()
    answer = web.post(TEXTS, content=f'{{"n": 32, "prompt": {repeated("123", 2**20)}}}')
    assert (answer.status_code, answer.json()["error"]["code"], web.calls) == (400, "context_length_exceeded", [])


@pytest.mark.parametrize(("route", "limit"), ROUTES.items())
def test_every_route_counts_unknown_fields(web, route, limit):
    for item, count, what in [('""', limit.strings, "strings"), ("0", limit.values, "values")]:
        status, message = refusal(web.post(route, content=f'{{"junk": {repeated(item, count)}}}'))
        assert status == 413
        assert f"more than {count} {what}" in message


@pytest.mark.parametrize(
    ("legal", "illegal", "limit"),
    [
        (repeated("0.5", MAX_FLOATS), repeated("0.5", MAX_FLOATS + 1), MAX_FLOATS),
        ("9" * MAX_NUMBER_LENGTH, "9" * (MAX_NUMBER_LENGTH + 1), MAX_NUMBER_LENGTH),
        (f'["{"9" * 4000}", -1]', "0." + "9" * MAX_NUMBER_LENGTH, MAX_NUMBER_LENGTH),
    ],
    ids=["floats", "whole", "fraction"],
)
def test_numbers_that_are_slow_to_read_or_write_are_refused(legal, illegal, limit):
    assert parse(legal.encode()) == json.loads(legal)
    with pytest.raises(ApiError, match=rf" {limit}\b") as caught:
        parse(illegal.encode())
    assert caught.value.status == 413


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_another_encoding_is_read_and_hides_nothing(encoding):
    """One byte of the bullet is a quote, so to a count of bytes all that follows it is inside a string."""
    assert parse('["•", []]'.encode(encoding)) == ["•", []]
    with pytest.raises(ApiError, match="lists and objects"):
        parsed_size(f'["•", {repeated("[]", BODY_LIMIT.containers)}]'.encode(encoding), BODY_LIMIT)


def test_the_collector_does_not_run_during_a_parse_and_does_afterwards(monkeypatch):
    seen, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **hooks: seen.append(gc.isenabled()) or loads(text, **hooks))
    with pytest.raises(ApiError, match="not valid JSON"):
        parse(b"[")
    assert (seen, gc.isenabled()) == ([False], True)


def test_the_largest_sensible_requests_are_within_the_limits():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, 2], "b": {"c": 3}}'}}
    messages = [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}] * 10_000
    schema = {"properties": {f"p{index}": {"type": "number"} for index in range(4500)}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}] * 8
    assert len(json.dumps(tools)) > 10**6
    chat = {"messages": messages, "tools": tools, "guided_json": schema}
    assert BODY_LIMIT.excess(json.dumps(chat).encode()) is None
    assert TOKENS_BODY_LIMIT.excess(f'{{"n": 1, "prompt": {repeated("1", MAX_INPUT_IDS)}}}'.encode()) is None


@pytest.mark.parametrize(
    "body", [repeated("1000", 20_000), repeated('{"a": []}', 20_000), json.dumps("a" * 10**5 + "😀")], ids=len
)
def test_the_memory_of_a_parsed_body_is_estimated_within_a_half(body):
    data = body.encode()
    tracemalloc.start()
    try:
        _kept = parse(data)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken / 1.5 < parsed_size(data, BODY_LIMIT) < taken * 1.5


@pytest.mark.parametrize("length", ["abc", "-1", "1e3", "9" * 5000], ids=len)
def test_a_bad_content_length_is_the_callers_fault(web, length):
    status, message = refusal(web.post(TEXTS, content="{}", headers={"Content-Length": length}))
    assert (status, message.split()[0]) == (400, "Content-Length")


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_quotes_little_of_a_huge_key_or_value(web, route):
    huge = "a" * 2**18
    for body in ({huge: 1}, {"model": huge}, {"model": {huge: [huge]}}):
        answer = web.post(route, json=body)
        assert answer.status_code in (400, 404)
        assert len(answer.content) < 500


@pytest.mark.parametrize(("route", "name"), [(CHATS, "tools"), (CHATS, "functions"), (RESPONSES, "tools")])
def test_too_many_tools_are_refused_before_any_is_read(web, route, name):
    body = {"messages" if route == CHATS else "input": CHAT, name: [None] * (MAX_TOOLS + 1)}
    assert refusal(web.post(route, json=body)) == (
        400,
        f"{name} has {MAX_TOOLS + 1} functions; send at most {MAX_TOOLS}.",
    )


def test_the_fields_that_a_response_repeats_are_limited(web):
    answer = web.post(RESPONSES, json={"input": "Hi", "metadata": {"a": "a" * MAX_REPEATED_BYTES}})
    assert (answer.status_code, answer.json()["error"]["param"]) == (413, "metadata")


@pytest.mark.parametrize(("size", "threads"), [(10, 1), (10**5, 2)])
def test_only_a_large_body_leaves_the_event_loop(web, size, threads, monkeypatch):
    seen = {}

    def recording(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: seen.update({name: threading.get_ident()}) or real(*given))

    recording(app._Api, "_authorize")
    recording(bodies, "parsed_size")
    recording(bodies, "parse")
    recording(completions, "read_chat")
    recording(exchange, "encode_choices")
    assert web.post(CHATS, json={"messages": CHAT, "user": "a" * size}).status_code == 200
    assert seen["parsed_size"] == seen["parse"] == seen["read_chat"] == seen["encode_choices"]
    assert len(set(seen.values())) == threads


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHATS, {"messages": CHAT, "logprobs": True, "top_logprobs": 20}),
        (TEXTS, {"prompt": "Hi", "logprobs": 20}),
        (RESPONSES, {"input": "Hi", "top_logprobs": 20}),
    ],
)
def test_a_large_answer_is_written_off_the_event_loop_and_lets_it_run_at_every_token(route, body, stream, monkeypatch):
    """The encoder holds the GIL except while its hook runs."""
    threads, hook = [], exchange._ENCODER.default
    monkeypatch.setattr(
        exchange._ENCODER, "default", lambda each: threads.append(threading.current_thread()) or hook(each)
    )
    tokens = [token("a", top=[token(str(index)) for index in range(20)])] * 1200
    with canned(finished(Chunk("a" * len(tokens), logprobs=tokens))) as web:
        answer = web.post(route, json=body | {"stream": stream})
    assert answer.text.count('"19"') == len(threads) >= len(tokens)
    assert {thread.name for thread in threads} == {"large-work_0"}


def test_json_is_written_in_ascii():
    assert exchange.to_json({"a": ["é\ud800\u2028", lambda: None]}) == rb'{"a":["\u00e9\ud800\u2028",null]}'


def test_a_streams_placed_text_is_not_copied_again_for_each_token():
    columns = Columns()
    for _ in range(100):
        columns.add([token("ab")], "ab", ends=False)
    assert columns.take()["text_offset"] == list(range(0, 200, 2))
    assert columns._text == "ab"


def test_items_that_join_one_message_keep_their_order():
    thoughts = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]} for text in "xyz"]
    items = [{"role": "system", "content": text} for text in "bcd"] + thoughts
    system, answer = read_request({"instructions": "a", "input": items}, INFO)[1]
    assert [part["text"] for part in system["content"]] == list("abcd")
    assert answer["reasoning_content"] == "x\n\ny\n\nz"
