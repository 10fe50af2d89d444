"""The clients and the wire, against a real Triton server with a tiny pair, on each backend."""

import asyncio
import json
import queue
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import jsonschema
import numpy as np
import pytest
import tritonclient.grpc as triton
from scipy.special import log_softmax
from tritonclient.utils import np_to_triton_dtype

from specbuild import LocalClient
from specserve import (
    AsyncClient,
    Client,
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    ModelInfo,
    Reply,
    SpecserveError,
    Unavailable,
    UnsupportedOption,
)
from specserve.runtime.api.options import Options
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import Segment
from support.checkpoints import byte_tokenizer
from support.commands import build_repository, cli, http, serving
from support.distribution import answer_probabilities, p_value
from support.machines import machine_for
from support.schemas import random_schema
from support.scripted import greedy_oracle
from support.scripted import request as token_request

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time"
PROMPT_IDS = byte_tokenizer().encode(PROMPT).ids
CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 30000, "end_id": -1}
INT8 = ("cpu", "tensorrt")
SLOTS = 4
SAMPLINGS = [{"temperature": 0.8}, {"temperature": 1.5, "top_k": 5, "top_p": 0.9}]


@pytest.fixture(scope="module", params=["cpu", "tensorrt", "torch", "llmapi"])
def server(request, tmp_path_factory, tiny_target, tiny_draft):
    folder, limits = tmp_path_factory.mktemp(request.param), {"max_seq_len": 32768, "max_batch_size": SLOTS}
    with machine_for(request.param, folder) as machine:
        keys = {"backend": request.param, "limits": limits}
        target = {"model": str(tiny_target), "quantization": "int8" if request.param in INT8 else "none"}
        if request.param == "llmapi":
            keys["speculation"] = {"max_draft_tokens": 3}
        with serving(build_repository(folder, target, tiny_draft, **keys)) as server:
            server.machine, server.backend = machine, request.param
            server.ours = request.param != "llmapi"  # whether our own loop speculates
            yield server


@pytest.fixture
def client(server):
    with Client(server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def cpu_twin(server, tiny_target, tmp_path_factory):
    """A cpu repository of the server's target, at the same precision. The stand-in engines round nothing."""
    target = {"model": str(tiny_target), "quantization": "int8" if server.backend == "cpu" else "none"}
    return build_repository(tmp_path_factory.mktemp("twin"), target)


@pytest.fixture(scope="module")
def target_logits(cpu_twin):
    model = CpuRunner(cpu_twin / "tiny/1/target", 256, 1)
    return lambda context: model.forward([Segment(0, 0, context, 1)])[0][0]


def refused_on_llmapi(server, client, **options):
    """What that backend cannot do must be refused by name, where the others honour it."""
    lacking = [name for name, value in options.items() if name != "draft_tokens" or value not in (None, 3)]
    if server.ours or not lacking:
        return False
    with pytest.raises(UnsupportedOption, match=f"^({'|'.join(lacking)}) is .*llmapi") as caught:
        client.generate(PROMPT, temperature=1, **options)
    assert caught.value.param in lacking
    return True


def post(server, route, body):
    return http(server.address("HTTP"), f"v2/models/tiny/{route}", body)[1]


@pytest.mark.parametrize("draft_tokens", [None, 0, 1, 3, 8])
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.5}, {"presence_penalty": -3}, {"frequency_penalty": 2}, {"min_tokens": 50}]
)
def test_greedy_answers_are_the_targets_own(server, client, target_logits, draft_tokens, options):
    if refused_on_llmapi(server, client, draft_tokens=draft_tokens, **options):
        return
    reply = client.generate(PROMPT, max_tokens=60, draft_tokens=draft_tokens, **options)
    expected = greedy_oracle(target_logits, token_request(PROMPT_IDS, {257, 258}, max_tokens=60, **options))
    assert (reply.token_ids, reply.finish_reason) == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT), len(reply.token_ids))
    if draft_tokens is not None:
        assert (reply.speculation.accepted > 0) == (draft_tokens > 0)
        assert reply.speculation.accepted <= reply.speculation.drafted <= draft_tokens * reply.speculation.rounds


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_an_end_token_stops_the_answer_unless_min_tokens_bans_it(server, client, draft_tokens):
    if refused_on_llmapi(server, client, draft_tokens=draft_tokens):
        return
    tokens = client.generate(PROMPT, max_tokens=12, end_id=-1).token_ids
    options = {"max_tokens": 12, "end_id": tokens[5], "draft_tokens": draft_tokens}
    reply = client.generate(PROMPT, **options)
    assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(tokens[5])], "stop")
    if not refused_on_llmapi(server, client, min_tokens=9):
        assert len(client.generate(PROMPT, min_tokens=9, **options).token_ids) >= 9


