"""Connects the speculation loop to a repository's TensorRT-LLM engines."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from ...api.manifest import EngineEntry
from ...api.tokens import TokenChunk, TokenRequest, TokenSource
from ...speculation.loop import SpeculativeLoop
from ..record import Serving
from .bls import EngineModel
from .engine import BlsEngine
from .requests import check_bias
from .slots import SharedSlots
from .watchdog import Watchdog


class BlsSource(TokenSource):
    """Runs each request's loop on the event loop. The engines do their own batching."""

    def __init__(self, loop: SpeculativeLoop, slots: SharedSlots, target: BlsEngine) -> None:
        self._loop = loop
        self._target = target
        self._slots = slots
        self._watchdog = Watchdog()

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        if request.options.penalized and request.options.draft_tokens is None:
            # Only one token of each call can be kept (see `BlsSession`), so drafts would gain nothing.
            request = replace(request, options=replace(request.options, draft_tokens=0))
        chunks = self._loop.generate(request)  # A bad request is refused here, before it waits for a slot.
        check_bias(request, self._target.details, self._target.takes_bias)
        async with self._slots.slot(request.is_probe), aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        self._watchdog.close()
        self._slots.close()


def load_source(serving: Serving) -> BlsSource:
    manifest = serving.manifest

    def connect(entry: EngineEntry, timeout: float, cooldown: float) -> BlsEngine:
        assert entry.tensorrt
        model = EngineModel(serving.triton, entry.tensorrt.triton_model, manifest.slots, timeout, cooldown)
        return BlsEngine(entry, model, manifest.instances)

    # After the draft has timed out once, other requests skip it for a while instead of each waiting for it.
    draft = connect(manifest.draft, manifest.draft_timeout, manifest.engine_timeout) if manifest.draft else None
    target = connect(manifest.target, manifest.engine_timeout, cooldown=0)
    loop = SpeculativeLoop.for_repository(manifest, target, draft, serving.on_fallback)
    # A Triton that was started by hand gives its instances no folder, so each keeps to its share.
    total = manifest.max_batch_size if serving.shared else manifest.fair_share
    return BlsSource(loop, SharedSlots(total, manifest.slots, serving.shared, serving.on_waiting), target)
