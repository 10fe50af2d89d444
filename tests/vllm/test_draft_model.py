"""A draft model and two adapters on the real vLLM, through real Triton and the client. The tests share one server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import peft
import pytest
import torch
import transformers

from specserve import Client, InvalidRequest, ServerError, SpecserveError, UnsupportedOption
from specserve.runtime.api.options import Options
from specserve.runtime.api.tokens import matching_prefix
from support.checkpoints import END, EOT
from support.commands import cli, http
from support.distribution import answer_probabilities, p_value
from support.families import greedy_tokens
from support.leftovers import Footprint
from support.metrics import eventually, metric
from support.vllm import build_for_vllm, engine_process, listening_addresses, needs_vllm, serving_vllm

pytestmark = needs_vllm

PROMPT, LENGTH, TIMEOUT = "Once upon a time", 3, 15
SECRET = "not-for-a-checkpoints-code"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def reference(tiny_target):
    return load(tiny_target)


@pytest.fixture(scope="module")
def adapted(tiny_target, public_folder):
    """Each adapter's folder, and peft's model with it."""
    made = {}
    for rank, name in ((4, "legal"), (12, "support")):
        torch.manual_seed(rank)
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", init_lora_weights=False)
        made[name] = public_folder / name, peft.get_peft_model(load(tiny_target), config).eval()
        made[name][1].save_pretrained(made[name][0])
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_target, tiny_draft, adapted):
    repository = build_for_vllm(
        tmp_path_factory.mktemp("vllm"),
        tiny_target,
        tiny_draft,
        speculation={"max_draft_tokens": LENGTH},
        limits={"max_batch_size": 16, "max_queue": 256, "engine_timeout": TIMEOUT},
        adapters={name: str(folder) for name, (folder, _) in adapted.items()},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECSERVE_API_KEY", SECRET)
        with serving_vllm(repository, "--openai-port", 0) as server:
            yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def ids(client):
    return client.tokenize(PROMPT)


@pytest.fixture(scope="module")
def right(reference, ids):
    return greedy_tokens(reference, ids, 20)


def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0]


def test_greedy_tokens_are_those_of_transformers_and_the_rounds_are_what_the_draft_earns(
    server, client, tiny_draft, ids, right
):
    before = metric(server, "accepted_tokens_total", source="model")
    chunks = list(client.stream(PROMPT, max_tokens=20, end_id=-1))
    assert [token for chunk in chunks for token in chunk.token_ids] == right
    draft, expected, done = load(tiny_draft), [], 1
    while done < 20:
        guesses = greedy_tokens(draft, ids + right[:done], LENGTH)
        expected.append(matching_prefix(guesses, right[done:]))
        done += expected[-1] + 1
    assert [chunk.round.accepted for chunk in chunks[1:]] == expected
    assert 0 < sum(expected) < LENGTH * len(expected) == chunks[-1].speculation.drafted
    assert metric(server, "accepted_tokens_total", source="model") - before == sum(expected)


def test_an_answer_that_a_stop_string_cuts_short_still_counts_its_rounds(client):
    biases = {client.tokenize("a")[0]: 100}
    reply = client.generate(PROMPT, stop="aaaaaa", logit_bias=biases, max_tokens=50)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("", "stop", 6)
    assert reply.speculation.rounds >= 2


def test_end_tokens_stop_an_answer_unless_min_tokens_or_end_id_forbids_it(client, right):
    last = next(index for index in range(3, 20) if right[index] not in right[:index])
    assert client.generate(PROMPT, stop_token_ids=[right[last]], end_id=-1).token_ids == right[:last]
    for end in (END, EOT):
        assert len(client.generate(PROMPT, logit_bias={end: 100}, min_tokens=3).token_ids) == 3
    unended = client.generate(PROMPT, logit_bias={END: 100}, end_id=EOT, min_tokens=2, max_tokens=3)
    assert (unended.token_ids, unended.finish_reason) == ([END] * 3, "length")


def test_sampled_answers_have_the_targets_distribution_and_not_the_drafts(client, reference, tiny_draft, ids):
    settings = {"temperature": 1.3, "top_k": 3, "max_tokens": 3}

    def sample(seed):
        return client.generate(PROMPT, seed=seed, end_id=-1, **settings)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(sample, range(240)))
    answers = [reply.token_ids for reply in replies]

    def fit(model):
        rule = lambda context: logits_of(model, context)[-1].numpy()  # noqa: E731
        return p_value(answers, answer_probabilities(rule, ids, Options(**settings)))

    assert fit(reference) > 1e-3 > fit(load(tiny_draft))
    assert 30 < sum(reply.speculation.accepted > 0 for reply in replies) < 210
    assert sample(7).token_ids == answers[7]
    unseeded = client.generate_many([PROMPT] * 3, temperature=2, max_tokens=4, end_id=-1)
    assert len({tuple(reply.token_ids) for reply in unseeded}) == 3


@pytest.mark.parametrize("cut", [{"top_p": 1e-4}, {"min_p": 1.0}])
def test_a_cut_that_leaves_one_token_is_greedy(client, right, cut):
    assert client.generate(PROMPT, temperature=2, max_tokens=5, end_id=-1, seed=2**64 - 1, **cut).token_ids == right[:5]


def test_penalties_follow_the_temperature_as_on_other_backends(client, reference, ids):
    biases = dict.fromkeys(range(70, 74), 12.0)
    settings = {"presence_penalty": 1.5, "frequency_penalty": 3.0, "repetition_penalty": 1.1, "logit_bias": biases}
    expected = []
    for _ in range(12):
        scores = logits_of(reference, ids + expected)[-1].numpy().astype(float)
        scores[list(biases)] += 12
        scores /= 0.25
        for token in {*ids, *expected}:
            scores[token] *= 1.1 if scores[token] < 0 else 1 / 1.1
            scores[token] -= 1.5 * (token in expected) + 3.0 * expected.count(token)
        expected.append(int(scores.argmax()))
    assert len(set(expected)) < 12
    asked = {"temperature": 0.25, "top_k": 1, "max_tokens": 12, "end_id": -1, **settings}
    assert client.generate(PROMPT, penalize_prompt=False, **asked).token_ids == expected


def test_log_probabilities_are_the_models_own_whatever_the_sampling(client, reference, ids):
    asked = {"temperature": 0.5, "top_k": 2, "repetition_penalty": 1.3, "seed": 1, "end_id": -1}
    reply = client.generate(PROMPT, max_tokens=8, logprobs=2, prompt_logprobs=1, **asked)
    tokens = ids + reply.token_ids
    table = logits_of(reference, tokens).log_softmax(-1)
    scored = [*reply.prompt_logprobs[1:], *reply.logprobs]
    assert [each.token_id for each in scored] == tokens[1:]
    expected = [table[index, token].item() for index, token in enumerate(tokens[1:])]
    np.testing.assert_allclose([each.logprob for each in scored], expected, atol=1e-3)
    assert [[top.token_id for top in each.top] for each in reply.logprobs] == (
        table[len(ids) - 1 : -1].topk(2).indices.tolist()
    )
    only = client.generate(PROMPT, max_tokens=0, prompt_logprobs=0)
    assert (only.token_ids, len(only.prompt_logprobs)) == ([], len(ids))


def test_a_cached_prompt_is_shared_only_under_the_same_salt_and_adapter(client):
    def cached(**options):
        return client.generate("A long preamble. " * 14, max_tokens=1, **options).usage.cached_tokens

    assert [cached(cache_salt="one"), cached(cache_salt="two"), cached()] == [0, 0, 0]
    assert cached(cache_salt="one") > 0
    assert cached(cache_salt="one", reuse_prefix=False) == cached(cache_salt="one", adapter="legal") == 0


def test_each_adapter_answers_as_peft_does_in_one_batch_and_by_the_apis_model(server, client, adapted, ids, right):
    streams = {name: client.stream(PROMPT, adapter=name, max_tokens=8, end_id=-1) for name in (*adapted, None)}
    firsts = {name: next(stream).token_ids for name, stream in streams.items()}
    answers = {name: firsts[name] + [t for chunk in rest for t in chunk.token_ids] for name, rest in streams.items()}
    expected = {name: greedy_tokens(model, ids, 8) for name, (_, model) in adapted.items()} | {None: right[:8]}
    assert answers == expected
    assert len(set(map(tuple, answers.values()))) == 3
    body = {"model": "support", "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    status, text = http(server.address("OpenAI"), "v1/completions", body, {"Authorization": f"Bearer {SECRET}"})
    assert (status, json.loads(text)["model"]) == (200, "support")
    best = logits_of(adapted["support"][1], ids)[-1].log_softmax(-1).max().item()
    assert json.loads(text)["choices"][0]["logprobs"]["token_logprobs"][0] == pytest.approx(best, abs=1e-3)
    with pytest.raises(InvalidRequest, match="legal"):
        client.generate(PROMPT, adapter="medical")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"draft_tokens": 0}, "drafts 3 for every request"),
        ({"temperature": 2.5}, "temperature is 2.5, but vLLM takes at most 2"),
        ({"presence_penalty": 1}, "Set penalize_prompt to false"),
        ({"frequency_penalty": 1.5, "temperature": 2, "penalize_prompt": False}, "takes only -1 to 1"),
        ({"logprobs": 0, "regex": "a+"}, "after the mask of regex"),
    ],
)
def test_what_vllm_would_take_in_another_sense_is_refused_by_name(client, options, said):
    with pytest.raises(UnsupportedOption, match=said) as caught:
        client.generate(PROMPT, max_tokens=2, **options)
    assert caught.value.param == next(iter(options))


def test_a_cancelled_request_leaves_vllm_and_frees_its_cache(server, client, right):
    with closing(client.stream(PROMPT, max_tokens=230, end_id=-1)) as stream:
        next(stream)
        eventually(lambda: metric(server, "kv_cache_used_tokens", state="running") > 0)
    eventually(lambda: metric(server, "requests_total", outcome="cancelled") == 1)
    assert metric(server, "kv_cache_capacity_tokens") > 256
    # If the request had gone on, it would have outlasted this one many times over.
    assert client.generate(PROMPT, max_tokens=4, end_id=-1).token_ids == right[:4]
    eventually(lambda: metric(server, "kv_cache_used_tokens", state="running") == 0, seconds=3)


def test_vllm_listens_only_on_loopback_reports_no_usage_and_is_given_no_secret(server):
    assert listening_addresses(server) == {"127.0.0.1"}
    variables = engine_process(server).environ()
    assert (variables["VLLM_NO_USAGE_STATS"], variables["DO_NOT_TRACK"]) == ("1", "1")
    assert SECRET not in json.dumps(variables)
    assert "LD_PRELOAD" not in variables
    cli("health", "--url", server.url)


def test_a_stuck_engine_fails_requests_after_the_timeout_and_may_then_recover(server, client, right):
    engine = engine_process(server)
    engine.suspend()
    try:
        with pytest.raises(ServerError, match=f"vLLM gave no answer in {TIMEOUT} s"):
            client.generate(PROMPT)
    finally:
        engine.resume()
    assert client.generate(PROMPT, max_tokens=4, end_id=-1).token_ids == right[:4]


def test_a_killed_engine_fails_its_requests_and_ends_the_server_with_the_reason(server, client):
    footprint = Footprint(server)
    with closing(client.stream(PROMPT, max_tokens=230, end_id=-1)) as stream:
        next(stream)
        engine_process(server).send_signal(signal.SIGKILL)
        with pytest.raises(SpecserveError, match="vLLM has stopped"):
            list(stream)
    assert server.process.wait(30) == 1
    assert "Error: vLLM was killed by SIGKILL (out of memory?)." in server.stderr
    eventually(lambda: not footprint.left())