def test_a_stream_sends_each_round_and_joins_to_the_whole_answer(client):
    options = {"max_tokens": 60, "end_id": -1, "draft_tokens": 3}
    chunks = list(client.stream(CHAT, **options))
    assert all(1 <= len(chunk.token_ids) <= 4 for chunk in chunks)
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    streamed, whole = Reply.from_chunks(chunks), client.generate(CHAT, **options)
    assert (streamed.text, streamed.token_ids, streamed.usage) == (whole.text, whole.token_ids, whole.usage)


def test_a_stop_string_cuts_the_text(client):
    text = client.generate(PROMPT, max_tokens=60, end_id=-1).text
    stop = text[20:23]
    reply = client.generate(PROMPT, max_tokens=60, end_id=-1, stop=stop)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_seed_repeats_and_no_seed_is_fresh_and_returned(server, client):
    options = {"temperature": 0.8, "max_tokens": 30, "end_id": -1}
    first, second = (client.generate(PROMPT, **options) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert first.seed != second.seed
    if refused_on_llmapi(server, client, seed=7):
        return
    seeded = [client.generate(PROMPT, seed=2**64 - 7, **options) for _ in range(2)]
    assert seeded[0].token_ids == seeded[1].token_ids
    assert seeded[0].seed == 2**64 - 7
    fixed = client.generate(PROMPT, draft_tokens=2, **options)
    assert client.generate(PROMPT, draft_tokens=2, seed=fixed.seed, **options).token_ids == fixed.token_ids


def fit_of_samples(server, target_logits, options):
    options = {"max_tokens": 3, "end_id": -1, **options}

    async def sample():
        async with AsyncClient(server.url) as client:
            answers = []
            for seeds in np.arange(800).reshape(-1, 16).tolist():
                chosen = [{"seed": seed, "draft_tokens": 2} if server.ours else {} for seed in seeds]
                asked = (client.generate(PROMPT, **more, **options) for more in chosen)
                answers += [reply.token_ids for reply in await asyncio.gather(*asked)]
            return answers

    expected = answer_probabilities(target_logits, PROMPT_IDS, Options(**options), smallest=1e-3)
    return p_value(asyncio.run(sample()), expected)


@pytest.mark.full
@pytest.mark.parametrize("options", SAMPLINGS)
def test_sampled_answers_follow_the_targets_distribution(server, client, cpu_twin, target_logits, options):
    if server.backend == "torch":  # It has cpu's sampler, so every draw must be the same.
        with LocalClient(cpu_twin) as twin:
            for seed in range(16):
                asked = {"max_tokens": 3, "end_id": -1, "seed": seed, "draft_tokens": 2, **options}
                assert client.generate(PROMPT, **asked).token_ids == twin.generate(PROMPT, **asked).token_ids
        return
    if server.backend != "cpu" and "top_k" not in options:
        pytest.skip("The sampler is the stand-in's, and the other case shows that every option reaches it.")
    assert fit_of_samples(server, target_logits, options) > (1e-3 if server.ours else 1e-6)  # llmapi has no seeds
    if server.backend == "tensorrt" and "top_k" in options:  # and they would not, without the logits that we send
        with server.machine.fault("target", "ids only"):
            assert fit_of_samples(server, target_logits, options) < 1e-6


def test_sixteen_requests_from_threads_match_their_solo_runs(client):
    def answer(number):
        return client.generate(f"Prompt {number} " * (1 + 3 * number), max_tokens=40).token_ids

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, range(16))) == [answer(number) for number in range(16)]


def test_the_async_client_gives_the_same_answers(server, client):
    async def ask():
        async with AsyncClient(server.url) as other:
            await other.wait_until_ready()
            with pytest.raises(InvalidRequest, match="draft_tokens is 9"):
                await other.generate(CHAT, draft_tokens=9)
            return await other.generate(CHAT, max_tokens=20), [c async for c in other.stream(CHAT, max_tokens=20)]

    reply, chunks = asyncio.run(ask())
    assert reply.text == "".join(chunk.text for chunk in chunks) == client.generate(CHAT, max_tokens=20).text


