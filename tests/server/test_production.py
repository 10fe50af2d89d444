"""Limits, overload, metrics, draining and replicas, on real servers."""

import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2_grpc

from specserve import Client, InvalidRequest, Overloaded, Reply, SpecserveError, Unavailable
from specserve.client._protocol import encode_request
from specserve.runtime.api.options import OPTIONS
from specserve.runtime.triton.metrics import FAMILIES
from support.commands import FREE_PORTS, build_repository, cli, http, serving
from support.connections import posted
from support.metrics import eventually, metric, scrape

PROMPT = "Once upon a time"
ENDLESS = {"max_tokens": 30000, "end_id": -1, "draft_tokens": 0}
GENERATE = "v2/models/tiny/generate"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_target, tiny_draft):
    limits = {"max_seq_len": 32768, "max_batch_size": 2, "max_queue": 1}
    with serving(build_repository(tmp_path_factory.mktemp("small"), tiny_target, tiny_draft, limits=limits)) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, timeout=60, retries=0) as client:
        yield client
    eventually(lambda: metric(server, "running_requests") == 0)


def started(client, count):
    streams = [client.stream(PROMPT, **ENDLESS) for _ in range(count)]
    for stream in streams:
        next(stream)
    return streams


def test_a_full_queue_refuses_at_once_and_the_client_retries(server, client):
    running, before = started(client, 2), metric(server, "requests_total", outcome="overloaded")
    with ThreadPoolExecutor(2) as pool, Client(server.url, retries=20) as patient:
        waiting = pool.submit(client.generate, PROMPT, max_tokens=3)
        eventually(lambda: metric(server, "queue_depth") == 1)
        with pytest.raises(Overloaded, match="queue is full"):
            client.generate(PROMPT)
        assert "OVERLOADED: " in http(server.address("HTTP"), GENERATE, {"text_input": PROMPT})[1]
        client.check_health()
        retrying = pool.submit(patient.generate, PROMPT, max_tokens=3)
        eventually(lambda: metric(server, "requests_total", outcome="overloaded") >= before + 4)
        running.clear()
        assert retrying.result().token_ids == waiting.result().token_ids


def test_closing_a_client_under_a_request_is_a_typed_error(server):
    with ThreadPoolExecutor(1) as pool:
        with Client(server.url) as client:
            answer = pool.submit(client.generate, PROMPT, **ENDLESS)
            eventually(lambda: metric(server, "running_requests") == 1)
        with pytest.raises(SpecserveError, match="closed"):
            answer.result()
    eventually(lambda: metric(server, "running_requests") == 0)


def test_an_http_request_can_have_a_deadline(server):
    body = {"text_input": PROMPT, "max_tokens": 30000, "end_id": -1, "timeout_seconds": 0.25}
    assert "DEADLINE_EXCEEDED: " in http(server.address("HTTP"), GENERATE, body)[1]
    assert metric(server, "running_requests") == 0


@pytest.mark.parametrize(
    ("route", "fields", "outcome"),
    [
        ("generate_stream", {"stream": True}, "cancelled"),
        # Triton notices a hang-up only when it writes, and here it writes nothing until the end.
        ("generate", {"timeout_seconds": 0.5}, "deadline_exceeded"),
    ],
)
def test_an_http_caller_who_hangs_up_holds_a_slot_until_triton_writes_or_the_deadline(server, route, fields, outcome):
    before = metric(server, "requests_total"), metric(server, "requests_total", outcome=outcome)
    body = {"text_input": PROMPT, "max_tokens": 30000, "end_id": -1, **fields}
    posted(server.address("HTTP"), f"/v2/models/tiny/{route}", body).close()
    eventually(lambda: metric(server, "requests_total") > before[0])
    assert metric(server, "requests_total", outcome=outcome) == before[1] + 1
    assert metric(server, "running_requests") == 0


def test_a_long_stream_takes_a_bounded_number_of_responses(client):
    options = {"max_tokens": 3000, "end_id": -1, "draft_tokens": 0}
    chunks = list(client.stream(PROMPT, **options))
    assert 2048 < len(chunks) < 2900
    assert len(Reply.from_chunks(chunks).token_ids) == 3000


def test_metrics_count_what_a_reply_reports(server, client):
    names = ["draft_tokens_total", "accepted_tokens_total", "completion_tokens_total", "prompt_tokens_total"]
    names += ["time_to_first_token_seconds_count", "time_per_token_seconds_count"]

    def counts():
        return [
            *(metric(server, name) for name in names),
            metric(server, "rounds_total", source="model"),
            metric(server, "accepted_tokens_total", source="model", position="2"),
            metric(server, "requests_total", outcome="length"),
            metric(server, "requests_total"),
        ]

    before = counts()
    chunks = list(client.stream("A private prompt", max_tokens=40, end_id=-1, draft_tokens=4))
    client.check_health()
    made = chunks[-1].speculation
    second = sum(chunk.round.accepted >= 2 for chunk in chunks if chunk.round)
    assert 0 < made.accepted < made.drafted
    expected = [made.drafted, made.accepted, 40, 16, 1, 1, made.rounds, second, 1, 1]
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == expected
    assert "private" not in server.stderr


def test_the_docs_name_the_metrics_that_a_server_has(server, client):
    client.generate(PROMPT, max_tokens=20, draft_tokens=2)
    live = {sample.name for sample in scrape(server) if sample.name.startswith("specserve_")}
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    listed = set(re.findall(r"(?m)^\| `(specserve_\w+)`", page))
    assert (
        listed
        == {re.sub("_(bucket|count|sum)$", "", name) for name in live}
        == {f"specserve_{name}" for name in FAMILIES}
    )


