"""Prompt lookup on the real vLLM, with a scripted model: grammars, tools, load, `verify` and `bench`."""

import json

import openai
import pytest
import torch
import transformers

from clients.forecaster import ANSWER, ARGUMENTS, REASONING, write_forecaster
from specserve import Client
from support.commands import cli
from support.families import greedy_tokens
from support.leftovers import Footprint
from support.metrics import eventually, metric
from support.vllm import build_for_vllm, needs_vllm, serving_vllm

pytestmark = needs_vllm

CHAT = [{"role": "user", "content": "How is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
LIMITS = {"max_seq_len": 512, "max_num_tokens": 512, "max_batch_size": 12}


@pytest.fixture(scope="module")
def model(public_folder):
    return write_forecaster(public_folder / "forecaster")


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    """With drafts of 31 tokens, a step of more than eight requests would verify too many."""
    folder, speculation = tmp_path_factory.mktemp("lookup"), {"max_draft_tokens": 31}
    with serving_vllm(
        build_for_vllm(folder, model, limits=LIMITS, speculation=speculation), "--openai-port", 0
    ) as made:
        yield made


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def test_text_is_drafted_from_the_requests_own_prompt_and_never_from_another_callers(client, model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    repeated = f"<|call|><think>{REASONING}</think>{CALL}<|end|><|call|>"
    copied, fresh = (client.generate(prompt, max_tokens=10) for prompt in (repeated, "<|call|>"))
    assert copied.token_ids == fresh.token_ids == greedy_tokens(reference, client.tokenize(repeated), 10)
    assert (copied.speculation.rounds, copied.speculation.accepted) == (1, 9)
    assert fresh.speculation.accepted == 0


def test_drafts_are_accepted_under_a_grammar_and_cut_where_it_forbids_them(client):
    digits = "7" * 40  # Off its scripts, this model's favourite digit is 7.
    reply = client.generate(f"{digits} and ", regex="[0-9]{12}-[0-3]")
    assert (reply.text[:13], len(reply.text), reply.finish_reason) == ("7" * 12 + "-", 14, "stop")
    assert reply.speculation.accepted >= 8


def test_a_schema_and_a_choice_are_followed_where_the_model_would_say_something_else(client):
    schema = {"type": "object", "properties": {"n": {"enum": [5, 7]}}, "required": ["n"], "additionalProperties": False}
    assert json.loads(client.generate(CHAT, json_schema=schema, max_tokens=30).text) == {"n": 7}
    assert client.generate(CHAT, choice=["no", "7 days"], max_tokens=30).text == "7 days"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_openai_package_completes_a_tool_call(server, choice):
    web = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://{server.address('OpenAI')}/v1", api_key="unused", http_client=web) as api:
        asked = {"model": "tiny", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        [first] = api.chat.completions.create(messages=CHAT, tool_choice=choice, **asked).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name, call.function.arguments) == (
            "tool_calls",
            "weather",
            ARGUMENTS,
        )
        later = [*CHAT, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        pieces = api.chat.completions.create(messages=later, stream=True, **asked)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices) == ANSWER


def test_drafts_get_shorter_under_load_and_answers_stay_the_same(server, client):
    def rounds(length):
        return metric(server, "rounds_total", source="lookup", length=str(length))

    asked = {"max_tokens": 64, "logit_bias": {client.tokenize("x")[0]: 100}}
    alone = client.generate("x" * 40, **asked)
    assert rounds(31) > 0 == rounds(15)
    replies = client.generate_many(["x" * 40] * 12, concurrency=12, **asked)
    assert {reply.text for reply in replies} == {alone.text}
    assert rounds(15) > 0


def test_verify_and_bench_compare_it_with_a_server_that_does_not_speculate(server, model, tmp_path):
    assert "--baseline-url" in cli("verify", "--url", server.url, status=2).stderr
    memory = {"gpu_memory_gib": 3.5, "engine_args": {"kv_cache_memory_bytes": None}}
    repository = build_for_vllm(tmp_path, model, limits=LIMITS, speculation={"prompt_lookup": False}, **memory)
    (prompts := tmp_path / "prompts.txt").write_text("How is the weather?\n")
    with serving_vllm(repository, unload=True) as plain:
        footprint = Footprint(plain)
        assert 1 < metric(plain, "kv_cache_capacity_tokens") * 1024 / 2**30 < 3.5  # A token takes 1 KiB.
        both = ["--url", server.url, "--baseline-url", plain.url, "--prompts", prompts, "--max-tokens", 6, "--json"]
        report = json.loads(cli("verify", *both, "--samples", 0).stdout)
        assert "pass" in {check["status"] for check in report["checks"]} <= {"pass", "skip"}
        assert json.loads(cli("bench", *both).stdout)["version"] == 1
        assert metric(plain, "draft_tokens_total") == 0 < metric(plain, "completion_tokens_total")
    assert plain.process.returncode == 0
    eventually(lambda: not footprint.left())
