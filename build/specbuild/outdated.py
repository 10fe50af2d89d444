"""Faults that a repository keeps until it is built again, since it has its own runtime and configs."""

import importlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from specserve.runtime.api.manifest import Manifest


def outdated_warnings(root: Path, manifest: Manifest, own_runtime: bool = True) -> Iterator[str]:
    """For a repository that has passed its checks, on the machine that will run it.

    `own_runtime` is false where the installed runtime will run it, so that only the faults in its files remain.
    """
    module = f"specbuild.backends.{manifest.backend}.outdated"
    if manifest.built_by == "specserve 0.1.0" and find_spec(module):
        for fault in importlib.import_module(module).faults(root, manifest, own_runtime):
            yield f"Warning: {root} was built by {manifest.built_by}, {fault}. Build it again."
