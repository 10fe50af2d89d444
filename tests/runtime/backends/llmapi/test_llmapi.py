"""The llmapi backend on a real Triton server, over a stand-in for the package. tests/server has the client's view."""

import json
import re
from contextlib import contextmanager

import pytest

from specbuild import LocalClient
from specserve import Client, InvalidRequest, ServerError, UnsupportedOption
from support.checkpoints import EOT, START, write_checkpoint
from support.commands import FREE_PORTS, build_repository, cli, serving, write_recipe
from support.llmapi_heads import write_head, write_target
from support.machines import GpuMachine
from support.metrics import eventually, metric

PROMPT, FIXED = "Once upon a time", {"max_tokens": 24, "end_id": -1}

PATTERN = r"[a-z]{3}-[0-9]{2,9}( [a-z]+)?"


@contextmanager
def served(folder, version, *models, **keys):
    with GpuMachine(folder / "machine", version).active() as machine:
        with (
            serving(build_repository(folder, *models, backend="llmapi", **keys), unload=True) as server,
            Client(server.url) as client,
        ):
            yield machine, server, client
        assert {"shutdown": True} in machine.calls("llm")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, tiny_target, tiny_draft):
    target, limits = {"model": str(tiny_target), "gpus": [1]}, {"engine_timeout": 2, "max_seq_len": 8192}
    with served(
        tmp_path_factory.mktemp("llmapi"),
        "1.2.1",
        target,
        tiny_draft,
        limits=limits,
        speculation={"max_draft_tokens": 3},
    ) as all_three:
        yield all_three


@pytest.fixture(scope="module")
def reference(tmp_path_factory, tiny_target):
    target = {"model": str(tiny_target), "quantization": "none"}
    with LocalClient(write_recipe(tmp_path_factory.mktemp("reference"), target)) as client:
        yield client


def assert_refused(client, name, message, **options):
    with pytest.raises(UnsupportedOption, match=f"^{name} .*{message}") as caught:
        client.generate(PROMPT, **options)
    assert caught.value.param == name


def assert_same_logprobs(client, reference, **options):
    reply, expected = (each.generate(PROMPT, **FIXED, **options) for each in (client, reference))
    assert reply.token_ids == expected.token_ids
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert [each.logprob for each in (got, *got.top)] == pytest.approx(
            [each.logprob for each in (wanted, *wanted.top)], abs=0.02
        )


def test_it_loads_on_the_recipes_gpus_and_counts_drafts(deployment):
    machine, server, client = deployment
    (loaded,) = (call for call in machine.calls("llm") if "gpus" in call)
    assert loaded["gpus"] == "1"
    assert set(loaded["speculation"]) == {"max_draft_len", "speculative_model", "allow_advanced_sampling"}
    made = client.generate(PROMPT, **FIXED).speculation
    assert made.accepted + made.rounds + 1 == 24
    assert metric(server, "accepted_tokens_total", source="model") == made.accepted > 0


@pytest.mark.parametrize(
    ("fault", "message"), [("error", "TensorRT-LLM failed"), ("hang", "no answer in 2 s"), ("cancelled", "early")]
)
def test_a_fault_is_an_error_and_never_a_short_answer(deployment, fault, message):
    machine, _, client = deployment
    with machine.fault("llm", fault), pytest.raises(ServerError, match=message) as caught:
        client.generate(PROMPT, **FIXED)
    assert "/opt/" not in str(caught.value)
    assert len(client.generate(PROMPT, **FIXED).token_ids) == 24


