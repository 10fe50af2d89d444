"""The OpenAI API, through the official package and as plain HTTP, over a real server."""

import json
import shutil
import signal
import socket
import subprocess

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import Client
from support.checkpoints import byte_tokenizer
from support.commands import build_repository, gateway, http, serving
from support.metrics import eventually, metric

CHAT = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 20}
ENDLESS = {"prompt": "Hi", "max_tokens": 30000, "ignore_eos": True, "draft_tokens": 0}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_target, tiny_draft):
    folder, limits = tmp_path_factory.mktemp("gateway"), {"max_seq_len": 32768, "max_batch_size": 8, "max_queue": 0}
    (folder / "key").write_text("key\n")
    with serving(
        build_repository(folder, tiny_target, tiny_draft, limits=limits),
        "--openai-port",
        0,
        "--api-key-file",
        folder / "key",
    ) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    with official(server) as api:
        yield api


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def official(server):
    address = f"http://{server.address('OpenAI')}/v1"
    return openai.OpenAI(
        base_url=address, api_key="key", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def post(server, body, route="v1/completions"):
    status, text = http(server.address("OpenAI"), route, body, KEY)
    return status, json.loads(text)


def test_models(api):
    assert [model.id for model in api.models.list()] == ["tiny"]
    assert api.models.retrieve("tiny-target").max_model_len == 32768
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4'"):
        api.completions.create(model="gpt-4", prompt="Hi")
    with pytest.raises(openai.AuthenticationError, match="API key"):
        api.with_options(api_key="other").models.list()


def test_chat_whole_and_streamed_is_the_clients_answer(api, client):
    expected, options = (
        client.generate(CHAT, max_tokens=20, draft_tokens=3),
        {**GREEDY, "extra_body": {"draft_tokens": 3}},
    )
    whole = api.chat.completions.create(
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], **options
    )
    *chunks, last = api.chat.completions.create(
        messages=CHAT, stream=True, stream_options={"include_usage": True}, **options
    )
    assert (
        whole.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in chunks) == expected.text
    )
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason, last.choices) == (
        "assistant",
        "length",
        [],
    )
    assert last.usage.completion_tokens_details == whole.usage.completion_tokens_details
    assert last.usage.total_tokens == whole.usage.total_tokens
    details, made = last.usage.completion_tokens_details, expected.speculation
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.total_tokens,
    )
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (
        made.accepted,
        made.drafted - made.accepted,
    )


def test_a_reply_can_be_sent_back_and_a_developer_is_the_system(api, client):
    reply = api.chat.completions.create(messages=CHAT, **GREEDY).choices[0].message
    theirs = [{"role": "developer", "content": "Be brief"}, *CHAT, reply.model_dump(), *CHAT]
    ours = [{"role": "system", "content": "Be brief"}, *CHAT, {"role": "assistant", "content": reply.content}, *CHAT]
    assert (
        api.chat.completions.create(messages=theirs, **GREEDY).choices[0].message.content
        == client.generate(ours, max_tokens=20).text
    )


def test_completions_of_texts_and_token_ids(api, client):
    texts = [client.generate(prompt, max_tokens=20).text for prompt in ("One", "Two")]
    both = api.completions.create(prompt=["One", "Two"], n=2, echo=True, **GREEDY)
    assert [(c.index, c.text) for c in both.choices] == list(enumerate(["One" + texts[0]] * 2 + ["Two" + texts[1]] * 2))
    assert both.usage.prompt_tokens == 6
    ids = byte_tokenizer().encode("One").ids
    assert "".join(c.choices[0].text for c in api.completions.create(prompt=ids, stream=True, **GREEDY)) == texts[0]
    assert api.completions.create(prompt="One", stop=texts[0][5:8], **GREEDY).choices[0].finish_reason == "stop"


def test_the_defaults_are_openais(server, client):
    answer = post(server, {"prompt": "Hi", "seed": 3, "n": 2, "ignore_eos": True})[1]
    expected = [client.generate("Hi", temperature=1, max_tokens=16, seed=seed, end_id=-1).text for seed in (3, 4)]
    assert [choice["text"] for choice in answer["choices"]] == expected
    neutral = {
        "logprobs": None,
        "best_of": 1,
        "logit_bias": {},
        "user": "a",
        "tools": [],
        "top_k": -1,
        "stop": "",
        "top_p": 0,
    }
    assert (
        post(server, {"prompt": "Hi", **neutral})[1]["choices"][0]["text"] == client.generate("Hi", max_tokens=16).text
    )


