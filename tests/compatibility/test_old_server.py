"""Today's client and commands, with a server that the first release still runs.

Generating works. Whatever needs more of the server fails with an error that says what to do.
"""

import asyncio
import json

import pytest

from compatibility.checks import assert_same_greedy_answers
from compatibility.deployment import GREEDY
from compatibility.release import FIRST, environment_of, recorded
from specserve import AsyncClient, Client, InvalidRequest, Reply, SpecserveError, UnsupportedOption
from support.commands import cli, gateway, http, serving

ANSWER = recorded("answers")["cpu"]["greedy"][0]
RESTART = "Restart it with this release's `specserve serve`"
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


@pytest.mark.parametrize("draft_tokens", [None, 0, 3])
def test_the_answers_are_those_that_the_release_recorded(client, draft_tokens):
    assert_same_greedy_answers(client, FIRST, "torch", draft_tokens=draft_tokens)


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


def test_what_the_server_lacks_is_named(client):
    with pytest.raises(SpecserveError, match=RESTART):
        client.describe()
    with pytest.raises(UnsupportedOption, match=r"^json_schema is newer than this server"):
        client.generate("Hi", json_schema={"type": "object"})
    with pytest.raises(UnsupportedOption, match=r"^task is newer than this server"):
        client.tokenize("Hi")


@pytest.mark.parametrize("flags", [[], ["--model", "tiny"]], ids=["every model", "one model"])
def test_the_gateway_gives_no_answer_and_logs_why(server, flags):
    with gateway("--url", server.url, *flags) as api:
        assert http(api.address("OpenAI"), "v1/completions", {"prompt": "Hi"})[0] == 500
        assert RESTART in api.stderr


@pytest.mark.parametrize("command", ["chat", "verify", "bench"])
def test_a_command_that_needs_the_description_says_what_to_do(server, command):
    assert RESTART in " ".join(cli(command, "--url", server.url, stdin="Hello\n", status=1).stderr.split())


def test_health_passes(server):
    for url in (server.url, f"http://{server.address('HTTP')}"):
        assert json.loads(cli("health", "--url", url, "--json").stdout)["ok"]