@pytest.mark.parametrize(
    "form",
    [
        {"regex": PATTERN},
        {"choice": ["yes", "yes, but", "no"]},
        {"json_schema": '{"type": "array", "items": {"enum": [1, true, "x"]}, "minItems": 2, "maxItems": 4}'},
        {"grammar": 'start: /[a-z]{4}/ <[256]> %json {"type": "boolean"}'},
    ],
    ids=lambda form: next(iter(form)),
)
def test_a_grammar_gives_the_masked_answer_while_it_speculates(deployment, reference, form):
    reply = deployment[2].generate(PROMPT, max_tokens=32, **form)
    expected = reference.generate(PROMPT, max_tokens=32, **form)
    assert (reply.token_ids, reply.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert reply.speculation.rounds


def test_sampled_answers_fit_a_grammar_whatever_end_token_the_request_names(deployment):
    for options in ({}, {"end_id": EOT}, {"stop_token_ids": [START]}):
        reply = deployment[2].generate(PROMPT, regex="[a-z]{3}-[0-9]{1,3}", temperature=2, **options)
        assert re.fullmatch("[a-z]{3}-[0-9]{1,3}", reply.text)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [("unguided", ServerError, "broke the grammar of regex"), ("bad grammar", UnsupportedOption, "grammar of regex")],
)
def test_a_matcher_that_fails_is_an_error_and_never_a_free_answer(deployment, fault, kind, message):
    machine, _, client = deployment
    with machine.fault("llm", fault), pytest.raises(kind, match=message):
        client.generate(PROMPT, regex=PATTERN)


@pytest.mark.parametrize("logprobs", [0, 3])
def test_greedy_log_probabilities_are_the_models_own(deployment, reference, logprobs):
    assert_same_logprobs(deployment[2], reference, logprobs=logprobs)


@pytest.mark.parametrize(
    ("name", "message", "options"),
    [
        ("logprobs", "sampled token", {"logprobs": 1, "temperature": 1}),
        ("logprobs", "after the mask of regex", {"logprobs": 1, "regex": PATTERN}),
        ("stop_token_ids", "ordinary text", {"stop_token_ids": [65], "regex": PATTERN}),
        ("prompt_logprobs", "llmapi", {"prompt_logprobs": 0}),
        ("logit_bias", "llmapi", {"logit_bias": '{"1": 1}'}),
        ("min_p", "this TensorRT-LLM", {"min_p": 0.5, "temperature": 1}),
        ("presence_penalty", "this TensorRT-LLM", {"presence_penalty": 1, "penalize_prompt": False}),
    ],
)
def test_what_1_2_would_ignore_or_get_wrong_is_refused_by_name(deployment, name, message, options):
    assert_refused(deployment[2], name, message, **options)


def test_leaving_a_stream_aborts_it(deployment):
    machine, _, client = deployment
    machine.calls("llm")
    next(client.stream(PROMPT, max_tokens=8000, end_id=-1))
    eventually(lambda: {"abort": True} in machine.calls("llm"))


def test_bench_and_verify_ask_for_a_server_of_the_target_alone_which_takes_more_options(
    deployment, tmp_path, tiny_target, reference
):
    url, small = deployment[1].url, ["--limit", 2, "--max-tokens", 8]
    for command in ("bench", "verify"):
        assert "pass that as --baseline-url" in cli(command, "--url", url, status=2).stderr
    with served(tmp_path, "1.3.0", tiny_target, speculation={"prompt_lookup": False}) as (_, plain, client):
        both = ["--url", url, "--baseline-url", plain.url, *small]
        assert "No bug was found" in cli("verify", *both, "--samples", 50).stdout
        runs = json.loads(cli("bench", *both, "--concurrency", 1, "--json").stdout)["levels"][0]["runs"]
        assert runs["speculative"]["tokens"] == runs["plain"]["tokens"]
        assert metric(plain, "draft_tokens_total") == 0
        assert [client.generate(f"Cached: {end}", max_tokens=1).usage.cached_tokens for end in "ab"][1] == 8
        salted = [client.generate("Cached: c", max_tokens=1, cache_salt=salt) for salt in ("ann", "bob", "ann")]
        assert [reply.usage.cached_tokens for reply in salted] == [0, 0, 8]
        assert_same_logprobs(client, reference, logprobs=1, temperature=5, min_p=1)
        assert_refused(client, "logprobs", "after the penalties", logprobs=1, presence_penalty=1)
        (sampled,) = client.generate(PROMPT, logprobs=0, temperature=100, max_tokens=1, end_id=-1).logprobs
        scored = reference.generate(PROMPT, input_ids=[sampled.token_id], prompt_logprobs=0, max_tokens=0)
        assert sampled.logprob == pytest.approx(scored.prompt_logprobs[-1].logprob, abs=0.02)


