"""Puts a repository's engines, loop and tokenizer together."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .interfaces import Engine, TokenSource
from .local.model import Model
from .loop import SpeculativeLoop
from .manifest import EngineEntry, Manifest
from .policy import Policy
from .text.generator import TextGenerator
from .text.tokenizer import Tokenizer

_GPU_CHUNK_SCALE = 8


def load_generator(
    root: Path, manifest: Manifest, triton: Any, on_fallback: Callable[[], None] = lambda: None
) -> TextGenerator:
    """`triton` is the `triton_python_backend_utils` module, which only the tensorrt backend needs."""
    source: TokenSource
    if manifest.backend == "llmapi":
        from .llmapi.source import LlmApiSource

        source = LlmApiSource(root, manifest)
    else:
        over_bls = manifest.backend == "tensorrt"
        target, draft = _bls_engines(manifest, manifest.slots, triton) if over_bls else _local_engines(root, manifest)
        policy = Policy(target, manifest.max_draft_tokens, manifest.prompt_lookup, manifest.instances)
        source = SpeculativeLoop(policy, draft, manifest.slots, on_fallback)
    return TextGenerator(Tokenizer(root / manifest.tokenizer), source, manifest.target.max_seq_len, manifest.end_ids)


def load_model(backend: str, folder: Path, entry: EngineEntry, slots: int, exact: bool) -> Model:
    """A model of the cpu or the torch backend."""
    if backend == "torch":
        from .torch.model import TorchModel

        return TorchModel(folder, entry, slots)
    from .local.onnx_model import OnnxModel

    return OnnxModel(folder, entry.max_seq_len, slots, exact)


def _local_engines(root: Path, manifest: Manifest) -> tuple[Engine, Engine | None]:
    from .local.engine import LocalEngine
    from .local.scheduler import Scheduler

    scheduler = Scheduler(manifest.max_num_tokens)

    def load(entry: EngineEntry, exact: bool, timeout: float) -> Engine:
        model = load_model(manifest.backend, root / entry.path, entry, manifest.slots, exact)
        scheduler.chunk_scale = _GPU_CHUNK_SCALE if getattr(model, "on_gpu", False) else 1  # the target's stands
        engine = LocalEngine(model, scheduler, timeout)
        engine.warm_up()
        return engine

    # A draft's last bits cannot change the output, so it may use the faster single-row attention.
    draft = load(manifest.draft, exact=False, timeout=manifest.engine_timeout / 4) if manifest.draft else None
    return load(manifest.target, exact=True, timeout=manifest.engine_timeout), draft


def _bls_engines(manifest: Manifest, slots: int, triton: Any) -> tuple[Engine, Engine | None]:
    from .tensorrt.bls import EngineModel
    from .tensorrt.engine import BlsEngine

    def connect(entry: EngineEntry, timeout: float, rest: float) -> Engine:
        assert entry.tensorrt
        return BlsEngine(
            entry, EngineModel(triton, entry.tensorrt.triton_model, slots, timeout, rest), manifest.instances
        )

    # A request can do without the draft, so it waits less for it, and others are spared the wait for a while.
    draft = connect(manifest.draft, manifest.engine_timeout / 4, manifest.engine_timeout) if manifest.draft else None
    return connect(manifest.target, manifest.engine_timeout, 0), draft
