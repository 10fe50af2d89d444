"""One target on two nodes of the real vLLM, both on loopback."""

import signal
import socket
from contextlib import contextmanager

import pytest
import torch
import transformers

from specserve import Client
from support.families import greedy_tokens
from support.leftovers import is_running, shared_memory_of
from support.metrics import eventually
from support.vllm import build_for_vllm, listening_addresses, needs_vllm, serving_vllm

pytestmark = needs_vllm

PROMPT = "Once upon a time"


@pytest.fixture
def leader_flag():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "--leader", f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def two_nodes(repository, leader_flag):
    """The follower starts first, as it may in a cluster."""
    with (
        serving_vllm(repository, *leader_flag, "--node-rank", 1, wait=False) as follower,
        serving_vllm(repository, *leader_flag) as leader,
    ):
        assert follower.process.stdout.readline().startswith("Ready: tiny as node 1")
        yield leader, follower


def checked_reply(server, target):
    reference = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    with Client(server.url) as client:
        reply = client.generate(PROMPT, max_tokens=12, end_id=-1)
        assert reply.token_ids == greedy_tokens(reference, client.tokenize(PROMPT), 12)
    return reply


def test_tensor_parallel_nodes_speculate_refuse_a_stranger_and_drain_together(
    tmp_path, tiny_target, tiny_draft, leader_flag
):
    target = {"model": str(tiny_target), "tensor_parallel": 2, "nodes": 2}
    repository = build_for_vllm(tmp_path / "same", target, tiny_draft, speculation={"max_draft_tokens": 3})
    other = build_for_vllm(tmp_path / "other", target | {"model": str(tiny_draft)})
    with two_nodes(repository, leader_flag) as (leader, follower):
        assert checked_reply(leader, tiny_target).speculation.accepted > 0
        assert listening_addresses(leader) | listening_addresses(follower) == {"127.0.0.1"}
        for stranger, said in ((other, "Give every node the same ones"), (repository, "rank 1 has joined already")):
            with serving_vllm(stranger, *leader_flag, "--node-rank", 1, wait=False) as refused:
                assert refused.process.wait(120) == 1
                assert said in refused.stderr
        processes = leader.descendants() + follower.descendants()
        assert not [path for path in shared_memory_of(processes) if "psm_" in path.name and path.exists()]
        with Client(leader.url) as client:
            stream = client.stream(PROMPT, max_tokens=24, end_id=-1)
            next(stream)
            for node in (follower, leader):
                node.process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 24
        assert (leader.process.wait(60), follower.process.wait(20)) == (0, 0)
        eventually(lambda: not any(map(is_running, processes)))


def test_pipeline_stages_answer_rightly_and_an_idle_leader_notices_a_lost_node(tmp_path, tiny_target, leader_flag):
    repository = build_for_vllm(tmp_path, {"model": str(tiny_target), "pipeline_parallel": 2, "nodes": 2})
    with two_nodes(repository, leader_flag) as (leader, follower):
        assert checked_reply(leader, tiny_target).speculation.rounds > 0
        processes = leader.descendants() + follower.descendants()
        follower.process.kill()
        assert leader.process.wait(90) == 1
        assert "Error: vLLM stopped: " in leader.stderr
        eventually(lambda: not any(map(is_running, processes)))


def test_a_worker_that_cannot_load_ends_the_server_with_its_own_error(tmp_path, tiny_target):
    arguments = {"kv_cache_memory_bytes": 2**50}
    repository = build_for_vllm(tmp_path, {"model": str(tiny_target), "tensor_parallel": 2}, engine_args=arguments)
    with serving_vllm(repository, wait=False) as server:
        assert server.process.wait(300) == 1
        assert "A worker's first error was ValueError: Available memory" in server.stderr