@pytest.mark.parametrize(
    ("version", "with_draft", "fields"),
    [
        ("1.2.1", False, {"max_matching_ngram_size", "is_public_pool"}),
        ("1.3.0", True, {"speculative_model", "enable_penalty"}),
        ("2.0.0", False, {"enable_global_pool", "enable_penalty"}),
    ],
)
def test_each_release_gets_its_own_field_names_and_options(
    tmp_path, tiny_target, tiny_draft, reference, version, with_draft, fields
):
    with served(tmp_path, version, tiny_target, with_draft and tiny_draft) as (machine, _, client):
        assert set(machine.calls("llm")[0]["speculation"]) == {"max_draft_len", "allow_advanced_sampling", *fields}
        greedy = client.generate(PROMPT, **FIXED).token_ids
        assert client.generate(PROMPT, temperature=5, **FIXED).token_ids != greedy
        chunks = list(client.stream(PROMPT, max_tokens=200, end_id=-1))
        assert {c.round.source for c in chunks if c.round and c.round.accepted} == {"model" if with_draft else "lookup"}
        assert re.fullmatch(PATTERN, client.generate(PROMPT, regex=PATTERN, max_tokens=40).text.rstrip())
        if "enable_penalty" not in fields:
            assert_same_logprobs(client, reference, logprobs=2)
            return
        assert len(set(client.generate(PROMPT, presence_penalty=100, **FIXED).token_ids)) == 24
        attracted = [
            client.generate(PROMPT, frequency_penalty=-100, penalize_prompt=counted, **FIXED).token_ids
            for counted in (True, False)
        ]
        assert attracted[0] != attracted[1] == greedy[:1] * 24
        assert_refused(client, "logprobs", "while it speculates", logprobs=0)
        if version == "1.3.0":
            assert_refused(client, "min_p", "speculates", min_p=0.5, temperature=1)
        else:
            assert client.generate(PROMPT, temperature=5, min_p=1, **FIXED).token_ids == greedy


def test_a_head_of_speculators_drafts_for_a_server_that_answers_as_its_target_does(tmp_path):
    target = write_target(tmp_path / "target")
    with LocalClient(write_recipe(tmp_path, {"model": str(target), "quantization": "none"})) as reference:
        expected = reference.generate(PROMPT, **FIXED).token_ids
    with served(tmp_path, "1.2.1", target, write_head(tmp_path / "head", "eagle3", "speculators")) as (_, _, client):
        reply = client.generate(PROMPT, **FIXED)
        assert reply.token_ids == expected
        assert reply.speculation.drafted == 3 * reply.speculation.rounds > reply.speculation.accepted > 0
        assert re.fullmatch(PATTERN, client.generate(PROMPT, regex=PATTERN, max_tokens=40).text.rstrip())


def test_an_older_release_or_too_few_gpus_is_refused_before_loading(machine, tmp_path, tiny_target):
    repository = build_repository(tmp_path, {"model": str(tiny_target), "tensor_parallel": 2}, backend="llmapi")
    machine.fit("1.2.1", gpus=())
    assert (
        "No NVIDIA GPU is visible, and the model uses GPU 1" in cli("serve", repository, *FREE_PORTS, status=1).stderr
    )
    machine.fit("1.1.0")
    assert "1.2.1 or later, and this machine has 1.1.0" in cli("serve", repository, *FREE_PORTS, status=1).stderr


def test_a_checkpoint_of_transformers_5_keeps_its_rope_and_what_an_early_release_lacks_is_refused(tmp_path, tiny_draft):
    model = write_checkpoint(
        tmp_path / "model", rope_parameters={"rope_type": "linear", "factor": 8.0, "rope_theta": 500}
    )
    with LocalClient(write_recipe(tmp_path, {"model": str(model), "quantization": "none"})) as reference:
        expected = reference.generate(PROMPT, **FIXED).token_ids
    with served(tmp_path, "1.2.1+older-names.no-switch.no-guide.greedy-heads", model, tiny_draft) as (
        machine,
        _,
        client,
    ):
        assert set(machine.calls("llm")[0]["speculation"]) == {"max_draft_len", "speculative_model_dir"}
        assert client.generate(PROMPT, **FIXED).token_ids == expected
        with pytest.raises(InvalidRequest, match=r"temperature is 0.7, but TensorRT-LLM 1.2 samples with a bias"):
            client.generate(PROMPT, temperature=0.7)
        assert_refused(client, "regex", "no guided decoding", regex=PATTERN)
