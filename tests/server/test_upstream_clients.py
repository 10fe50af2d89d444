"""Requests as TensorRT-LLM's sample client sends them to `tensorrt_llm_bls`, on a real Triton server."""

import json
import queue
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from specbuild import LocalClient
from specbuild.store.templates import read_config
from specserve import Client
from support.commands import build_repository, cli, http, serving, write_recipe

NAME, PROMPT = "tensorrt_llm_bls", "Once upon a time"
CONTRACT = json.loads((Path(__file__).parents[1] / "standins/contract.json").read_text())
ALWAYS = {
    "text_input": np.array([[PROMPT]], dtype=object),
    "max_tokens": np.array([[16]], np.int32),
    "stream": np.array([[False]]),
    "beam_width": np.array([[1]], np.int32),
    "temperature": np.array([[1]], np.float32),
    "exclude_input_in_output": np.array([[False]]),
}
PERF_OUTPUTS = [tensor["name"] for tensor in CONTRACT["bls_outputs"] if tensor["name"].endswith(("_blocks", "_ns"))]
TRUE = np.array([[True]])


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_target, tiny_draft):
    keys = {"name": NAME, "sampling_defaults": "tensorrt_llm"}
    with serving(build_repository(tmp_path_factory.mktemp("bls"), tiny_target, tiny_draft, **keys)) as server:
        yield server


@pytest.fixture(scope="module")
def greedy(server):
    with Client(server.url) as client:
        return client.generate(PROMPT, max_tokens=16).text


def send(server, outputs=(), **changes):
    """Every response, or the text of the error. A change to None leaves that input out."""
    values = {name: value for name, value in (ALWAYS | changes).items() if value is not None}
    inputs = [
        triton.InferInput(n, v.shape, np_to_triton_dtype(v.dtype)).set_data_from_numpy(v) for n, v in values.items()
    ]
    results = queue.Queue()
    with triton.InferenceServerClient(server.url) as plain:
        plain.start_stream(lambda result, error: results.put(result if error is None else error.message()))
        plain.async_stream_infer(NAME, inputs, outputs=[*map(triton.InferRequestedOutput, ["text_output", *outputs])])
        plain.stop_stream()
    return list(results.queue)


def answer(server, **changes):
    return send(server, **changes)[0].as_numpy("text_output")[0].decode().removeprefix(PROMPT)


def test_with_the_switch_a_request_is_greedy_unless_it_has_top_k_or_top_p(server, greedy):
    zeros = {"top_k": np.array([[0]], np.int32), "top_p": np.array([[0]], np.float32)}
    assert (
        answer(server) == answer(server, **zeros) == answer(server, temperature=np.array([[9]], np.float32)) == greedy
    )
    seed = np.array([[1]], np.uint64)
    for sampling in ({"top_k": np.array([[50]], np.int32)}, {"top_p": np.array([[1]], np.float32)}):
        sampled = answer(server, seed=seed, **sampling)
        assert greedy != sampled == answer(server, seed=seed, temperature=None, **sampling)


def test_our_own_client_means_the_same_with_the_switch(server, greedy, tiny_repository):
    with Client(server.url) as client, LocalClient(tiny_repository) as without:
        for options in ({"temperature": 1}, {"temperature": 1, "top_p": 0}, {"top_k": 50}, {"top_p": 0.9}):
            text, expected = (
                each.generate(PROMPT, max_tokens=16, seed=1, **options).text for each in (client, without)
            )
            assert text == expected
            assert (text == greedy) == ("temperature" not in options)


def test_a_drop_in_name_without_the_switch_gets_a_note(tmp_path, tiny_target):
    assert "`sampling_defaults: tensorrt_llm`" in cli("check", write_recipe(tmp_path, tiny_target, name=NAME)).stdout


def test_the_indexes_come_on_every_response_that_asks_for_them(server):
    responses = send(server, ["batch_index", "sequence_index"], stream=TRUE)
    assert len(responses) > 1
    for name in ("batch_index", "sequence_index"):
        assert [response.as_numpy(name).tolist() for response in responses] == [[[0]]] * len(responses)
    unasked = http(server.address("HTTP"), f"v2/models/{NAME}/generate", {"text_input": PROMPT, "max_tokens": 2})[1]
    assert "finish_reason" in unasked
    assert "batch_index" not in unasked


def test_log_probabilities_are_streamed_with_their_running_sum(server):
    responses = send(server, ["cum_log_probs", "output_log_probs"], stream=TRUE, return_log_probs=TRUE)
    with Client(server.url) as client:
        expected = [each.logprob for each in client.generate(PROMPT, max_tokens=16, logprobs=0).logprobs]
    streamed = []
    for response in responses:
        streamed += response.as_numpy("output_log_probs")[0, 0].tolist()
        assert response.as_numpy("cum_log_probs").tolist() == [[pytest.approx(sum(streamed), abs=1e-3)]]
    assert streamed == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "value", "outputs"),
    [
        ("return_perf_metrics", TRUE, [*PERF_OUTPUTS, "acceptance_rate", "total_draft_tokens"]),
        ("return_context_logits", TRUE, ["context_logits"]),
        ("return_generation_logits", TRUE, ["generation_logits"]),
        ("num_return_sequences", np.array([[2]], np.int32), ["sequence_index"]),
        ("embedding_bias_words", np.array([["a", "b"]], dtype=object), []),
        ("embedding_bias_weights", np.array([[0.5]], np.float32), []),
        ("lora_task_id", np.array([[0]], np.uint64), []),
        ("lora_weights", np.zeros((1, 4, 1000), np.float16), []),
    ],
)
def test_what_we_lack_is_refused_by_its_name_and_not_by_triton(server, name, value, outputs):
    (error,) = send(server, outputs, **{name: value})
    assert error.startswith(f"INVALID_REQUEST: {name} is ")
    assert len(error) < 300


def test_a_batch_of_prompts_is_refused_by_name(server):
    (error,) = send(server, ["batch_index"], **{name: value.repeat(3, 0) for name, value in ALWAYS.items()})
    assert error.startswith("INVALID_REQUEST: text_input is a batch of 3.")


def test_every_tensor_of_upstreams_model_is_declared():
    config = read_config("public")
    for ours, theirs in ((config.input, "bls_inputs"), (config.output, "bls_outputs")):
        assert {tensor["name"] for tensor in CONTRACT[theirs]} <= {tensor.name for tensor in ours}
