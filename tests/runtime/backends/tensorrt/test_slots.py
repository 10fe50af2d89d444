"""The instances of the public model together run as many requests as the batch and the KV caches hold."""

import asyncio
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from compatibility.release import SECOND
from specbuild.store.templates import write_config
from specserve import AsyncClient, Client
from specserve.launch.snapshot import stored_config
from specserve.runtime.backends.tensorrt.slots import Pool, SharedSlots
from support.commands import build_repository, serving
from support.metrics import eventually, metric
from support.native import as_released, native_repository


def test_instances_share_the_batch_and_the_rest_is_the_queue_depth(machine, tmp_path, tiny_target):
    limits = {"max_batch_size": 9}  # Its two instances cannot each have half.
    repository = build_repository(tmp_path, tiny_target, backend="tensorrt", limits=limits)
    calls = []

    def state(server):
        calls.extend(machine.calls("target"))
        return len(calls), metric(server, "running_requests"), metric(server, "queue_depth")

    async def overload(server):
        async with AsyncClient(server.url, retries=0) as client:
            answers = [asyncio.create_task(client.generate(f"Hi {number}", draft_tokens=0)) for number in range(12)]
            await asyncio.to_thread(eventually, lambda: state(server) == (9, 9, 3))
            for answer in answers[:3]:
                answer.cancel()
            await asyncio.to_thread(eventually, lambda: state(server)[1:] == (9, 0))
            for answer in answers:
                answer.cancel()
            await asyncio.to_thread(eventually, lambda: state(server)[1:] == (0, 0))

    with serving(repository) as server, machine.fault("target", "hang"):
        machine.calls("target")
        asyncio.run(overload(server))


def test_an_instance_that_shares_no_folder_needs_nowhere_to_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    slots, order = SharedSlots(1, 1), []

    async def use(name):
        with slots.claim() as claim:
            await slots.reserve(claim, 100)
            order.append(name)
            await asyncio.sleep(0)
            order.append(name)

    async def both():
        await asyncio.gather(use("first"), use("second"))

    asyncio.run(both())
    slots.close()
    assert order == ["first", "first", "second", "second"]


def run_claims(slots_of, script):
    """Each line of the script is a request's name and its tokens, or None as it ends. Return who runs after each."""
    claims, tasks, states = {}, {}, []

    async def main():
        for name, tokens in script:
            slots = slots_of[name]
            if tokens is None:
                tasks.pop(name).cancel()
                claims.pop(name)[0].close()
            else:
                if name not in claims:
                    claims[name] = (stack := ExitStack()), stack.enter_context(slots.claim())
                tasks[name] = asyncio.create_task(slots.reserve(claims[name][1], tokens))
            await asyncio.sleep(0.03)  # Other instances poll.
            states.append("".join(sorted(name for name, task in tasks.items() if task.done())))
        for stack, _ in claims.values():
            stack.close()

    asyncio.run(main())
    return states


@pytest.mark.parametrize(
    ("pools", "script", "running"),
    [
        # A small request does not pass a large one, and both start when there is room.
        ([(1000, 900)], [("a", 600), ("b", 600), ("c", 100), ("a", None)], ["a", "a", "a", "bc"]),
        ([(1000, 900)], [("a", 600), ("b", 600), ("c", 100), ("b", None)], ["a", "a", "a", "ac"]),
        # One that cannot grow steps aside, and resumes before later arrivals.
        (
            [(1000, 900)],
            [("a", 400), ("b", 400), ("c", 400), ("a", 700), ("b", 800), ("b", None), ("a", None)],
            ["a", "ab", "ab", "b", "b", "a", "c"],
        ),
        # A draft with a short context takes only that much for each request, but its pool counts too.
        ([(9000, 3000), (400, 200)], [("a", 2000), ("b", 2000), ("c", 100)], ["a", "ab", "ab"]),
        # A request that is alone runs, however large.
        ([(500, 900)], [("a", 800), ("a", 900), ("b", 1)], ["a", "a", "a"]),
        ([], [("a", 1), ("b", 1), ("c", 1), ("d", 1), ("b", None)], ["a", "ab", "abc", "abc", "acd"]),
    ],
)
def test_requests_are_admitted_by_tokens_in_the_order_of_arrival_across_instances(tmp_path, pools, script, running):
    first, second = (SharedSlots(3, 3, [Pool(*pool) for pool in pools], tmp_path) for _ in range(2))
    assert run_claims({"a": first, "b": second, "c": first, "d": first}, script) == running
    first.close(), second.close()


