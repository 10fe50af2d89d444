"""What is wrong with a torch repository that release 0.1.0 built."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from specserve.gpus import release_of
from specserve.runtime.api.manifest import Manifest

from ...models.spellings import unsettled_ropes


def faults(root: Path, manifest: Manifest, own_runtime: bool) -> Iterator[str]:
    if release_of(version("transformers")) < (5,):
        yield from unsettled_ropes(root, manifest)
