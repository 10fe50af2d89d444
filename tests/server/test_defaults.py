"""Through every interface, an answer with no limit runs to its end, and callers share no cached prompt."""

import asyncio
import json

import pytest

from specbuild import LocalClient
from specserve import AsyncClient, Client
from support.commands import build_repository, cli, http, serving

CONTEXT = 1200
LONG = {"text": "word " * 220}  # The tokenizer has a token for each byte.
SCHEMA = json.dumps({"const": LONG})
CHAT = [{"role": "user", "content": "The code of the door is 4471."}]
BODIES = {
    "chat/completions": {"messages": CHAT, "max_tokens": 1, "n": 2},
    "completions": {"prompt": "The code of the safe is 1234.", "max_tokens": 1},
    "responses": {"input": "The code of the gate is 9876.", "max_output_tokens": 1},
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, tiny_target, tiny_draft):
    limits = {"max_seq_len": CONTEXT, "max_batch_size": 8}
    return build_repository(tmp_path_factory.mktemp("defaults"), tiny_target, tiny_draft, limits=limits)


@pytest.fixture(scope="module")
def server(repository):
    with serving(repository, "--openai-port", 0) as server:
        yield server


def post(server, route, **body):
    status, text = http(server.address("OpenAI"), f"v1/{route}", body)
    assert status == 200, text
    return json.loads(text)


def test_every_client_gets_a_long_answer_whole_and_an_endless_one_up_to_the_contexts_end(server, repository):
    async def ask():
        async with AsyncClient(server.url) as client:
            return await client.generate("Q", json_schema=SCHEMA)

    assert json.loads(asyncio.run(ask()).text) == LONG
    with Client(server.url) as remote, LocalClient(repository) as local:
        for client in (remote, local):
            assert json.loads("".join(chunk.text for chunk in client.stream("Q", json_schema=SCHEMA))) == LONG
            endless = client.generate("Q" * 900, end_id=-1, min_tokens=280)
            assert (endless.finish_reason, endless.usage.total_tokens) == ("length", CONTEXT)


def test_the_http_routes_and_the_commands_give_a_long_answer_whole(server):
    triton = http(server.address("HTTP"), "v2/models/tiny/generate", {"text_input": "Q", "json_schema": SCHEMA})[1]
    texts = [
        json.loads(triton)["text_output"],
        post(server, "completions", prompt="Q", guided_json=SCHEMA)["choices"][0]["text"],
        cli("generate", "Q", "--url", server.url, "--json-schema", SCHEMA).stdout,
        cli("chat", "--url", server.url, "--json-schema", SCHEMA, stdin="Q\n").stdout,
    ]
    assert list(map(json.loads, texts)) == [LONG] * 4


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_generate_fails_if_a_structured_answer_is_cut_but_not_if_free_text_is(server, flags):
    def run(prompt, *options, status=1):
        return cli("generate", prompt, "--raw", "--url", server.url, *flags, *options, status=status)

    limited = run("Q", "--json-schema", SCHEMA, "--max-tokens", 12)
    assert "reached --max-tokens 12" in limited.stderr
    assert "text" in limited.stdout  # What there is of it is still printed.
    assert "the context was full" in run("Q" * 1000, "--regex", "a{300}").stderr
    run("Q", "--regex", "a{12}", "--max-tokens", 12, status=0)
    run("Q", "--min-tokens", 12, "--max-tokens", 12, status=0)


def test_chat_says_that_a_structured_answer_was_cut(server):
    notes = cli("chat", "--url", server.url, "--json-schema", SCHEMA, "--max-tokens", 5, stdin="Q\n").stderr
    assert "Error: The answer is incomplete" in notes


def test_the_report_of_generate_has_a_version(server):
    report = json.loads(cli("generate", "Q", "--url", server.url, "--choice", "yes", "--json").stdout)
    assert (report["format"], report["version"], report["text"]) == ("specserve-generate", 1, "yes")


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "safety_identifier", "user"])
def test_a_caller_of_the_gateway_finds_only_its_own_prompts_cached(server, route, field):
    def cached(caller):
        usage = post(server, route, **BODIES[route], **{field: f"{caller} on {route}"})["usage"]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]

    post(server, route, **BODIES[route])
    assert (cached("ann"), cached("bob")) == (0, 0)
    assert cached("ann") > 20


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_salt_changes_what_is_cached_and_not_the_answer(tmp_path, tiny_target, backend):
    with LocalClient(build_repository(tmp_path, tiny_target, backend=backend)) as client:
        replies = [client.generate(CHAT, max_tokens=4, cache_salt=salt) for salt in ("a", "b", None, "a", None)]
    whole = replies[0].usage.prompt_tokens - 1
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 0, whole, whole]
    assert len({reply.text for reply in replies}) == 1
