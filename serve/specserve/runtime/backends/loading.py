"""Loads a repository: its backend's models, the speculation loop over them, and its tokenizer."""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.errors import SpecserveError
from ..api.heads import HeadEntry
from ..api.manifest import EngineEntry, Manifest
from ..api.options import Options
from ..api.tokens import TokenSource
from ..engine.blocks import CacheUsage
from ..engine.driver import LocalSource
from ..engine.head_session import HeadEngine
from ..engine.resources import cache_memory
from ..engine.runner import STATES_PER_SLOT, Runner
from ..engine.sampling import noise_for
from ..engine.scheduler import Scheduler
from ..engine.session import LocalEngine
from ..speculation.loop import SpeculativeLoop
from ..text.bridge.pair import Bridge
from ..text.bridge.side import Side
from ..text.generator import TextGenerator
from ..text.tokenizer import Tokenizer
from . import backend_named
from .record import Serving

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 256  # A server with room for fewer tokens than this would be of no use.


def load_generator(
    root: Path,
    manifest: Manifest,
    triton: Any,
    on_fallback: Callable[[], None] = lambda: None,
    on_cache: Callable[[str, Callable[[], CacheUsage]], None] = lambda *_: None,
    shared: Path | None = None,
    on_waiting: Callable[[int], None] = lambda _: None,
) -> TextGenerator:
    """`triton` is the `triton_python_backend_utils` module. An in-process backend does not need it."""
    backend = backend_named(manifest.backend)
    tokenizer, target = Tokenizer(root / manifest.tokenizer, manifest.chat), manifest.target
    manifest = replace(manifest, end_ids=tokenizer.end_ids(manifest.end_ids, target.vocab_size))
    bridge = None
    if manifest.draft and manifest.draft_tokenizer:
        ours = Side(root / manifest.tokenizer, target.vocab_size, tokenizer)
        bridge = Bridge(ours, Side(root / manifest.draft_tokenizer, manifest.draft.vocab_size), manifest.end_ids)
        bridge.draft.tokenizer.warm_up()
    serving = Serving(root, manifest, triton, on_fallback, shared, on_waiting, on_cache, bridge)
    source: TokenSource
    if backend.in_process:
        source, engine = _local_source(serving)
        max_seq_len, exact = engine.max_seq_len, engine.runner.exact
    else:
        source, max_seq_len, exact = backend.loader().load_source(serving), target.max_seq_len, False

    def check_options(options: Options) -> None:
        backend.check_options(options)
        manifest.check_adapter(options.adapter)

    generator = TextGenerator(tokenizer, source, max_seq_len, manifest.end_ids, check_options, target.vocab_size)
    generator.exact = bool(backend.exact) or exact
    generator.draft_prompt = bridge.prompt if bridge else None
    return generator


def load_runner(backend: str, folder: Path, entry: EngineEntry, slots: int, taps: Sequence[int] = ()) -> Runner:
    """Load one model of an in-process backend. Only a backend that runs heads takes `taps`."""
    tapping = {"taps": sorted(set(taps))} if taps else {}
    runner: Runner = backend_named(backend).loader().load_runner(folder, entry, slots, **tapping)
    return runner


def load_head(backend: str, folder: Path, entry: HeadEntry, target: Runner) -> Runner:
    """`target` must keep at least the taps that the head reads."""
    runner: Runner = backend_named(backend).loader().load_head(folder, entry, target)
    return runner


def _local_source(serving: Serving) -> tuple[LocalSource, LocalEngine]:
    """Return the source and the target's engine."""
    manifest = serving.manifest
    runners, scheduler = _load_runners(serving), Scheduler(manifest.slots, manifest.max_num_tokens)
    host_tokens = _share_host_memory([runner for runner in runners.values() if not runner.on_gpu])
    engines: dict[str, LocalEngine] = {}
    for role, runner in runners.items():
        timeout = manifest.engine_timeout if role == "target" else manifest.draft_timeout
        kind = HeadEngine if runner.is_head else LocalEngine
        engines[role] = kind(runner, scheduler, timeout, sys.maxsize if runner.on_gpu else host_tokens)
    _check_context(engines, manifest)
    for role, engine in engines.items():
        engine.warm_up()
        serving.on_cache(role, engine.blocks.usage)
    target, draft = engines["target"], engines.get("draft")
    loop = SpeculativeLoop.for_repository(manifest, target, draft, serving.on_fallback, serving.bridge, noise_for)
    return LocalSource(loop, scheduler), target


def _share_host_memory(runners: Sequence[Runner]) -> int:
    """Return how many tokens each of these KV caches has room for. Those on a GPU were sized by the build.

    Recurrent states may take up to half of the memory, and if they would take more, fewer requests run at once.
    """
    memory, for_a_slot = cache_memory(), STATES_PER_SLOT * sum(runner.state_bytes for runner in runners)
    slots = min((runner.slots for runner in runners), default=0)
    if for_a_slot and (fitting := max(1, memory // 2 // for_a_slot)) < slots:
        log.warning(
            f"The memory that this process may use holds the recurrent states of only {fitting} requests at once, "
            f"and not {slots}, so others will wait. Give it more memory, or lower limits.max_batch_size."
        )
        slots = fitting
    for runner in runners if for_a_slot else ():
        runner.slots = slots
    return max(memory - slots * for_a_slot, 0) // max(sum(runner.kv_bytes_per_token for runner in runners), 1)


def _load_runners(serving: Serving) -> dict[str, Runner]:
    """By role. The draft comes first, so that the scheduler serves it first."""
    manifest, head = serving.manifest, serving.manifest.head

    def load(entry: EngineEntry, taps: Sequence[int] = ()) -> Runner:
        return load_runner(manifest.backend, serving.root / entry.path, entry, manifest.slots, taps)

    target = load(manifest.target, head.shape.taps if head and head.shape else ())
    if head and head.shape and head.path:
        return {"draft": load_head(manifest.backend, serving.root / head.path, head, target), "target": target}
    return {"draft": load(manifest.draft), "target": target} if manifest.draft else {"target": target}


def _check_context(engines: dict[str, LocalEngine], manifest: Manifest) -> None:
    """If memory is too short for even one full-length request, the server takes shorter ones."""
    wanted, fitting = manifest.target.max_seq_len, max(engines["target"].max_seq_len, 0)
    message = (
        f"The memory that this process may use holds the KV cache of only {fitting} tokens, but limits.max_seq_len is "
        f"{wanted}. Give it more memory, raise its `ulimit -v`, or choose smaller models."
    )
    if any(each.max_seq_len < min(each.runner.max_seq_len, _SHORTEST_CONTEXT) for each in engines.values()):
        raise SpecserveError(message)
    if fitting < wanted:
        log.warning(f"{message} Until then, the context ends at {fitting} tokens.")