@pytest.mark.parametrize("way", ["break", "async break", "deadline"])
def test_abandoned_requests_free_their_slots(server, client, way):
    async def leave_async():
        async with AsyncClient(server.url) as other:
            for _ in range(SLOTS):
                async with aclosing(other.stream(PROMPT, **ENDLESS)) as chunks:
                    await anext(chunks)
            return await other.generate(PROMPT, max_tokens=2, timeout=5)

    if way == "async break":
        assert asyncio.run(leave_async()).token_ids
        return
    for _ in range(SLOTS):
        if way == "deadline":
            with pytest.raises(DeadlineExceeded, match=r"within 0\.2 s"):
                client.generate(PROMPT, timeout=0.2, **ENDLESS)
        else:
            for _ in client.stream(PROMPT, **ENDLESS):
                break
    assert client.generate(PROMPT, max_tokens=2, timeout=5).token_ids


def test_requests_beyond_the_batch_size_wait_their_turn(client):
    running = [client.stream(PROMPT, **ENDLESS) for _ in range(SLOTS)]
    for stream in running:
        next(stream)
    with pytest.raises(DeadlineExceeded):
        client.generate(PROMPT, max_tokens=2, timeout=1)
    client.check_health()  # a busy server is a healthy one
    running.pop().close()
    assert client.generate(PROMPT, max_tokens=2, timeout=5).token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"top_p": 100}, "top_p is 100, but must be a number from 0 to 1"),
        (PROMPT, {"temperature": float("nan")}, "temperature is nan"),
        (PROMPT, {"max_tokens": 2**40}, "max_tokens is 1099511627776"),
        (PROMPT, {"max_tokens": 1.5}, "must be a whole number"),
        (PROMPT, {"min_tokens": 300, "max_tokens": 256}, r"above max_tokens \(256\)"),
        (PROMPT, {"stop": [""]}, "stop holds ''"),
        (PROMPT, {"max_token": 3}, "Did you mean max_tokens"),
        (PROMPT, {"timeout": 0}, "timeout is 0"),
        (PROMPT, {"draft_tokens": 1000}, "draft_tokens is 1000"),
        (PROMPT, {"end_id": 9999}, "end_id is 9999"),
        ("", {}, "text_input is empty"),
        pytest.param("x" * 32768, {}, "32768 tokens", id="too long"),
        ("\ud800", {}, "surrogate"),
        ([{"content": "no role"}], {}, "role"),
        (PROMPT, {"input_ids": [264]}, "token 264"),
        (PROMPT, {"input_ids": [-1]}, "input_ids is"),
        (PROMPT, {"input_ids": "12"}, "input_ids is"),
        (PROMPT, {"input_ids": [1] * 32760}, "With input_ids the prompt has 32776"),
        pytest.param("x" * 5_000_000, {}, "about 5000000 tokens", id="5 MB"),
        (7, {}, "must be a str or a list"),
    ],
)
def test_bad_requests_are_refused_by_name(client, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        client.generate(prompt, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "param"),
    [
        pytest.param("x" * 32768, {}, ContextLengthExceeded, "text_input", id="long text"),
        pytest.param([{"role": "user", "content": "x" * 32768}], {}, ContextLengthExceeded, "messages", id="long chat"),
        pytest.param(PROMPT, {"input_ids": [1] * 32760}, ContextLengthExceeded, "input_ids", id="long ids"),
        ("", {}, InvalidRequest, "text_input"),
        (PROMPT, {"end_id": 999}, InvalidRequest, "end_id"),
        (PROMPT, {"top_p": 2}, InvalidRequest, "top_p"),
        (PROMPT, {"choice": []}, InvalidRequest, "choice"),
        (PROMPT, {"beam_width": 2}, UnsupportedOption, "beam_width"),
    ],
)
def test_a_refusal_has_a_type_and_names_its_parameter(client, prompt, options, kind, param):
    with pytest.raises(InvalidRequest) as caught:
        client.generate(prompt, **options)
    assert (type(caught.value), caught.value.param) == (kind, param)
    assert str(caught.value).endswith(".")


def test_token_ids_continue_a_prompt_or_are_one(client):
    whole = client.generate(PROMPT, max_tokens=12, end_id=-1).token_ids
    assert client.generate(PROMPT, input_ids=whole[:5], max_tokens=7, end_id=-1).token_ids == whole[5:]
    assert client.generate("", input_ids=np.array(PROMPT_IDS), max_tokens=12, end_id=-1).token_ids == whole