def test_usage_on_every_event(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [
        chunk.usage for chunk in api.completions.create(prompt="Hello", stream=True, stream_options=options, **GREEDY)
    ]
    assert {usage.prompt_tokens for usage in usages} == {5}
    assert usages[0].completion_tokens < usages[-1].completion_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "field",
    [
        {"logprobs": 0},
        {"logit_bias": {"1": 200}},
        {"verbosity": "low"},
        {"temprature": 1},
        {"temperature": -1},
        {"max_tokens": "many"},
        {"n": 33},
        {"stop": ["a"] * 65},
        {"draft_tokens": 99},
        {"messages": []},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(server, field, stream):
    status, answer = post(server, {"messages": CHAT, "stream": stream, **field}, "v1/chat/completions")
    assert (status, answer["error"]["type"], answer["error"]["param"]) == (400, "invalid_request_error", *field)
    assert next(iter(field)) in answer["error"]["message"]


def test_other_errors_have_openais_shape(server):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "text parts" in post(server, {"messages": image}, "v1/chat/completions")[1]["error"]["message"]
    assert post(server, {"prompt": "x" * 40000})[1]["error"]["code"] == "context_length_exceeded"
    assert [post(server, body)[0] for body in (b"{", b"[" * 100_000, b"\xff", b'{"\\ud800": 1}', [])] == [400] * 5
    assert post(server, {}, "v1/embeddings")[0] == 404


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)
NAMES = [
    "prompt",
    "seed",
    "stop",
    "top_p",
    "top_k",
    "model",
    "stream_options",
    "echo",
    "min_tokens",
    "tools",
    "temperature",
]


@given(st.dictionaries(st.sampled_from(NAMES), JSON, min_size=1, max_size=2))
def test_no_body_makes_the_gateway_fail(server, fields):
    assert post(server, {"prompt": "Hi", "max_tokens": 2, **fields})[0] in (200, 400, 404)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_is_a_429_and_hanging_up_cancels(server, api, stream):
    host, _, port = server.address("OpenAI").partition(":")
    body = json.dumps({**ENDLESS, "n": 4, "stream": stream})  # One request alone never takes every slot.
    with socket.create_connection((host, int(port))) as first, socket.create_connection((host, int(port))) as second:
        head = ["POST /v1/completions HTTP/1.1", "Host: a", "Authorization: Bearer key", f"Content-Length: {len(body)}"]
        for caller in (first, second):
            caller.sendall("\r\n".join([*head, "", body]).encode())
        eventually(lambda: metric(server, "running_requests") == 8)
        with pytest.raises(openai.RateLimitError) as caught:
            api.completions.create(prompt="Hi", stream=stream, **GREEDY)
        assert caught.value.response.headers["retry-after"] == "1"
    eventually(lambda: metric(server, "running_requests") == 0, seconds=10)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_works_on_both_apis(server, client):
    def curl(url, body):
        command = ["curl", "-sS", "--noproxy", "*", url, "-H", "Authorization: Bearer key", "-d", json.dumps(body)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    expected = client.generate("Hi", max_tokens=20).text
    assert (
        curl(f"{server.address('OpenAI')}/v1/completions", {"prompt": "Hi", **GREEDY})["choices"][0]["text"] == expected
    )
    upstream = {"text_input": "Hi", "max_tokens": 20, "bad_words": "", "stop_words": ""}
    assert curl(f"{server.address('HTTP')}/v2/models/tiny/generate", upstream)["text_output"] == expected


def test_a_gateway_of_its_own_outlives_a_replica_and_drains(server, tiny_repository):
    with (
        serving(tiny_repository) as doomed,
        gateway("--url", f"{doomed.url},{server.url}", "--max-body-mib", 0.01) as front,
        official(front) as api,
    ):
        assert post(front, {"prompt": "x" * 20000})[0] == 413
        streams = [api.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=ENDLESS) for _ in range(2)]
        assert metric(doomed, "running_requests") == metric(server, "running_requests") == 1
        doomed.descendants()[0].kill()
        assert all(api.completions.create(prompt="Hi", **GREEDY).choices for _ in range(4))
        for stream in streams:
            stream.close()
        last = api.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=ENDLESS | {"max_tokens": 1500})
        front.process.send_signal(signal.SIGTERM)
        assert list(last)[-1].choices[0].finish_reason == "length"
        assert front.process.wait(60) == 0


def test_a_stream_that_breaks_ends_in_an_error_and_then_there_is_a_503(tiny_repository):
    with serving(tiny_repository) as doomed, gateway("--url", doomed.url) as front, official(front) as api:
        assert http(front.address("OpenAI"), "health")[0] == 200
        stream = api.completions.create(model="tiny", prompt="Hi", stream=True, extra_body=ENDLESS)
        doomed.descendants()[0].kill()
        with pytest.raises(openai.APIError, match="No model server"):
            list(stream)
        status, answer = post(front, {"prompt": "Hi"})
        assert status == 503
        assert doomed.url not in str(answer)
        eventually(lambda: http(front.address("OpenAI"), "health")[0] == 503)