def test_the_kv_cache_metrics_follow_a_request_from_running_to_idle(server, client):
    def used(state, role="target"):
        return metric(server, "kv_cache_used_tokens", state=state, role=role)

    planned = 2 * (32768 + 64)  # A slot has room for a tree after its last token.
    assert [metric(server, "kv_cache_capacity_tokens", role=role) for role in ("target", "draft")] == [planned] * 2
    stream = client.stream("z" * 5000, **ENDLESS)
    next(stream)
    eventually(lambda: used("running") >= 5000)
    assert used("running", "draft") == 0
    stream.close()
    eventually(lambda: used("running") == 0 and used("idle") >= 5000)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"text_input": "\xff\xfe"}', "text_input is not valid UTF-8"),
        (b'{"text_input": "a", "stop_words": ["\xff"]}', "stop_words is not valid UTF-8"),
        ({"text_input": "x" * (2**24 + 1)}, "send at most 16777216"),
        ({"text_input": "a", "stop_words": ["b"] * 65}, "at most 64"),
        ({"text_input": "a", "stop_words": ["b" * 1025]}, "1 to 1024 characters"),
        ({"text_input": "a", "timeout_seconds": -1}, "timeout_seconds"),
        ({"text_input": ["a", "b"]}, "batch"),
        ({"text_input": "a", "id": "specserve-health"}, "for health checks"),
        ({"messages": "[" * 10_000}, "nested too deeply"),
        (
            {"messages": json.dumps([{"role": "user", "content": "", "x": json.loads("[" * 40 + "]" * 40)}])},
            "32 levels",
        ),
        ({"messages": "{"}, "not valid JSON"),
        ({"messages": '[{"role": "user", "content": 7}]'}, "messages[0].content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(server, body, words):
    status, text = http(server.address("HTTP"), GENERATE, body)
    assert status == 400
    assert words in text


def test_a_tensor_of_the_wrong_shape_is_named(server):
    request = encode_request(PROMPT, {"max_tokens": 3}, stream=False)
    request.model_name = "tiny"
    next(tensor for tensor in request.inputs if tensor.name == "max_tokens").shape.append(1)
    with grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0)]) as channel:
        response = next(
            service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]), timeout=30)
        )
    assert "unexpected shape for input 'max_tokens'" in response.error_message


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 300) | st.floats(-1e30, 1e30) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner)
    ),
    max_leaves=6,
)
FIELDS = [each.tensor for each in OPTIONS.values() if not each.type.max_items and each.name != "max_tokens"]
FIELDS += ["stop_words", "input_ids", "other"]


@given(
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2), st.text(max_size=20) | st.lists(VALUES, max_size=2)
)
def test_any_request_is_answered_or_refused_and_never_fails_the_server(server, fields, prompt):
    body = {"text_input": prompt} if isinstance(prompt, str) else {"messages": json.dumps(prompt)}
    status, text = http(server.address("HTTP"), GENERATE, {**body, **fields, "max_tokens": 4})
    assert (status == 200) == ("finish_reason" in text)
    assert not re.search("SERVER_ERROR|Traceback|_specserve_runtime", text)


def test_invalid_requests_do_not_disturb_a_running_one(client):
    expected = client.generate(PROMPT, max_tokens=200, end_id=-1).token_ids
    tokens = []
    for chunk in client.stream(PROMPT, max_tokens=200, end_id=-1):
        tokens += chunk.token_ids
        with pytest.raises(InvalidRequest):
            client.generate("")
    assert tokens == expected


def test_sigterm_finishes_running_requests_and_refuses_new_ones(tiny_repository):
    with serving(tiny_repository) as server, Client(server.url, retries=0) as client:
        stream = client.stream(PROMPT, **ENDLESS | {"max_tokens": 4000})
        chunks = [next(stream)]
        server.process.send_signal(signal.SIGTERM)
        eventually(
            lambda: "shutting down" in http(server.address("HTTP"), GENERATE, {"text_input": "a", "max_tokens": 1})[1]
        )
        assert "shutting down" in cli("health", "--url", server.url, status=1).stderr
        assert len(Reply.from_chunks([*chunks, *stream]).token_ids) == 4000
        assert server.process.wait(60) == 0


def test_replicas_share_the_load_and_only_a_stream_that_has_begun_is_lost_with_one(tiny_repository):
    with (
        serving(tiny_repository) as first,
        serving(tiny_repository) as second,
        Client([first.url, second.url]) as client,
    ):
        prompts = [f"Prompt {number}" for number in range(120)]
        expected = [reply.token_ids for reply in client.generate_many(prompts, max_tokens=12)]
        assert all(30 < metric(server, "requests_total") < 90 for server in (first, second))
        streams = started(client, 2)
        with ThreadPoolExecutor(1) as pool:
            replies = pool.submit(client.generate_many, prompts, max_tokens=12)
            done = metric(first, "requests_total")
            eventually(lambda: metric(first, "requests_total") > done + 5)
            first.descendants()[0].kill()
            assert [reply.token_ids for reply in replies.result()] == expected
        second.descendants()[0].kill()
        for stream in streams:
            with pytest.raises(Unavailable):
                list(stream)


def test_a_damaged_file_of_the_right_size_is_refused_by_name(tiny_repository, tmp_path):
    copy = shutil.copytree(tiny_repository, tmp_path / "repo")
    with (copy / "tiny/1/target/weights.bin").open("r+b") as file:
        os.pwrite(file.fileno(), b"flipped", 5000)
    assert "target/weights.bin is damaged" in cli("serve", copy, *FREE_PORTS, status=1).stderr
