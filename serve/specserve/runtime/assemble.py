"""Puts a repository's engines, loop and tokenizer together."""

from pathlib import Path
from typing import Any

from .interfaces import Engine
from .loop import SpeculativeLoop
from .manifest import EngineEntry, Manifest
from .policy import Policy
from .text.generator import TextGenerator
from .text.tokenizer import Tokenizer


def load_generator(root: Path, manifest: Manifest, triton: Any) -> TextGenerator:
    """`triton` is the `triton_python_backend_utils` module."""
    # Triton shares requests between instances only roughly, so each may take twice its share.
    slots = min(manifest.max_batch_size, 2 * -(-manifest.max_batch_size // manifest.instances))
    target, draft = _cpu_engines(root, manifest) if manifest.backend == "cpu" else _bls_engines(manifest, slots, triton)
    policy = Policy(target, manifest.max_draft_tokens, manifest.prompt_lookup, manifest.instances)
    loop = SpeculativeLoop(policy, draft, slots)
    return TextGenerator(Tokenizer(root / manifest.tokenizer), loop, target.max_seq_len, manifest.end_ids)


def _cpu_engines(root: Path, manifest: Manifest) -> tuple[Engine, Engine | None]:
    from .local.engine import LocalEngine
    from .local.onnx_model import OnnxModel
    from .local.scheduler import Scheduler

    scheduler = Scheduler()

    def load(entry: EngineEntry, exact: bool) -> Engine:
        model = OnnxModel(root / entry.path, entry.max_seq_len, manifest.max_batch_size, exact)
        engine = LocalEngine(model, scheduler)
        engine.warm_up()
        return engine

    # A draft's last bits cannot change the output, so it may use the faster single-row attention.
    draft = load(manifest.draft, exact=False) if manifest.draft else None
    return load(manifest.target, exact=True), draft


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
