"""Joins the machines that share a target. This runs in vLLM's own environment.

Left to itself, vLLM has its nodes meet on every address of the leader, takes any node's weights on trust, and notices a
lost node only when a step times out. So the leader opens PyTorch's store itself, on the one address that it was given,
and the nodes compare their builds and send heartbeats there.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib import metadata
from typing import Any, TypeVar

import psutil

from ...api.wire import LOG_PREFIX

_BEAT_SECONDS, _SILENT_BEATS = 1, 20
_REMINDER_SECONDS = 60

Result = TypeVar("Result")


class NodeError(Exception):
    """A fault whose message is written for the user."""


def join(node: dict[str, Any] | None, fail: Callable[[str], object]) -> dict[str, Any]:
    """Choose the address that vLLM's workers listen on, meet any other nodes, and return vLLM's arguments for them."""
    seed = secrets.randbits(31)  # With vLLM's fixed one, every replica would sample the same answers.
    if node is None:
        _listen_on("127.0.0.1")
        return {"seed": seed}
    rank, count, port = node["rank"], node["count"], node["leader_port"]
    host = node["leader_host"]
    family, leader = _patiently(lambda: _resolve(host, port), f"the name {host!r} of --leader to resolve")
    with socket.socket(family, socket.SOCK_DGRAM) as probe:  # This sends nothing, and only asks for a route.
        probe.connect((leader, port))
        _listen_on(probe.getsockname()[0])
    if rank:
        store = _patiently(lambda: _reach_store(leader, port), f"the leader to listen at {leader} port {port}")
    else:
        store = _open_store(family, leader, port)
    build = f"{node['build']} on vLLM {metadata.version('vllm')}"
    if not rank:
        store.set("specserve/seed", str(seed))
        store.set("specserve/build", build)
    elif (theirs := store.get("specserve/build").decode()) != build:
        raise NodeError(f"This node has the build {build}, and the leader has {theirs}. Give every node the same ones.")
    if store.add(f"specserve/joined/{rank}", 1) > 1:
        raise NodeError(f"A node of rank {rank} has joined already. Give each node a rank of its own.")
    threading.Thread(target=_beat if rank else _watch, args=(store, rank or count, fail), daemon=True).start()
    _patiently(lambda: _require_nodes(store, count), f"all {count} nodes to join")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # With this, PyTorch's first worker opens no store of its own.
    arguments = {"nnodes": count, "node_rank": rank, "master_addr": leader, "master_port": port}
    return arguments | {"distributed_executor_backend": "mp", "seed": int(store.get("specserve/seed"))}


def follow(arguments: Any, on_ready: Callable[[], None]) -> str:
    """Run this node's workers as `vllm serve --headless` does, and say why they have ended."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    executor = MultiprocExecutor(arguments.create_engine_config(headless=True), monitor_workers=False)
    on_ready()
    executor.start_worker_monitor(inline=True)
    return "one of this node's workers has ended."


def _patiently(attempt: Callable[[], Result], awaited: str) -> Result:
    """Another node may pull its weights for hours, and in Kubernetes its name appears only once it has an address."""
    seconds = 0
    while True:
        with suppress(OSError):
            return attempt()
        if not (seconds := seconds + 1) % _REMINDER_SECONDS:
            print(f"{LOG_PREFIX}Still waiting for {awaited}.")
        time.sleep(1)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return family, str(address[0])


def _listen_on(address: str) -> None:
    """vLLM would take the address of the default route, and Gloo that of the machine's name."""
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _open_store(family: socket.AddressFamily, address: str, port: int) -> Any:
    from torch.distributed import TCPStore

    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise NodeError(
            f"The leader cannot listen on {address} port {port} ({os.strerror(error.errno or 0)}). "
            "--leader must name the node of rank 0, with a port that is free there."
        ) from error
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _reach_store(address: str, port: int) -> Any:
    from torch.distributed import TCPStore

    with socket.create_connection((address, port), timeout=1):  # PyTorch would log a stack trace for each failure.
        return TCPStore(address, port, timeout=timedelta(seconds=_BEAT_SECONDS * _SILENT_BEATS))


def _require_nodes(store: Any, count: int) -> None:
    if not store.check([f"specserve/joined/{rank}" for rank in range(count)]):
        raise ConnectionError


def _beat(store: Any, rank: int, fail: Callable[[str], object]) -> None:
    with suppress(RuntimeError):
        while True:
            store.add(f"specserve/beats/{rank}", 1)
            time.sleep(_BEAT_SECONDS)
    fail("the leader has stopped, or cannot be reached.")


def _watch(store: Any, count: int, fail: Callable[[str], object]) -> None:
    """Silence is counted in our own beats, so that a pause of the leader is not taken for the loss of a node."""
    beats, silence = [0] * count, [0] * count
    while True:
        for rank in range(1, count):
            before, beats[rank] = beats[rank], store.add(f"specserve/beats/{rank}", 0)
            silence[rank] = silence[rank] + 1 if before and before == beats[rank] else 0
            if silence[rank] >= _SILENT_BEATS:
                fail(f"the node of rank {rank} has stopped, or cannot be reached.")
        time.sleep(_BEAT_SECONDS)
