"""What the loop sends to the engines, and how it copes with them, on a real Triton server."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from specserve import Client, InvalidRequest, ServerError
from specserve.gateway.settings import read_settings
from specserve.runtime.backends.tensorrt import BACKEND
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.commands import build_repository, cli, serving
from support.machines import GpuMachine
from support.metrics import eventually, metric

PROMPT = "Once upon a time"
FIXED = {"max_tokens": 24, "end_id": -1}
PATTERN = "[a-z]{3}-[0-9]{2,9}"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with GpuMachine(tmp_path_factory.mktemp("machine")).active() as machine:
        yield machine


@pytest.fixture(scope="module")
def repository(tmp_path_factory, machine):
    """The target has a token that the draft lacks, and a vocabulary that two ranks pad from 1,301 to 1,302."""
    folder = tmp_path_factory.mktemp("padded")
    target = write_checkpoint(folder / "target", vocab_size=1301, tokenizer=byte_tokenizer(["<tool>"]))
    draft = write_checkpoint(folder / "draft", vocab_size=259)
    limits = {"max_seq_len": 8192, "max_batch_size": 16, "engine_timeout": 4}
    built = build_repository(folder, {"model": str(target), "gpus": [0, 1]}, draft, backend="tensorrt", limits=limits)
    return shutil.move(built, folder / "mounted elsewhere")


@pytest.fixture(scope="module")
def server(repository):
    with serving(repository) as server:
        yield server


@pytest.fixture
def client(server, machine):
    with Client(server.url, timeout=60) as client:
        machine.calls("target"), machine.calls("draft"), machine.calls("error")
        yield client


def test_without_speculation_there_is_one_streaming_call_and_no_draft(client, machine):
    assert len(list(client.stream(PROMPT, draft_tokens=0, **FIXED))) == 24
    (call,) = machine.calls("target")
    assert (call["streaming"], call["request_output_len"], call["runtime_top_k"]) == (True, 24, 1)
    assert machine.calls("draft") == []
    assert machine.calls("error") == []  # A call that an engine refuses is in no other log.


def test_plain_runs_that_may_speculate_are_streamed_and_the_engine_takes_a_bias(tmp_path, tiny_target):
    with GpuMachine(tmp_path / "machine").active() as machine:
        repository = build_repository(tmp_path, tiny_target, backend="tensorrt")
        with serving(repository) as server, Client(server.url, timeout=60) as client:
            plain = client.generate("Why?", draft_tokens=0, **FIXED)
            machine.calls("target")
            assert client.generate("Why?", **FIXED).token_ids == plain.token_ids
            calls = machine.calls("target")
            assert client.generate("Why?", logit_bias='{"7": 100}', **FIXED).token_ids == [7] * 24
            attracted = client.generate("Why?", presence_penalty=-100, penalize_prompt=False, **FIXED)
            assert attracted.token_ids == plain.token_ids[:1] * 24
            assert re.fullmatch(PATTERN, client.generate("Why?", regex=PATTERN, temperature=1).text)
        assert {name for call in machine.calls("target") for name in call["vectors"]} == {"embedding_bias"}
    runs = [call for call in calls if not call["drafts"] and call["request_output_len"] > 1]
    assert runs
    assert all(call["streaming"] for call in runs)


def test_every_option_reaches_the_engine_with_a_fresh_seed_for_each_round(client, machine):
    penalties = {"repetition_penalty": 1.25, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sampling = {"temperature": 0.75, "top_k": 40, "top_p": 0.5, "seed": 7, "draft_tokens": 4}
    client.generate(f"{PROMPT}<tool>", **sampling, **penalties, **FIXED)
    verified, drafted = machine.calls("target"), machine.calls("draft")
    expected = {"temperature": 0.75, "runtime_top_k": 40, "runtime_top_p": 0.5, **penalties}
    assert all(call.items() >= expected.items() and "end_id" not in call for call in verified)
    assert all(call.items() >= {"runtime_top_k": 1, **penalties}.items() for call in drafted)
    assert len({call["seed"] for call in verified}) == len(verified) > 4
    assert verified[0]["draft_logits"] == [1, 4, 1302]
    assert min(call["largest_id"] for call in verified) >= 259 > max(call["largest_id"] for call in drafted)


def test_a_penalized_request_takes_a_call_for_each_token_and_drafts_nothing(client, machine):
    client.generate(PROMPT, frequency_penalty=0.5, **FIXED)
    assert [call["request_output_len"] for call in machine.calls("target")] == [1] * 24
    assert machine.calls("draft") == []


def test_both_engines_reuse_a_prompt_only_under_its_own_salt(client, machine):
    def reused(salt):
        """What the first call to each engine found."""
        machine.calls("reuse")
        client.generate("#4471 opens the door", cache_salt=salt, draft_tokens=2, max_tokens=3, end_id=-1)
        found = {call["role"]: call["tokens"] for call in reversed(machine.calls("reuse"))}
        return [found["target"] > 0, found["draft"] > 0]

    assert [reused(salt) for salt in ("ann", "bob", None)] == [[False, False]] * 3
    assert reused("ann") == [True, True]
    assert machine.calls("error") == []


def test_a_checkpoints_repetition_penalty_is_no_default_even_where_a_repository_stored_it(client):
    stored = replace(client.describe(), generation_defaults={"top_p": 0.8, "repetition_penalty": 1.05})
    options = read_settings({"presence_penalty": 1}, BACKEND.describe(stored)).options
    assert (options["top_p"], options["penalize_prompt"]) == (0.8, False)
    assert "repetition_penalty" not in options


def test_a_temperature_alone_is_sent_with_a_top_p_and_greedy_needs_no_logits(client, machine):
    client.generate(PROMPT, temperature=0.8, draft_tokens=2, max_tokens=3)
    assert machine.calls("target")[0]["runtime_top_p"] == pytest.approx(0.9999, abs=1e-6)
    client.generate(PROMPT, top_p=0.5, draft_tokens=2, max_tokens=3)
    assert machine.calls("target")[0].items() >= {"runtime_top_k": 1, "draft_logits": False}.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 1100}, "at most 1024"),
        ({"reuse_prefix": False}, "reuse"),
        ({"min_p": 0.5}, "^min_p is 0.5"),
        ({"logprobs": 0}, "^logprobs is 0"),
        ({"prompt_logprobs": 0}, "^prompt_logprobs is 0"),
        ({"logit_bias": '{"7": 1}'}, "^logit_bias .* 2 GPUs do not split"),
    ],
)
def test_what_the_engine_would_ignore_is_refused(client, options, message):
    with pytest.raises(InvalidRequest, match=message):
        client.generate(PROMPT, temperature=1, **options)


def test_a_grammar_bans_tokens_where_the_engine_takes_no_bias(client, machine):
    plain, drafted = (client.generate(PROMPT, regex=PATTERN, draft_tokens=count) for count in (0, 3))
    assert re.fullmatch(PATTERN, plain.text)
    assert (drafted.text, drafted.finish_reason) == (plain.text, "stop")
    calls = machine.calls("target")
    assert {name for call in calls for name in call["vectors"]} == {"bad_words_list"}
    assert any(call["drafts"] for call in calls)


@pytest.mark.parametrize(("role", "fault"), [("target", "drop drafts"), ("draft", "error"), ("draft", "hang")])
def test_dropped_drafts_and_a_broken_draft_do_not_change_the_answer(client, server, machine, role, fault):
    fallbacks = metric(server, "draft_fallbacks_total")
    expected = client.generate(PROMPT, draft_tokens=0, **FIXED).token_ids
    with machine.fault(role, fault):
        assert client.generate(PROMPT, draft_tokens=3, **FIXED).token_ids == expected
        assert metric(server, "draft_fallbacks_total") == fallbacks + (role == "draft")
        if fault == "hang":  # each of the two instances waits for it once
            for _ in range(3):
                assert client.generate(PROMPT, draft_tokens=3, **FIXED).token_ids == expected
            assert len(machine.calls("draft")) <= 2


@pytest.mark.parametrize(("fault", "message"), [("error", "tiny_target failed"), ("hang", "no answer in 4 s")])
def test_a_broken_target_is_an_error_that_hides_the_servers_paths(client, server, machine, fault, message):
    with machine.fault("target", fault), pytest.raises(ServerError, match=message) as caught:
        client.generate(PROMPT, **FIXED)
    assert "/opt/" not in str(caught.value)
    assert fault == "hang" or "illegal memory access" in server.stderr
    assert len(client.generate(PROMPT, **FIXED).token_ids) == 24


def test_a_hung_target_fails_the_health_check_while_triton_says_it_is_ready(client, server, machine):
    with machine.fault("target", "hang"):
        client.wait_until_ready()
        assert "did not finish within 1 s" in cli("health", "--url", server.url, "--timeout", 1, status=1).stderr
    cli("health", "--url", server.url)


def test_eight_requests_are_in_the_engine_at_once(client, machine):
    with machine.fault("target", "wait for eight"), ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: client.generate(f"Prompt {n}", max_tokens=1, end_id=-1), range(8)))
    assert [len(reply.token_ids) for reply in replies] == [1] * 8


def test_leaving_a_plain_stream_stops_the_request_in_the_engine(client, machine):
    for _ in client.stream(PROMPT, draft_tokens=0, max_tokens=8000, end_id=-1):
        break
    (call,) = machine.calls("target")
    eventually(lambda: {"id": call["id"]} in machine.calls("stop"))


@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_a_call_that_has_given_all_its_tokens_is_not_stopped(client, machine, draft_tokens):
    for count in [3, 17] * 10:  # Without drafts, the longer answer is streamed.
        client.generate(PROMPT, draft_tokens=draft_tokens, max_tokens=count, end_id=-1)
    finished = {call["id"] for call in machine.calls("target")}
    assert len(finished) >= 20
    assert not finished & {stop["id"] for stop in machine.calls("stop")}


@pytest.mark.parametrize("options", [{"draft_tokens": 0}, {"draft_tokens": 8}, {}, {"draft_tokens": 0, "top_p": 0.9}])
def test_a_request_runs_to_the_very_end_of_the_context(client, options):
    reply = client.generate("x" * 8180, max_tokens=100, end_id=-1, temperature=1, **options)
    assert (len(reply.token_ids), reply.finish_reason) == (12, "length")


def test_a_stopped_request_frees_its_slot_without_waiting_for_the_round_that_is_running(client, server, machine):
    stream = client.stream(PROMPT, draft_tokens=2, max_tokens=8000, end_id=-1)
    next(stream), machine.calls("hang"), machine.calls("stop")
    with machine.fault("target", "hang"):  # The next round's verification ends only if it is stopped.
        eventually(lambda: machine.calls("hang"))
        stream.close()
        eventually(lambda: metric(server, "running_requests") == 0, seconds=3)
        eventually(lambda: machine.calls("stop"), seconds=3)


def test_a_stream_that_meets_an_end_token_ends_in_the_engine_without_a_stop(client, machine):
    tokens = client.generate(PROMPT, draft_tokens=0, **FIXED).token_ids
    end, _ = next(token for token in tokens[2:] if token < 256), machine.calls("target")
    for _ in range(5):
        reply = client.generate(PROMPT, draft_tokens=0, max_tokens=400, end_id=-1, stop_token_ids=[end])
        assert (reply.token_ids, reply.finish_reason) == (tokens[: tokens.index(end)], "stop")
    assert not {call["id"] for call in machine.calls("target")} & {stop["id"] for stop in machine.calls("stop")}
