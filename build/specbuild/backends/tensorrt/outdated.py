"""What is wrong with a tensorrt repository that release 0.1.0 built."""

from collections.abc import Iterator
from pathlib import Path

from specserve.runtime.api.manifest import Manifest


def faults(root: Path, manifest: Manifest, own_runtime: bool) -> Iterator[str]:
    if own_runtime:
        yield "whose calls to the engines can deadlock Triton under load"
