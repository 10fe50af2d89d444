"""Reading a request's body, with no server."""

import copy
import json
import math
import re
import sys
from dataclasses import replace
from typing import get_args

import pytest
from openai.types import CompletionCreateParams, chat, responses
from starlette.testclient import TestClient

from gateway.canned import CHAT, FUNCTION, INFO, TOOL, Stub, canned
from specserve import ContextLengthExceeded, InvalidRequest, Unavailable
from specserve.gateway.app import make_app
from specserve.gateway.errors import ApiError, api_error
from specserve.gateway.openai.completions import read_chat, read_text
from specserve.gateway.openai.responses import read_request

CHATS, RESPONSES = "/v1/chat/completions", "/v1/responses"
SCHEMA = {"type": "integer"}
ALWAYS = [("temperature", 1), ("max_tokens", 16), ("max_tokens", 2**31 - 1)]
BODIES = {
    CHATS: {"messages": CHAT},
    "/v1/completions": {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
RICH_BODIES = {
    CHATS: {
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "functions": [{}],
        "function_call": {"name": "a"},
        "logprobs": True,
        "top_logprobs": 1,
        "logit_bias": {"1": 1},
        "stop_token_ids": [1],
        "reasoning_effort": "low",
    },
    "/v1/completions": {"prompt": [[1]], "echo": True, "max_tokens": 0, "structured_outputs": {"choice": ["a"]}},
    RESPONSES: {
        "instructions": "a",
        "input": [
            {"role": "system", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "function", "name": "a"}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"name": "a"}]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content"],
        "metadata": {},
    },
    "/tokenize": {"add_special_tokens": False, "tools": [{}]},
    "/detokenize": {},
}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": [0.5] * 5000}, "prompt"),
        ({"prompt": [None, *["a"] * 5000]}, "prompt"),
        ({"messages": [0] * 5000}, "messages"),
        ({"prompt": "a", "stream_options": {str(n): 1 for n in range(5000)}}, "stream_options.0"),
        ({"prompt": "a", "stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"prompt": "a", "n": True}, "n"),
        ({"prompt": "a", "seed": 2**64}, "seed"),
        ({"messages": [{}], "echo": True}, "echo"),
        ({}, "prompt"),
    ],
)
def test_a_bad_field_is_named_without_listing_every_bad_item(body, param):
    with pytest.raises(ApiError, match=f"^'?{param}'? ") as caught:
        (read_chat if "messages" in body else read_text)(body, INFO)
    assert (caught.value.status, caught.value.param) == (400, param)
    error = caught.value.__cause__
    while error:  # A validator's refusal may stand in for the errors of the items within its field.
        assert error.error_count() < 10
        error = getattr(error.errors()[0].get("ctx", {}).get("error"), "__cause__", None)


@pytest.mark.parametrize(
    ("message", "param"), [("text_input has 9 tokens.", "text_input"), ("With input_ids it has 9 tokens.", "input_ids")]
)
def test_a_refusal_gets_the_apis_name_for_its_parameter_and_keeps_its_words(message, param):
    error = api_error(ContextLengthExceeded(message, param=param))
    assert (str(error), error.param) == (f"prompt was refused: {message}", "prompt")
    assert error.code == "context_length_exceeded"
    assert str(api_error(InvalidRequest("top_k is bad.", param="top_k"))) == "top_k is bad."


def options_of(info=INFO, **body):
    """Without those that every request has."""
    options = (read_text(body, info) if "prompt" in body else read_chat({"messages": CHAT, **body}, info))[-1].options
    return {name: value for name, value in options.items() if (name, value) not in ALWAYS}


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "text"}, "guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"prompt": "a", "guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_grammar": 'start: "a"', "guided_decoding_backend": "guidance"}, {"grammar": 'start: "a"'}),
        ({"structured_outputs": {"choice": ["a"], "regex": None, "disable_fallback": True}}, {"choice": ["a"]}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"tools": [TOOL], "tool_choice": "none"}, {"tools": [TOOL], "tool_choice": "none"}),
        (
            {"functions": [FUNCTION], "function_call": {"name": "weather"}},
            {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "weather"}}, "parallel_tool_calls": False},
        ),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"prompt": "a", "logprobs": 0, "echo": True}, {"logprobs": 0, "prompt_logprobs": 0}),
        ({"presence_penalty": 1}, {"presence_penalty": 1, "penalize_prompt": False}),
        ({"frequency_penalty": 0}, {"frequency_penalty": 0}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
    ],
)
def test_fields_become_options(body, options):
    assert options_of(**body) == options


