"""A request's choices are admitted, drained and limited together, on a server with a batch of 2 and a queue of 4."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from specserve import Client, InvalidRequest
from specserve.runtime.api.limits import MAX_PROMPT_LOGPROBS
from support.commands import build_repository, gateway, http, serving
from support.leftovers import shared_memory_of
from support.metrics import eventually, metric

SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 2**64 - 3}
LONG = {"prompt": "Hi", "max_tokens": 300, "temperature": 0, "ignore_eos": True, "draft_tokens": 0}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, tiny_target, tiny_draft):
    limits = {"max_seq_len": 32768, "max_batch_size": 2, "max_queue": 4}
    return build_repository(tmp_path_factory.mktemp("choices"), tiny_target, tiny_draft, limits=limits)


@pytest.fixture(scope="module")
def server(repository):
    with serving(repository, "--openai-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def complete(server, body):
    status, text = http(server.address("OpenAI"), "v1/completions", body)
    if status != 200:
        return status, json.loads(text)["error"]
    texts = {}
    for event in text.removesuffix("data: [DONE]\n\n").split("data: ")[1:] if body.get("stream") else [text]:
        for choice in json.loads(event)["choices"]:
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return status, [texts[index] for index in range(len(texts))]


def alone(client, prompt, index):
    options = SAMPLED | {"seed": (SAMPLED["seed"] + index) % 2**64}
    return (
        client.generate(prompt, **options)
        if isinstance(prompt, str)
        else client.generate("", input_ids=prompt, **options)
    ).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompts", "n"), [(["Hi"], 8), (["Hi", [40, 41], "é"], 2), ([[40, 41]], 3), (["a", "b"], 1)])
def test_more_choices_than_the_batch_and_the_queue_hold_are_each_as_they_are_alone(server, client, prompts, n, stream):
    expected = [alone(client, prompt, index) for prompt in prompts for index in range(n)]
    assert len(set(expected)) == len(expected)
    before = metric(server, "requests_total")
    assert complete(server, {"prompt": prompts, "n": n, "stream": stream, **SAMPLED}) == (200, expected)
    assert metric(server, "requests_total") == before + len(expected)
    assert metric(server, "running_requests") == metric(server, "queue_depth") == 0


def test_one_bad_prompt_refuses_the_request_before_any_choice_runs(server):
    before = metric(server, "completion_tokens_total")
    for bad, code in [("x" * 40000, "context_length_exceeded"), ([1] * 40000, "context_length_exceeded"), ("", None)]:
        status, error = complete(server, {"prompt": ["Hi"] * 5 + [bad], "stream": True})
        assert (status, error["param"], error["code"]) == (400, "prompt", code)
    assert metric(server, "completion_tokens_total") == before


@pytest.mark.parametrize("n", [2, 32], ids=["as many as slots", "more"])
def test_endless_choices_leave_a_slot_to_others(server, client, n):
    body = {"text_input": "Hi", "num_choices": n, "max_tokens": 30000, "end_id": -1, "timeout_seconds": 2}
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(http, server.address("HTTP"), "v2/models/tiny/generate", body)
        eventually(lambda: metric(server, "running_requests"))
        assert (metric(server, "running_requests"), metric(server, "queue_depth")) == (1, 0)
        assert client.generate("Hi", max_tokens=1).finish_reason
        assert "DEADLINE_EXCEEDED" in endless.result()[1]
    assert metric(server, "running_requests") == 0


def test_the_prompts_log_probabilities_are_counted_over_all_choices(server):
    body = {"prompt": "x" * (MAX_PROMPT_LOGPROBS // 21 // 32 + 1), "n": 32, "echo": True, "logprobs": 20}
    status, error = complete(server, body)
    assert (status, error["param"]) == (400, "echo")
    assert f"at most {MAX_PROMPT_LOGPROBS}" in error["message"]


@pytest.mark.parametrize(
    ("junk", "excess"), [([[[]]] * 2**15, "lists and objects"), ([0] * 2**18, "values"), ([""] * 2**18, "strings")]
)
def test_a_messages_unknown_keys_count_towards_its_limits(client, junk, excess):
    with pytest.raises(InvalidRequest, match=rf"messages has more than \d+ {excess}"):
        client.generate([{"role": "user", "content": "Hi", "extra": junk}])
    assert client.generate([{"role": "user", "content": "Hi", "extra": junk[:9000]}], max_tokens=1).finish_reason


def test_a_refused_request_gives_its_shared_memory_back_at_once(server, client):
    for _ in range(12):
        with pytest.raises(InvalidRequest, match="tokens"):
            client.generate("x" * 2**22)
    regions = shared_memory_of(server.descendants())
    assert 2**22 < sum(region.stat().st_size for region in regions) < 8 * 2**22


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"text_input": "Hi", "num_choices": 0}, "num_choices is 0"),
        ({"prompts": '["a", "b"]', "num_choices": 17}, "1 to 32 choices"),
        ({"prompts": '["a", "b"]', "task": "tokenize"}, "1 to 1 choices"),
        ({"prompts": '["a"]', "text_input": "b"}, "both set"),
        ({"prompts": "[1]"}, "texts or lists of token ids"),
        ({"prompts": "[[0.5]]"}, "token ids"),
        ({"prompts": '["\\ud800"]'}, "lone surrogate"),
        ({"text_input": "Hi", "num_choices": 2, "max_tokens": 1, "id": "specserve-health"}, "one token"),
    ],
)
def test_bad_choices_are_refused_on_the_wire(server, body, words):
    status, text = http(server.address("HTTP"), "v2/models/tiny/generate", body)
    assert (status, "INVALID_REQUEST" in text, words in text) == (400, True, True), text


def test_a_drain_waits_for_choices_that_have_not_begun(repository, client):
    with serving(repository, "--openai-port", 0) as draining, ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, draining, LONG | {"n": 12})
        eventually(lambda: metric(draining, "running_requests"))
        draining.process.send_signal(signal.SIGTERM)
        assert metric(draining, "requests_total") < 9
        assert answer.result() == (200, [client.generate("Hi", max_tokens=300, end_id=-1).text] * 12)
        assert draining.process.wait(60) == 0


def test_another_replica_takes_over_a_whole_answer_whose_first_choices_had_come(repository, server, client):
    with (
        serving(repository) as doomed,
        gateway("--url", f"{doomed.url},{server.url}") as front,
        ThreadPoolExecutor() as pool,
    ):
        answers = [pool.submit(complete, front, LONG | {"n": 8}) for _ in range(2)]
        eventually(lambda: metric(doomed, "requests_total", outcome="length"))
        assert metric(doomed, "running_requests")
        next(process for process in doomed.descendants() if process.name() == "tritonserver").kill()
        expected = 200, [client.generate("Hi", max_tokens=300, end_id=-1).text] * 8
        assert [answer.result() for answer in answers] == [expected] * 2