def test_many_prompts_come_back_in_order(server, client):
    prompts = [*(f"Prompt {n}" * (9 - n) for n in range(9)), ""]
    expected = [client.generate(prompt, max_tokens=8).token_ids for prompt in prompts[:-1]]

    async def ask(**options):
        async with AsyncClient(server.url) as other:
            return await other.generate_many(prompts, **options)

    for many in (
        lambda **options: client.generate_many(prompts, **options),
        lambda **options: asyncio.run(ask(**options)),
    ):
        *replies, error = many(concurrency=3, max_tokens=8, return_exceptions=True)
        assert [reply.token_ids for reply in replies] == expected
        assert isinstance(error, InvalidRequest)
        with pytest.raises(InvalidRequest, match="empty"):
            many(max_tokens=8)


def test_it_describes_itself_and_is_healthy(server, client):
    assert client.describe() == ModelInfo(
        "tiny", server.backend, "tiny-target", True, 32768, 8 if server.ours else 3, SLOTS
    )
    info, in_process = client.describe(), server.backend in ("cpu", "torch")
    assert (info.exact, info.plans_rounds) == (server.backend == "cpu", server.ours)
    assert ("reuse_prefix" in info.options, "min_tokens" in info.options) == (in_process, server.ours)
    for url in (server.url, f"http://{server.address('HTTP')}"):
        assert "Healthy" in cli("health", "--url", url).stdout


def test_a_5_mb_message_is_carried(client):
    assert (
        client.generate([{**CHAT[0], "unread": "x" * 5_000_000}], max_tokens=5).text
        == client.generate(CHAT, max_tokens=5).text
    )


def test_a_wrong_model_address_or_closed_client_is_explained(server):
    with Client(server.url, model="other") as client, pytest.raises(InvalidRequest, match="other"):
        client.generate(PROMPT)
    with pytest.raises(SpecserveError, match="closed"):
        client.generate(PROMPT)
    with pytest.raises(InvalidRequest, match="HOST:PORT"):
        Client(f"http://{server.url}/v2")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{unused.getsockname()[1]}", retries=1) as client:
            with pytest.raises(Unavailable, match="Cannot reach"):
                client.generate(PROMPT)
            with pytest.raises(DeadlineExceeded, match="was not ready"):
                client.wait_until_ready(0.3)


