"""The models in this process, with no server."""

import asyncio
import json
import os
import subprocess

import pytest

from specbuild import LocalClient
from specserve import Client, DeadlineExceeded, InvalidRequest, Reply, SpecserveError
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.backends.torch.runner import TorchRunner
from support.agreement import assert_is_the_targets_answer
from support.commands import SPECSERVE, build_repository, cli, serving, write_recipe

CHAT = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 30000, "end_id": -1}
LIMITS = {"max_seq_len": 32768, "max_batch_size": 2}


@pytest.fixture(scope="module")
def local(tiny_target, tiny_draft):
    models = {"target": {"model": str(tiny_target)}, "draft": {"model": str(tiny_draft)}}
    with LocalClient({"name": "tiny", "backend": "cpu", "limits": LIMITS, **models}) as client:
        yield client


def test_the_recipes_rule_for_sampling_holds_in_process_too(local, tiny_target):
    recipe = {"backend": "cpu", "target": {"model": str(tiny_target)}, "sampling_defaults": "tensorrt_llm"}
    hot = {"temperature": 5, "seed": 1, "max_tokens": 12, "end_id": -1}
    greedy = local.generate(CHAT, max_tokens=12, end_id=-1).token_ids
    with LocalClient(recipe) as client:
        assert client.generate(CHAT, **hot).token_ids == greedy
        assert client.generate(CHAT, **hot, top_k=50).token_ids != greedy


def test_it_gives_what_a_server_gives(local, tmp_path, tiny_target, tiny_draft):
    repository = build_repository(tmp_path, tiny_target, tiny_draft, limits=LIMITS)
    options = {"max_tokens": 30, "temperature": 0.8, "seed": 7, "draft_tokens": 3, "stop": "never"}
    with serving(repository) as server, Client(server.url) as client, LocalClient(repository) as built:
        assert local.generate(CHAT, **options) == built.generate(CHAT, **options) == client.generate(CHAT, **options)
        assert list(local.stream(CHAT, **options)) == list(client.stream(CHAT, **options))
        assert local.generate_many(["a", "b", "c"], **options) == client.generate_many(["a", "b", "c"], **options)
        assert local.describe() == client.describe()
    with pytest.raises(SpecserveError, match="closed"):
        built.generate(CHAT)


@pytest.mark.parametrize("penalty", [0, 1])
def test_the_gpu_tests_comparison_finds_a_wrong_token_at_the_very_end(local, penalty):
    tokens = local.generate(CHAT, max_tokens=48, frequency_penalty=penalty, draft_tokens=3).token_ids
    assert len(tokens) == 48
    assert_is_the_targets_answer(local, CHAT, tokens, 48, penalty)
    with pytest.raises(AssertionError, match="Token 47 is"):
        assert_is_the_targets_answer(local, CHAT, [*tokens[:47], tokens[47] ^ 1], 48, penalty)


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(local):
    async def cell():
        return Reply.from_chunks(list(local.stream(CHAT, max_tokens=5)))

    assert len(asyncio.run(cell()).token_ids) == 5


def test_errors_timeouts_and_abandoned_streams_free_their_slots(local):
    with pytest.raises(InvalidRequest, match="Did you mean max_tokens"):
        local.stream(CHAT, max_token=1)
    with pytest.raises(InvalidRequest, match="empty"):
        local.generate("")
    for _ in range(2):
        with pytest.raises(DeadlineExceeded):
            local.generate(CHAT, timeout=0.1, **ENDLESS)
        next(local.stream(CHAT, **ENDLESS))
    assert local.generate(CHAT, max_tokens=2, timeout=5).token_ids


def test_generate_takes_a_recipe(local, tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target)
    reply = json.loads(cli("generate", "Hello", "--recipe", recipe, "--max-tokens", 9, "--json").stdout)
    assert reply["token_ids"] == local.generate(CHAT, max_tokens=9).token_ids
    assert "Drop one" in cli("generate", "Hello", "--recipe", recipe, "--url", "127.0.0.1:1", status=2).stderr
    assert (
        "only in Triton"
        in cli("generate", "Hi", "--recipe", write_recipe(tmp_path, tiny_target, backend="tensorrt"), status=2).stderr
    )


def test_pipes_are_utf_8_whatever_the_code_page(local, tmp_path, tiny_target):
    command = [
        *SPECSERVE,
        "generate",
        "-",
        "--raw",
        "--max-tokens",
        "30",
        "--recipe",
        write_recipe(tmp_path, tiny_target),
    ]
    output = subprocess.check_output(command, input="雨 🙂".encode(), env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert output.decode() == local.generate("雨 🙂", max_tokens=30).text + "\n"


@pytest.mark.parametrize(("backend", "kind"), [("cpu", CpuRunner), ("torch", TorchRunner)])
def test_the_recipes_max_num_tokens_bounds_every_pass(tmp_path, tiny_target, monkeypatch, backend, kind):
    passes, forward = [], kind.forward

    def counted(model, segments):
        passes.append(sum(len(segment.tokens) for segment in segments))
        return forward(model, segments)

    monkeypatch.setattr(kind, "forward", counted)
    limits = {"max_seq_len": 256, "max_num_tokens": 10}
    with LocalClient(write_recipe(tmp_path, tiny_target, backend=backend, limits=limits)) as client:
        assert client.generate("word " * 20, max_tokens=4, end_id=-1).usage.total_tokens == 104
    assert max(passes) == 10


def test_requests_that_share_passes_can_each_fill_their_context(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, tiny_target, limits={"max_seq_len": 128})
    prompts, options = ["a" * length for length in (5, 40, 90)], {"max_tokens": 500, "end_id": -1, "draft_tokens": 6}
    with LocalClient(recipe) as client:
        together = client.generate_many(prompts, **options)
        assert [reply.usage.total_tokens for reply in together] == [128] * 3
        assert [reply.text for reply in together] == [client.generate(prompt, **options).text for prompt in prompts]
