"""Today's client and commands, with a server that the first release still runs."""

import asyncio
import json

import pytest

from compatibility.checks import assert_same_answers
from compatibility.deployment import GREEDY
from compatibility.pins.openai import ask
from compatibility.release import FIRST, environment_of, recorded
from specserve import AsyncClient, Client, InvalidRequest, Reply
from support.commands import cli, gateway, http, serving

ANSWER = recorded("answers")["cpu"]["greedy"][0]
TOO_LONG = "x" * 200
EVERY_OPTION = {
    "max_tokens": 6,
    "min_tokens": 6,
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "seed": 7,
    "stop": ["never said"],
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "draft_tokens": 2,
    "end_id": -1,
    "reuse_prefix": False,
    "input_ids": [40, 41],
    "timeout": 60,
}


@pytest.fixture(scope="module")
def server(stored):
    with serving(stored / "repositories/torch", env=environment_of(stored / "source"), cwd=stored) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def api(server):
    with gateway("--url", server.url) as api:
        yield api.address("OpenAI")


@pytest.mark.parametrize("draft_tokens", [None, 0, 3])
def test_the_answers_are_those_that_the_release_recorded(client, draft_tokens):
    assert_same_answers(client, FIRST, "torch", draft_tokens=draft_tokens)


def test_a_stream_has_its_rounds_whether_it_blocks_or_not(server, client):
    async def stream():
        async with AsyncClient(server.url) as other:
            return [chunk async for chunk in other.stream(ANSWER["prompt"], **GREEDY, draft_tokens=3)]

    for chunks in (list(client.stream(ANSWER["prompt"], **GREEDY, draft_tokens=3)), asyncio.run(stream())):
        reply = Reply.from_chunks(chunks)
        assert reply.token_ids == ANSWER["token_ids"]
        assert sum(chunk.round.accepted for chunk in chunks if chunk.round) == reply.speculation.accepted > 0


def test_every_released_option_of_generate_is_taken(client):
    reply = client.generate("Hi", **EVERY_OPTION)
    assert (reply.seed, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 4, 6)


def test_the_client_keeps_its_attributes(server, client):
    client.wait_until_ready()
    assert (client.url, client.model, client.timeout, client.retries) == (server.url, "tiny", 600, 4)


def test_refusals_are_invalid_requests(client):
    with pytest.raises(InvalidRequest, match=r"^text_input .*limits\.max_seq_len"):
        client.generate(TOO_LONG)
    with pytest.raises(InvalidRequest, match=r"^end_id "):
        client.generate("Hi", end_id=10**6)


def test_the_gateway_answers(api):
    body = {"prompt": ANSWER["prompt"], "max_tokens": GREEDY["max_tokens"], "temperature": 0, "ignore_eos": True}
    status, text = http(api, "v1/completions", body)
    assert (status, json.loads(text)["choices"][0]["text"]) == (200, ANSWER["text"])
    for several in ({"n": 3}, {"prompt": [ANSWER["prompt"]] * 3}):  # Its server makes one choice in a call.
        choices = json.loads(http(api, "v1/completions", body | several)[1])["choices"]
        assert [choice["text"] for choice in choices] == [ANSWER["text"]] * 3


@pytest.mark.parametrize(
    ("route", "body", "code"),
    [
        ("v1/completions", {"prompt": TOO_LONG}, "context_length_exceeded"),
        ("v1/chat/completions", {"messages": [{"role": "user", "content": TOO_LONG}]}, "context_length_exceeded"),
        ("v1/completions", {"prompt": "Hi", "temperature": -1}, None),
    ],
)
def test_the_gateway_knows_a_full_context_and_names_the_field(api, route, body, code):
    status, text = http(api, route, body)
    error = json.loads(text)["error"]
    assert (status, error["code"], error["param"]) == (400, code, list(body)[-1])


def test_the_gateway_takes_every_body_field_that_it_took(api):
    for key, values in recorded("gateway-fields").items():
        route, field = key.split()
        *request, body = recorded("gateway-routes")[f"POST {route}"]["request"]
        assert ask(api, *request, body | {field: values[-1]})["status"] == 200, key


def test_the_gateway_adds_responses_and_names_what_the_server_lacks(api):
    body = {"input": "Hi", "max_output_tokens": 2}
    assert ask(api, "", "POST", "/v1/responses", body)["status"] == 200
    for route, asked, param in [
        ("/v1/responses", body | {"text": {"format": {"type": "json_object"}}}, "text.format"),
        ("/tokenize", {"prompt": "Hi"}, "/tokenize"),
    ]:
        assert ask(api, "", "POST", route, asked)["error"]["param"] == param


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(server):
    notes = cli("chat", "--url", server.url, "--max-tokens", 8, stdin="Hello\n" * 5).stderr
    assert "forgotten" in notes
    assert "Error" not in notes
    assert notes.count("tokens/s") == 5


def test_health_verify_and_bench_pass(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("Once upon a time\nThe capital of France\n")
    asked = [
        "--url",
        server.url,
        "--prompts",
        tmp_path / "prompts.txt",
        "--max-tokens",
        8,
        "--concurrency",
        2,
        "--json",
    ]
    for url in (server.url, f"http://{server.address('HTTP')}"):
        assert json.loads(cli("health", "--url", url, "--json").stdout)["ok"]
    assert json.loads(cli("verify", *asked, "--samples", 0).stdout)["ok"]
    runs = json.loads(cli("bench", *asked).stdout)["levels"][0]["runs"]
    assert runs["speculative"]["tokens"] == runs["plain"]["tokens"] > 0