def test_upstreams_example_request_works_over_http(server, client):
    body = {"text_input": PROMPT, "max_tokens": 20, "bad_words": "", "stop_words": "", "pad_id": 2, "beam_width": 1}
    expected = client.generate(PROMPT, max_tokens=20)
    whole = json.loads(post(server, "generate", body))
    assert (whole["text_output"], whole["output_ids"]) == (expected.text, expected.token_ids)
    assert "num_input_tokens" not in whole
    events = post(server, "generate_stream", {**body, "stream": True}).split("\n\n")[:-1]
    assert len(events) > 1
    assert "".join(json.loads(event.removeprefix("data: "))["text_output"] for event in events) == expected.text
    echoed = json.loads(post(server, "generate", {**body, "exclude_input_in_output": False}))
    assert echoed["text_output"] == PROMPT + expected.text


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"guided_decoding_guide_type": "ebnf_grammar"}, "guided_decoding_guide_type"),
        ({"bad_words": ["x"]}, "bad_words"),
        ({"beam_width": 2}, "beam_width"),
        ({"return_context_logits": True}, "return_context_logits"),
        ({"task": "embed"}, "task"),
        ({"length_penalty": 0.5}, "length_penalty"),
        ({"lora_task_id": 1}, "lora_task_id"),
        ({"temprature": 1}, "temprature"),
        ({"top_p": 100}, "top_p"),
        ({"messages": "[]"}, "exactly one of"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(server, extra, name):
    error = json.loads(post(server, "generate", {"text_input": PROMPT, **extra}))["error"]
    assert error.startswith("INVALID_REQUEST: ")
    assert name in error


def test_answers_fit_random_schemas_and_are_the_same_with_drafts_and_without(server, client):
    finished = 0
    for seed in range(6 if server.backend == "cpu" else 1):
        schema = random_schema(random.Random(seed)) if server.backend == "cpu" else {"enum": [[1], {"a": "é"}]}
        options = {"json_schema": schema, "max_tokens": 120, **({"temperature": 1, "seed": seed} if seed % 2 else {})}
        first, *others = (client.generate(CHAT, draft_tokens=k, **options) for k in (None, 0, 3)[: 1 + 2 * server.ours])
        assert all(other.token_ids == first.token_ids for other in others)
        if first.finish_reason == "stop":
            jsonschema.validate(json.loads(first.text), schema)
            finished += 1
    assert finished >= (4 if server.backend == "cpu" else 1)
    guided = {"text_input": PROMPT, "guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"}
    assert re.fullmatch("[0-9]{3}", json.loads(post(server, "generate", guided))["text_output"])


def test_log_probabilities_are_the_targets_own_or_are_refused(server, client, target_logits):
    options = {"max_tokens": 5, "end_id": -1, "logprobs": 2, "prompt_logprobs": 2}
    if "prompt_logprobs" not in client.describe().options:
        with pytest.raises(UnsupportedOption, match="logprobs is 2"):
            client.generate(PROMPT, **options)
        return
    reply = client.generate(PROMPT, **options)
    tokens, (first, *entries) = PROMPT_IDS + reply.token_ids, reply.prompt_logprobs + reply.logprobs
    assert [each.token_id for each in (first, *entries)] == tokens
    assert (first.text, first.bytes, first.logprob) == ("O", [79], None)
    for position, entry in enumerate(entries, 1):
        row = log_softmax(target_logits(tokens[:position]))
        expected = [row[entry.token_id], *np.sort(row)[:-3:-1]]
        assert [each.logprob for each in (entry, *entry.top)] == pytest.approx(expected, abs=0.01)
    assert Reply.from_chunks(list(client.stream(PROMPT, **options))).prompt_logprobs == reply.prompt_logprobs
    body = {"text_input": PROMPT, "max_tokens": 5, "end_id": -1, "return_log_probs": True}
    upstream, values = json.loads(post(server, "generate", body)), [each.logprob for each in reply.logprobs]
    assert [*upstream["output_log_probs"], upstream["cum_log_probs"]] == pytest.approx([*values, sum(values)], abs=0.01)


def test_tokenizing_runs_no_model_and_has_a_limit_of_its_own(client):
    assert (client.tokenize(PROMPT), client.tokenize(""), client.detokenize([])) == (PROMPT_IDS, [], "")
    assert client.detokenize(client.tokenize(CHAT)) == "<|start|>user\nHello<|end|><|start|>assistant\n"
    assert len(client.tokenize("a" * 33000)) == 33000
    with pytest.raises(InvalidRequest, match="input_ids holds 9999, which is not a token"):
        client.detokenize([9999])


def test_plain_tritonclient_works_with_upstreams_tensors(server, client):
    values = {
        "text_input": np.array([[PROMPT]], dtype=object),
        "max_tokens": np.array([[9]], np.int32),
        "stream": np.array([[False]]),
        "top_k": np.array([[1]], np.int32),
        "top_p": np.array([[0]], np.float32),
        "temperature": np.array([[1]], np.float32),
        "return_num_output_tokens": np.array([[True]]),
    }
    inputs = [
        triton.InferInput(n, v.shape, np_to_triton_dtype(v.dtype)).set_data_from_numpy(v) for n, v in values.items()
    ]
    results, wanted = queue.Queue(), ["text_output", "num_output_tokens"]
    with triton.InferenceServerClient(server.url) as plain:
        plain.start_stream(lambda result, error: results.put(error or result))
        plain.async_stream_infer("tiny", inputs, outputs=[*map(triton.InferRequestedOutput, wanted)])
        result = results.get(timeout=60)
    assert result.as_numpy("text_output")[0].decode() == client.generate(PROMPT, max_tokens=9).text
    assert result.as_numpy("num_output_tokens").tolist() == [[9]]
    assert result.as_numpy("output_ids") is None


def test_the_generate_command(server, client):
    options = ["--url", server.url, "--max-tokens", 15]
    chat = cli("generate", "Hello", *options)
    assert chat.stdout_bytes.decode() == client.generate(CHAT, max_tokens=15).text + "\n"
    assert "15 tokens (length)" in chat.stderr
    raw = json.loads(cli("generate", "-", "--raw", "--json", *options, stdin=PROMPT.encode("utf-16")).stdout)
    for flags, added in ((["--raw"], 1), ([], 0)):  # Only a raw prompt keeps its carriage returns.
        unix, windows = (cli("generate", "-", "--json", *flags, *options, stdin=text) for text in (b"a\n", b"a\r\n"))
        counts = [json.loads(each.stdout)["usage"]["prompt_tokens"] for each in (unix, windows)]
        assert counts[1] - counts[0] == added
    assert raw["token_ids"] == client.generate(PROMPT, max_tokens=15).token_ids
    assert "top_p is 100" in cli("generate", "Hello", "--top-p", 100, *options, status=2).stderr
