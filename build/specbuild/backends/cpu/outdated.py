"""What is wrong with a cpu repository that release 0.1.0 built."""

from collections.abc import Iterator
from pathlib import Path

from specserve.runtime.api.manifest import Manifest


def faults(root: Path, manifest: Manifest, own_runtime: bool) -> Iterator[str]:
    if own_runtime and manifest.max_batch_size > 1:
        yield "in which a request that nears limits.max_seq_len can fail, and take the rest of its batch with it"
