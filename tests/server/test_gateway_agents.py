"""What applications and agents do, through the openai package at its default settings, with a scripted model."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from clients.forecaster import ANSWER, ARGUMENTS, REASONING, write_forecaster
from specserve import Client
from support.commands import build_repository, cli, http, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

PAGE = "http://localhost:3000"
CHAT = [{"role": "user", "content": "How is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Rain"}


class Forecast(BaseModel):
    sky: Literal["clear", "cloudy"]
    degrees: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = write_forecaster(folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.5, "top_k": 1}))
    repository = build_repository(folder, model, limits={"max_seq_len": 1024})
    with serving(repository, "--openai-port", 0, "--cors-origin", PAGE) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    web = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://{server.address('OpenAI')}/v1", api_key="unused", http_client=web) as api:
        yield api


def post(server, route, **body):
    return json.loads(http(server.address("OpenAI"), route, body)[1])


def prompt_of(server, **body):
    return post(server, "detokenize", tokens=post(server, "tokenize", **body)["tokens"])["prompt"]


def chat(api, stream, **request):
    if not stream:
        return api.chat.completions.create(model="tiny", **request)
    with api.chat.completions.stream(model="tiny", stream_options={"include_usage": True}, **request) as events:
        return events.get_final_completion()


def respond(api, stream, **request):
    if not stream:
        return api.responses.parse(model="tiny", **request)
    with api.responses.stream(model="tiny", **request) as events:
        return events.get_final_response()


def test_generate_and_chat_print_reasoning_apart_and_take_schemas_and_tools(server, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(Forecast.model_json_schema()), "utf-16")
    typed = cli("generate", "Hi", "--url", server.url, "--json-schema", tmp_path / "schema.json")
    assert Forecast.model_validate_json(typed.stdout)
    called = cli("generate", "Hi", "--url", server.url, "--tools", json.dumps(TOOLS), "--tool-choice", "auto")
    assert json.loads(called.stdout)["function"] == CALL["function"]
    assert called.stderr.startswith(f"{REASONING}\n")
    assert cli("chat", "--url", server.url, "--grammar", 'start: "Sun"', stdin="Hi\n").stdout == "Sun\n"
    for flags, message in [(["--tools", "tools.json"], "Cannot read 'tools.json'"), (["--logprobs", 1], "--json")]:
        assert message in cli("generate", "Hi", "--url", server.url, *flags, status=2).stderr


def test_parse_gets_a_typed_object_on_both_apis(api):
    parsed = api.chat.completions.parse(model="tiny", messages=CHAT, response_format=Forecast).choices[0].message.parsed
    assert isinstance(parsed, Forecast)
    assert chat(api, True, messages=CHAT, response_format=Forecast).choices[0].message.parsed == parsed
    for stream in (False, True):
        assert respond(api, stream, input=CHAT, text_format=Forecast).output_parsed == parsed


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_with_reasoning_in_a_chat(api, server, stream):
    first = chat(api, stream, messages=CHAT, tools=TOOLS)
    message, (call,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, message.content, message.reasoning) == ("tool_calls", None, REASONING)
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
    assert first.usage.completion_tokens_details.reasoning_tokens == 4
    second = chat(api, stream, messages=[*CHAT, message, RESULT | {"tool_call_id": call.id}], tools=TOOLS)
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", ANSWER)
    history = [*CHAT, {"role": "assistant", "reasoning_content": REASONING, "tool_calls": [CALL]}, RESULT]
    assert second.usage.prompt_tokens == post(server, "tokenize", messages=history, tools=TOOLS)["count"]
    assert second.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_with_reasoning_in_responses(api, server, stream):
    tools = [{"type": "function", **FUNCTION}]
    reasoning, call = respond(api, stream, input=CHAT, tools=tools).output
    assert (reasoning.content[0].text, call.name, call.arguments) == (REASONING, "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = respond(api, stream, input=[*CHAT, reasoning, call, result], tools=tools)
    assert (second.status, second.output_text) == ("completed", ANSWER)
    history = [*CHAT, {"role": "assistant", "reasoning": REASONING, "tool_calls": [CALL]}, RESULT]
    assert second.usage.input_tokens == post(server, "tokenize", messages=history, tools=TOOLS)["count"]


def test_tool_choice_and_reasoning_effort_steer_the_answer(api):
    tools = [*TOOLS, {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
    clock = {"type": "function", "function": {"name": "clock"}}
    for choice in (clock, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}):
        message = chat(api, False, messages=CHAT, tools=tools, tool_choice=choice).choices[0].message
        assert [call.function.name for call in message.tool_calls] == ["clock"]
    assert chat(api, False, messages=CHAT, tools=tools, tool_choice="none").choices[0].message.content == ANSWER
    plain = respond(api, False, input=CHAT, tools=[{"type": "function", **FUNCTION}], reasoning={"effort": "none"})
    assert [item.type for item in plain.output] == ["function_call"]


@pytest.mark.parametrize(
    "replayed",
    [
        [{"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [CALL]}, RESULT],
        [{"role": "assistant", "content": "", "function_call": None, "tool_calls": [CALL | {"index": 0}]}, RESULT],
        [
            {"role": "assistant", "content": [], "tool_calls": [CALL]},
            RESULT | {"content": [{"type": "text", "text": "Rain", "prompt_cache_breakpoint": {"mode": "explicit"}}]},
        ],
        [
            {"role": "assistant", "function_call": CALL["function"]},
            {"role": "function", "name": "weather", "content": "Rain"},
        ],
    ],
)
def test_histories_as_clients_replay_them_render_alike_with_their_arguments_encoded_once(server, replayed):
    prompt = prompt_of(server, messages=[*CHAT, *replayed])
    assert f'assistant\n<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>' in prompt
    assert "<tool_response>Rain</tool_response>" in prompt


def test_refusals_and_empty_contents_can_be_replayed(server):
    refusals = [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}, {"content": None}]
    history = [{"role": "user", "content": []}, *({"role": "assistant", **refusal} for refusal in refusals)]
    assert prompt_of(server, messages=history).count("No.") == 2


def test_template_fields_reach_the_template(server):
    assert prompt_of(server, messages=CHAT, chat_template_kwargs={"enable_thinking": False}).endswith("</think>")
    assert prompt_of(server, messages=CHAT, add_generation_prompt=False).endswith("weather?<|end|>")
    begun = [*CHAT, {"role": "assistant", "content": "It rains"}]
    answer = post(server, "v1/chat/completions", messages=begun, continue_final_message=True)
    assert answer["choices"][0]["message"]["content"] == " in Oslo."


def test_a_stop_may_be_a_control_token(api):
    answer = api.completions.create(model="tiny", prompt="<|call|>", stop="</think>")
    assert (answer.choices[0].text, answer.usage.completion_tokens) == (f"<think>{REASONING}", 4)


def test_logprobs_are_the_clients_in_a_chat_and_over_an_echoed_prompt(api, server):
    with Client(server.url) as client:
        expected = client.generate(CHAT, logprobs=2).logprobs
        ids = client.tokenize("é It rains")
        scored = client.generate("é It rains", max_tokens=0, prompt_logprobs=1).prompt_logprobs
    for stream in (False, True):
        found = chat(api, stream, messages=CHAT, logprobs=True, top_logprobs=2).choices[0].logprobs.content
        assert [(t.token, t.logprob, len(t.top_logprobs)) for t in found] == [(t.text, t.logprob, 2) for t in expected]
    echo = {"model": "tiny", "echo": True, "max_tokens": 0}
    for choice in api.completions.create(prompt=["é It rains", ids], logprobs=1, **echo).choices:
        assert (choice.text, choice.finish_reason, choice.logprobs.text_offset) == (
            "é It rains",
            "length",
            [0, 0, 1, 2],
        )
        assert choice.logprobs.token_logprobs == [token.logprob for token in scored]
    alone = api.completions.create(prompt=ids, **echo)
    assert (alone.choices[0].text, alone.usage.total_tokens) == ("é It rains", len(ids))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_scored_prompt_is_followed_by_one_entry_even_if_that_is_the_end_token(api, temperature):
    lm_evals = {"prompt": ["It rains", "It rains in Oslo."], "echo": True, "logprobs": 1, "max_tokens": 1}
    choices = api.completions.create(model="tiny", temperature=temperature, **lm_evals).choices
    assert [choice.logprobs.tokens[1:] for choice in choices] == [[" in Oslo."], [" in Oslo.", "<|end|>"]]
    assert (choices[1].text, choices[1].finish_reason) == (ANSWER, "stop")


def test_penalty_counts_prompt_only_over_grpc(api, server):
    prompt = " in Oslo.It rains"
    answer = api.completions.create(model="tiny", prompt=prompt, presence_penalty=100, max_tokens=1)
    with Client(server.url) as client:
        assert answer.choices[0].text == " in Oslo." != client.generate(prompt, presence_penalty=100, max_tokens=1).text


def test_generation_defaults_fill_what_a_request_leaves_out(api):
    assert api.responses.create(model="tiny", input="Hi").temperature == 0.5
    hot = {"model": "tiny", "prompt": "<|plain|>", "temperature": 100, "seed": 1}
    assert api.completions.create(**hot).choices[0].text == ANSWER  # with the model's top_k of 1
    assert api.completions.create(**hot, extra_body={"top_k": -1}).choices[0].text != ANSWER


def test_the_servers_refusals_name_the_apis_fields_and_have_the_headers(api):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="response_format") as caught:
        chat(api, False, messages=CHAT, response_format=form, extra_headers={"Origin": PAGE})
    assert (caught.value.param, caught.value.request_id[:4]) == ("response_format", "req_")
    assert caught.value.response.headers["access-control-allow-origin"] == PAGE
    with pytest.raises(openai.BadRequestError, match=r"min_tokens .* json_schema "):
        respond(api, False, input="Hi", text_format=Forecast, extra_body={"min_tokens": 2})
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model="tiny", input="x" * 2000)
    assert (caught.value.param, caught.value.code) == ("input", "context_length_exceeded")