def test_a_field_that_asks_for_nothing_is_no_option_that_a_backend_could_refuse():
    plain = replace(INFO, options=("temperature", "presence_penalty"))
    neutral = {"logit_bias": {}, "tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "logprobs": False}
    assert options_of(plain, **neutral, add_generation_prompt=True, presence_penalty=1) == {"presence_penalty": 1}


def test_generation_defaults_fill_only_what_is_left_out_and_what_the_backend_honours():
    defaults = {"temperature": 0.6, "top_k": 20.0, "min_p": 0.1}
    info = replace(INFO, generation_defaults=defaults)
    assert options_of(info) == options_of(info, prompt="a", top_k=None) == defaults
    assert read_request({"input": "a"}, info)[-1].options.items() >= defaults.items()
    assert type(options_of(info)["top_k"]) is int
    assert options_of(info, temperature=0, top_k=-1, min_p=0) == {"temperature": 0, "min_p": 0}
    assert options_of(replace(info, options=("temperature",))) == {"temperature": 0.6}


@pytest.fixture(scope="module")
def web():
    with canned() as web:
        yield web


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHATS, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHATS, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHATS, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (CHATS, {"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        (CHATS, {"guided_json": "{"}, "guided_json"),
        (CHATS, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CHATS, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (CHATS, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHATS, {"tool_choice": "required"}, "tool_choice"),
        (CHATS, {"tools": [TOOL], "functions": [FUNCTION]}, "functions"),
        (CHATS, {"top_logprobs": 2}, "top_logprobs"),
        (CHATS, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHATS, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHATS, {"prompt_logprobs": 1}, "prompt_logprobs"),
        (CHATS, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ("/v1/completions", {"tools": [TOOL]}, "tools"),
        ("/v1/completions", {"logprobs": True}, "logprobs"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0].type"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"max_tokens": 1}, "max_tokens"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning.effort"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": 1}}}, "text.format.schema"),
        ("/tokenize", {"messages": CHAT}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_refusal_names_the_field_as_the_request_spells_it(web, route, fields, param):
    answer = web.post(route, json=BODIES[route] | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)
    assert param in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "ours", "theirs"),
    [
        (RESPONSES, {}, "messages", "input"),
        (CHATS, {"functions": [FUNCTION]}, "tools", "functions"),
        (CHATS, {"response_format": {"type": "json_object"}}, "json_schema", "response_format"),
    ],
)
def test_the_servers_refusal_names_the_field_behind_its_input(route, fields, ours, theirs):
    with canned([InvalidRequest(f"{ours} is bad.", param=ours)]) as web:
        error = web.post(route, json=BODIES[route] | fields).json()["error"]
    assert (error["message"], error["param"]) == (f"{theirs} was refused: {ours} is bad.", theirs)


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        (CHATS, chat.CompletionCreateParams),
        ("/v1/completions", CompletionCreateParams),
        (RESPONSES, responses.ResponseCreateParams),
    ],
)
def test_every_field_of_the_openai_package_is_known(web, route, kind):
    for name in get_args(kind)[0].__annotations__:
        answer = web.post(route, json=BODIES[route] | {name: {}}).json()
        assert (answer.get("error") or {}).get("code") != "unsupported_parameter", name


def places(value):
    """Every container within a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", RICH_BODIES)
def test_no_value_at_any_place_makes_the_gateway_fail(web, route):
    body = copy.deepcopy(BODIES[route] | RICH_BODIES[route])
    assert web.post(route, json=body).status_code == 200
    for owner, key in list(places(body)):
        before = owner[key]
        for owner[key] in (None, 0, "\ud800", [[]], {"\ud800": math.nan}):
            assert web.post(route, content=json.dumps(body)).status_code in (200, 400), body
        owner[key] = before


def test_no_depth_makes_the_gateway_fail(web):
    """Near the interpreter's limit, a body can be parsed and yet not be written again."""
    for depth in range(sys.getrecursionlimit() - 60, sys.getrecursionlimit(), 2):
        body = '{"input": "a", "metadata": {"a": ' + "[" * depth + "]" * depth + "}}"
        assert web.post(RESPONSES, content=body).status_code in (200, 400)


GENERATING = [CHATS, "/v1/completions", RESPONSES]
CALLER_FIELDS = ["cache_salt", "prompt_cache_key", "safety_identifier", "user"]


def sent(web, route, **fields):
    assert web.post(route, json=BODIES[route] | fields).status_code == 200
    return web.calls[-1][1]


def test_a_difference_in_any_field_that_names_a_caller_gives_another_salt_on_every_route(web):
    callers = [{name: value} for name in CALLER_FIELDS for value in ("a", "ab", "null")]
    callers += [dict.fromkeys(CALLER_FIELDS, "a") | {name: "b"} for name in CALLER_FIELDS]
    callers += [{"prompt_cache_key": key, "user": user} for key, user in [("a", "bc"), ("ab", "c"), ('a", "b', "c")]]
    callers += [{"user": user} for user in ("", 1, "1", "x" * 5000, "x" * 5001)]
    salts = [{sent(web, route, **caller)["cache_salt"] for route in GENERATING} for caller in callers]
    assert {len(each) for each in salts} == {1}
    assert len(set().union(*salts)) == len(callers)
    assert "cache_salt" not in sent(web, CHATS, user=None)


@pytest.mark.parametrize("salt", ["", 7, "x" * 1025])
def test_a_bad_salt_is_refused_before_it_is_hashed(web, salt):
    response = web.post(CHATS, json=BODIES[CHATS] | {"cache_salt": salt, "user": "ann"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "cache_salt")


@pytest.mark.parametrize("route", GENERATING)
def test_a_server_that_cannot_keep_callers_apart_gets_no_derived_salt_and_tells_no_cached_tokens(monkeypatch, route):
    monkeypatch.setattr("gateway.canned.INFO", replace(INFO, options=("temperature",)))
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    with canned() as web:
        assert "cache_salt" not in sent(web, route, user="ann")
        assert sent(web, route, user="ann", cache_salt="mine")["cache_salt"] == "mine"  # for the server to refuse
        for fields in ({}, {"user": "ann"}, streamed):
            text = web.post(route, json=BODIES[route] | fields).text
            assert "total_tokens" in text
            assert not re.search(r'"cached_tokens": ?[1-9]', text)


def test_only_free_text_on_the_completions_route_has_a_limit_that_nobody_asked_for(web):
    forms = [{"response_format": {"type": "json_object"}}, {"guided_regex": "a+"}, {"choice": ["a"]}]
    forms += [{"structured_outputs": {"grammar": 'start: "a"'}}]
    assert {sent(web, "/v1/completions", **form)["max_tokens"] for form in forms} == {2**31 - 1}
    assert [sent(web, route)["max_tokens"] for route in GENERATING] == [2**31 - 1, 16, 2**31 - 1]
    for name in ("max_tokens", "max_completion_tokens"):
        assert sent(web, "/v1/completions", **forms[0], **{name: 5})["max_tokens"] == 5
        assert sent(web, "/v1/completions", **{name: 50})["max_tokens"] == 50


def test_a_gateway_for_one_model_that_no_server_has_answers_404():
    with canned(model="absent") as web:
        for answer in (web.get("/v1/models"), web.post(CHATS, json=BODIES[CHATS] | {"model": "tiny"})):
            assert (answer.status_code, answer.json()["error"]["code"]) == (404, "model_not_found")


def test_a_replica_of_the_first_release_is_not_even_a_last_resort():
    class FirstRelease(Stub):
        async def ModelConfig(self, request, **_):
            answer = await super().ModelConfig(request)
            del answer.config.parameters["options"]
            return answer

    failing, old = Stub([Unavailable("gone")]), FirstRelease()
    with TestClient(make_app(failing.client(others=[old]))) as web:
        assert web.get("/v1/models").status_code == 200
        assert web.post(CHATS, json=BODIES[CHATS]).status_code == 503
    assert (len(failing.calls), old.calls) == (1, [])
