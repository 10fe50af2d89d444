"""What is wrong with an llmapi repository that release 0.1.0 built."""

from collections.abc import Iterator
from pathlib import Path

from specserve.gpus import release_of, tensorrt_llm_version
from specserve.runtime.api.manifest import Manifest

from ...models.spellings import unsettled_ropes


def faults(root: Path, manifest: Manifest, own_runtime: bool) -> Iterator[str]:
    if own_runtime and manifest.draft and release_of(tensorrt_llm_version() or "") == (1, 2):
        yield "whose sampled answers favour the draft's tokens on this TensorRT-LLM"
    yield from unsettled_ropes(root, manifest)
