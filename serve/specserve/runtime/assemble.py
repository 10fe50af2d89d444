"""Puts a repository's engines, loop and tokenizer together."""

from pathlib import Path

from .interfaces import Engine
from .loop import SpeculativeLoop
from .manifest import EngineEntry, Manifest
from .policy import Policy
from .text.generator import TextGenerator
from .text.tokenizer import Tokenizer


def load_generator(root: Path, manifest: Manifest) -> TextGenerator:
    target, draft = _cpu_engines(root, manifest)
    policy = Policy(target, manifest.max_draft_tokens, manifest.prompt_lookup)
    loop = SpeculativeLoop(policy, draft, manifest.max_batch_size)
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