def with_pool(repository, tokens):
    manifest = json.loads((repository / "manifest.json").read_text())
    for name in ("tiny_target/config.pbtxt", "tiny_draft/config.pbtxt"):
        config = stored_config((repository / name).parent)
        config.parameters["max_tokens_in_paged_kv_cache"].string_value = str(tokens)
        write_config(config, repository)
        manifest["files"][name]["size"] = (repository / name).stat().st_size
    (repository / "manifest.json").write_text(json.dumps(manifest))
    return repository


@pytest.mark.parametrize("release", [None, pytest.param(SECOND, marks=pytest.mark.full)])
def test_a_short_pool_prefills_no_prompt_again_as_the_release_did(machine, tmp_path, tiny_target, tiny_draft, release):
    limits, environment = {"max_batch_size": 10, "max_seq_len": 2048}, None
    repository = build_repository(tmp_path, tiny_target, tiny_draft, backend="tensorrt", limits=limits)
    if release:
        repository, environment = as_released(repository, release)
    prompts, options = [f"{number} ".ljust(704, "x") for number in range(6)], {"max_tokens": 30, "draft_tokens": 2}
    with (
        serving(with_pool(repository, 2080), "--no-checksums", env=environment) as server,
        Client(server.url) as client,
    ):
        replies = client.generate_many(prompts, end_id=-1, **options)
        prefilled = sum(call["tokens"] for call in machine.calls("prefill") if call["role"] == "target")
        assert replies[-1].token_ids == client.generate(prompts[-1], end_id=-1, **options).token_ids
    # A request that has just ended may have newer blocks than one that still runs, which then loses its last few.
    assert prefilled > 3 * 6 * 704 if release else 6 * 704 <= prefilled < 6.5 * 704


def test_answers_that_outgrow_the_pool_together_take_turns_and_stay_the_same(tmp_path):
    """All four start at once, though the pool could not hold all that they ask for."""
    repository, environment = native_repository(tmp_path, batch_size=10, STANDIN_STEP_US=300)
    waiting, prompts = set(), [f"{number} ".ljust(1000, "x") for number in range(4)]
    with (
        serving(with_pool(repository, 8224), "--no-checksums", env=environment) as server,
        Client(server.url, timeout=60) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        options = {"max_tokens": 1800, "end_id": -1}
        replies = [pool.submit(client.generate, each, draft_tokens=n % 2, **options) for n, each in enumerate(prompts)]
        eventually(lambda: metric(server, "running_requests") == 4)
        while not all(reply.done() for reply in replies):
            waiting.add(metric(server, "queue_depth"))
            time.sleep(0.02)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.result().token_ids == client.generate(prompt, draft_tokens=0, **options).token_ids
    assert max(waiting) >= 1


def test_a_server_whose_pool_one_instance_has_filled_is_healthy_in_both(tmp_path):
    repository, environment = native_repository(tmp_path, batch_size=10, STANDIN_STEP_US=20_000)
    with (
        serving(with_pool(repository, 8224), "--no-checksums", env=environment) as server,
        Client(server.url) as client,
    ):
        next(stream := client.stream("x" * 7600, max_tokens=590, end_id=-1, draft_tokens=8))
        for _ in range(4):
            client.check_health(timeout=2)
        assert metric(server, "running_requests") == 1
        stream.close()
