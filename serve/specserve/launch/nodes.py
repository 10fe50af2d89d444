"""Serving one target on several machines. The leader runs Triton, and each other node only its part of the engine."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ..machine.checks import ThisMachine
from ..runtime.api.manifest import Manifest
from ..runtime.backends import backend_named
from ..runtime.backends.hosting import Node
from .endpoints import LaunchError
from .snapshot import check_servable

LEADER_PORT = 29501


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


def follow(root: Path, node: Node, checksums: bool, on_ready: Callable[[Manifest], None]) -> None:
    """Run a node other than the leader, until a signal comes or the engine ends."""
    manifest = Manifest.read(root)
    check_node(manifest, node)
    check_servable(root, manifest, checksums)
    backend = backend_named(manifest.backend)
    environment = {**os.environ, **backend.launch(ThisMachine(), manifest.gpus, manifest.slots).environment}
    backend.loader().follow(root, manifest, node, environment, lambda: on_ready(manifest))
