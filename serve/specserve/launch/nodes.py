"""Serving one target on several machines. The leader runs Triton, and each other node only its part of the engine."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ..machine.checks import ThisMachine
from ..runtime.api.errors import SpecserveError
from ..runtime.api.manifest import Manifest
from ..runtime.backends import backend_named
from ..runtime.backends.hosting import Node
from .endpoints import LaunchError
from .signals import caught_signals, is_urgent
from .snapshot import check_servable

LEADER_PORT = 29501
_WATCH_SECONDS = 0.1


def node_at(rank: int, leader: str | None) -> Node | None:
    """`leader` is a host, with or without a port."""
    if leader is None:
        if rank:
            raise LaunchError(f"--node-rank is {rank}, but --leader is missing. Name the node of rank 0 in it.")
        return None
    with suppress(ValueError):
        is_bare_ipv6 = leader.count(":") > 1 and "[" not in leader
        address = urlsplit(f"//[{leader}]" if is_bare_ipv6 else f"//{leader}")
        if address.hostname not in (None, "0.0.0.0", "::") and address.port != 0 and not address.path:
            return Node(rank, str(address.hostname), address.port or LEADER_PORT)
    raise LaunchError(
        f"--leader is {leader!r}, which is not HOST or HOST:PORT. Give an address that every node reaches."
    )


def check_node(manifest: Manifest, node: Node | None) -> None:
    if manifest.nodes > 1 and not node:
        raise LaunchError(
            f"{manifest.name} was built for {manifest.nodes} nodes. On each, add --leader with the first's address, "
            f"and --node-rank from 0 to {manifest.nodes - 1}."
        )
    if node and manifest.nodes == 1:
        raise LaunchError(
            f"--leader is set, but {manifest.name} was built for one machine. Remove it, or set target.nodes."
        )
    if node and node.rank >= manifest.nodes:
        raise LaunchError(
            f"--node-rank is {node.rank}, but {manifest.name} was built for {manifest.nodes} nodes. Count them from 0."
        )


def follow(root: Path, node: Node, checksums: bool, on_ready: Callable[[Manifest], None], drain_seconds: float) -> None:
    """Run a node other than the leader. Return after a signal, and raise if the engine or the leader ends first."""
    manifest = Manifest.read(root)
    check_node(manifest, node)
    check_servable(root, manifest, checksums)
    backend = backend_named(manifest.backend)
    environment = {**os.environ, **backend.launch(ThisMachine(), manifest.gpus, manifest.slots).environment}
    with caught_signals() as received, backend.loader().follow(root, manifest, node, environment) as has_loaded:
        is_ready = False
        while not received:
            if has_loaded() and not is_ready:
                is_ready = True
                on_ready(manifest)
            time.sleep(_WATCH_SECONDS)
        # A cluster signals every node at once, and the leader needs them all to finish its running requests.
        deadline = time.monotonic() + drain_seconds
        with suppress(SpecserveError):
            while has_loaded() and not is_urgent(received) and time.monotonic() < deadline:
                time.sleep(_WATCH_SECONDS)
