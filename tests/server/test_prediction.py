"""Predicted outputs on real engines, through each client and the official openai package."""

import asyncio
import json
import string

import openai
import pytest

from specbuild import LocalClient
from specserve import AsyncClient, Client, InvalidRequest, UnsupportedOption
from support.checkpoints import byte_tokenizer
from support.commands import build_repository, cli, serving
from support.machines import machine_for
from support.metrics import eventually, metric

CHAT = [{"role": "user", "content": "Hello"}]
# A random model writes bytes that are not text, and so could not be predicted. With this bias it writes letters.
LETTERS = {str(token): 100 for token in byte_tokenizer().encode(string.ascii_letters, add_special_tokens=False).ids}
GREEDY = {"max_tokens": 80, "logit_bias": LETTERS, "temperature": 0}
SEEDED = GREEDY | {"temperature": 1, "seed": 3}


def edited(text):
    return text[:20] + "123" + text[20:40] + text[44:60] + "4" + text[61:]


def assert_only_the_speed_changes(client, **options):
    plain = client.generate(CHAT, draft_tokens=0, **options)
    predictions = [plain.text, edited(plain.text), "0123456789 " * 9, ""]
    # A fixed length does not depend on the clock.
    replies = [client.generate(CHAT, prediction=each, draft_tokens=8, **options) for each in predictions]
    right, partly, wrong, empty = (reply.usage for reply in replies)
    assert (right.accepted_prediction_tokens > 65, right.rejected_prediction_tokens) == (True, 0)
    assert partly.accepted_prediction_tokens > 40
    assert partly.rejected_prediction_tokens > 0
    assert wrong.accepted_prediction_tokens == empty.accepted_prediction_tokens == empty.rejected_prediction_tokens == 0
    for each in predictions[:3]:
        replies += client.generate_many([CHAT] * 3, prediction=each, **options)
    assert [reply.token_ids for reply in replies] == [plain.token_ids] * 13


@pytest.fixture(scope="module")
def server(tiny_repository):
    with serving(tiny_repository, "--openai-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def answer(client):
    return client.generate(CHAT, **SEEDED).text


@pytest.mark.parametrize(
    "options",
    [GREEDY, SEEDED, {"regex": "[a-z]{30}-[A-Z]{49}", "temperature": 1, "seed": 3}],
    ids=["greedy", "seeded", "grammar"],
)
def test_on_cpu(client, options):
    assert_only_the_speed_changes(client, **options)


def test_on_torch_without_a_server(tiny_target):
    with LocalClient({"backend": "torch", "target": {"model": str(tiny_target)}}) as client:
        assert_only_the_speed_changes(client, **SEEDED)


@pytest.mark.full
def test_on_tensorrt(tmp_path, tiny_target, tiny_draft):
    with (
        machine_for("tensorrt", tmp_path),
        serving(build_repository(tmp_path, tiny_target, tiny_draft, backend="tensorrt")) as server,
        Client(server.url) as client,
    ):
        assert_only_the_speed_changes(client, **GREEDY)
        with pytest.raises(UnsupportedOption, match="Leave out prediction or seed"):
            client.generate(CHAT, prediction="Hello", **SEEDED)


def test_the_async_clients_rounds_and_the_metrics_name_the_prediction(server, answer):
    async def rounds():
        async with AsyncClient(server.url) as client:
            return [chunk.round async for chunk in client.stream(CHAT, prediction=answer, draft_tokens=8, **SEEDED)]

    assert {each.source for each in asyncio.run(rounds()) if each} == {"prediction"}
    eventually(lambda: metric(server, "accepted_tokens_total", source="prediction") > 65)


def test_the_openai_package_whole_and_streamed(server, client, answer):
    text = edited(answer)
    usage = client.generate(CHAT, prediction=text, draft_tokens=8, **SEEDED).usage
    expected = usage.accepted_prediction_tokens, usage.rejected_prediction_tokens
    parts = [{"type": "text", "text": part} for part in (text[:30], text[30:])]
    request = {"model": "tiny", "messages": CHAT, "extra_body": {"draft_tokens": 8}, **SEEDED}
    address, http = f"http://{server.address('OpenAI')}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=address, api_key="none", max_retries=0, http_client=http) as api:
        whole = api.chat.completions.create(prediction={"type": "content", "content": text}, **request)
        *events, last = api.chat.completions.create(
            prediction={"type": "content", "content": parts},
            stream=True,
            stream_options={"include_usage": True},
            **request,
        )
    assert whole.choices[0].message.content == "".join(e.choices[0].delta.content or "" for e in events) == answer
    for details in (whole.usage.completion_tokens_details, last.usage.completion_tokens_details):
        assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == pytest.approx(
            expected, abs=9
        )
        assert details.rejected_prediction_tokens > 0


def test_the_command_line_takes_a_file_or_the_text(server, answer, tmp_path):
    (file := tmp_path / "old answer.txt").write_text(answer)
    command = ["generate", "Hello", "--url", server.url, "--json", "--logit-bias", json.dumps(LETTERS)]
    command += ["--max-tokens", 80, "--temperature", 1, "--seed", 3, "--draft-tokens", 8, "--prediction"]
    for value in (file, f"{answer}\n"):
        reply = json.loads(cli(*command, value).stdout)
        assert (reply["text"], reply["usage"]["accepted_prediction_tokens"] > 65) == (answer, True)
    assert "Cannot read 'missing.py'" in cli(*command, "missing.py", status=2).stderr


def test_bench_sends_a_files_predictions_only_when_asked(server, tmp_path, monkeypatch):
    sent, stream = [], Client.stream
    monkeypatch.setattr(Client, "stream", lambda *args, **keys: sent.append(keys) or stream(*args, **keys))
    (file := tmp_path / "mine.jsonl").write_text(json.dumps({"prompt": "Hi", "prediction": "Hello there"}))
    command = ["bench", "--url", server.url, "--concurrency", 1, "--max-tokens", 4]
    cli(*command, "--prompts", file)
    assert not any(each["prediction"] for each in sent)
    cli(*command, "--prompts", file, "--predictions")
    assert [(each["draft_tokens"], each["prediction"]) for each in sent[-2:]] == [(None, "Hello there"), (0, None)]
    assert "no prompt has a field named prediction" in cli(*command, "--predictions", status=2).stderr


@pytest.mark.parametrize(
    ("value", "fault"),
    [("a" * (2**18 + 1), "262145 characters"), ("a" * (2**16 + 1), "65537 tokens"), (["a"], "must be a string")],
    ids=["characters", "tokens", "type"],
)
def test_a_prediction_that_is_too_long_or_not_text_is_refused(client, value, fault):
    with pytest.raises(InvalidRequest, match=fault) as refusal:
        client.generate(CHAT, prediction=value)
    assert refusal.value.param == "prediction"
