"""Loads a repository: its backend's models, the speculation loop over them, and its tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.heads import HeadEntry
from ..api.manifest import EngineEntry, Manifest
from ..api.tokens import TokenSource
from ..api.wire import MAX_PROBES
from ..engine.blocks import CacheUsage
from ..engine.driver import LocalSource
from ..engine.head_engine import HeadEngine
from ..engine.runner import Runner
from ..engine.scheduler import Scheduler
from ..engine.session import LocalEngine
from ..speculation.loop import SpeculativeLoop
from ..text.generator import TextGenerator
from ..text.tokenizer import Tokenizer
from . import backend_named
from .record import Serving


def load_generator(
    root: Path,
    manifest: Manifest,
    triton: Any,
    on_fallback: Callable[[], None] = lambda: None,
    on_cache: Callable[[str, Callable[[], CacheUsage]], None] = lambda *_: None,
    shared: Path | None = None,
    on_waiting: Callable[[int], None] = lambda _: None,
) -> TextGenerator:
    """`triton` is the `triton_python_backend_utils` module. An in-process backend does not need it.

    `on_cache` is given each KV cache that is in this process, with its role: `target` or `draft`.
    """
    backend = backend_named(manifest.backend)
    tokenizer, target = Tokenizer(root / manifest.tokenizer, manifest.chat), manifest.target
    manifest = replace(manifest, end_ids=tokenizer.end_ids(manifest.end_ids, target.vocab_size))
    serving = Serving(root, manifest, triton, on_fallback, shared, on_waiting)
    source: TokenSource = (
        _local_source(serving, on_cache) if backend.in_process else backend.loader().load_source(serving)
    )
    generator = TextGenerator(
        tokenizer, source, target.max_seq_len, manifest.end_ids, backend.check_options, target.vocab_size
    )
    generator.exact = bool(backend.exact) or (isinstance(source, LocalSource) and source.exact)
    return generator


def load_runner(
    backend: str, folder: Path, entry: EngineEntry, slots: int, exact: bool, taps: Sequence[int] = ()
) -> Runner:
    """Load one model of an in-process backend. Only a backend that runs heads takes `taps`."""
    tapping = {"taps": sorted(set(taps))} if taps else {}
    runner: Runner = backend_named(backend).loader().load_runner(folder, entry, slots, exact, **tapping)
    return runner


def load_head(backend: str, folder: Path, entry: HeadEntry, target: Runner) -> Runner:
    """`target` must keep at least the taps that the head reads."""
    runner: Runner = backend_named(backend).loader().load_head(folder, entry, target)
    return runner


def _local_source(serving: Serving, on_cache: Callable[[str, Callable[[], CacheUsage]], None]) -> LocalSource:
    manifest = serving.manifest
    scheduler = Scheduler(manifest.slots, manifest.max_num_tokens)
    slots = manifest.slots + MAX_PROBES * backend_named(manifest.backend).paged_kv

    def load(entry: EngineEntry, exact: bool, taps: Sequence[int] = ()) -> Runner:
        return load_runner(manifest.backend, serving.root / entry.path, entry, slots, exact, taps)

    # The draft is added first, so that the scheduler serves it first. Its rounding cannot change the output.
    draft, head, timeout = None, manifest.head, manifest.draft_timeout
    if manifest.draft:
        draft = LocalEngine(load(manifest.draft, exact=False), scheduler, timeout)
        draft.warm_up()
    runner = load(manifest.target, exact=True, taps=head.shape.taps if head and head.shape else ())
    if head and head.shape and head.path:
        head_runner = load_head(manifest.backend, serving.root / head.path, head, runner)
        draft = HeadEngine(head_runner, scheduler, timeout)
        draft.warm_up_after(runner)
    target = LocalEngine(runner, scheduler, manifest.engine_timeout)
    target.warm_up()
    on_cache("target", target.slots.usage)
    if draft:
        on_cache("draft", draft.slots.usage)
    loop = SpeculativeLoop.for_repository(manifest, target, draft, serving.on_fallback)
    return LocalSource(loop, scheduler, runner.exact)
