"""Faults that a repository keeps until it is built again, since it has its own runtime and configs."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from specserve.gpus import release_of, tensorrt_llm_version
from specserve.runtime.manifest import Manifest

from .spellings import settle_config


def outdated_warnings(root: Path, manifest: Manifest) -> Iterator[str]:
    """For a repository whose files are known to be there, on the machine that will run it."""
    if manifest.built_by != "specserve 0.1.0":
        return
    lead, fix = f"Warning: {root} was built by {manifest.built_by}", "Build it again."
    if manifest.backend == "tensorrt":
        yield f"{lead}, whose calls to the engines can deadlock Triton under load. {fix}"
    if manifest.backend == "llmapi" and manifest.draft and release_of(tensorrt_llm_version() or "") == (1, 2):
        yield f"{lead}, whose sampled answers favour the draft's tokens on this TensorRT-LLM. {fix}"
    if manifest.backend == "llmapi" or (manifest.backend == "torch" and release_of(version("transformers")) < (5,)):
        for entry in manifest.engines:
            config = json.loads((root / entry.path / "config.json").read_bytes())
            if settle_config(config, entry.model) != config:
                yield f"{lead}, and holds the rope settings of {entry.model} in a form that may be misread here. {fix}"
