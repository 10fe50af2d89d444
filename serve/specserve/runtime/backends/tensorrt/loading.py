"""Connects the speculation loop to a repository's TensorRT-LLM engines."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from ...api.access import OwnPort
from ...api.manifest import EngineEntry
from ...api.tokens import TokenChunk, TokenRequest, TokenSource
from ...speculation.loop import SpeculativeLoop
from ..record import Serving
from . import TensorRtSettings
from .bls import Bls
from .engine import BlsEngine
from .model import EngineModel
from .requests import check_bias
from .session import stretch_end
from .slots import Pool, SharedSlots

if TYPE_CHECKING:
    from .streaming import Streamer

log = logging.getLogger(__name__)

# A claim also covers a last block that is partly filled, the copy that the next call makes of it, and a round that runs
# past the end of its stretch.
_SPARE_TOKENS = 96


class BlsSource(TokenSource):
    """Runs each request's loop on the event loop. The engines do their own batching."""

    def __init__(self, loop: SpeculativeLoop, slots: SharedSlots, target: BlsEngine, bls: Bls) -> None:
        self._bls = bls
        self._loop = loop
        self._target = target
        self._slots = slots

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        if request.options.penalized and request.options.draft_tokens is None:
            # Only one token of each call can be kept (see `BlsSession`), so drafts would gain nothing.
            request = replace(request, options=replace(request.options, draft_tokens=0))
        chunks = self._loop.generate(request)  # A bad request is refused here, before it waits for a slot.
        check_bias(request, self._target.details, self._target.takes_bias)
        length, end = len(request.prompt), stretch_end(request, len(request.prompt))
        with self._slots.claim() as claim:
            async with aclosing(chunks):
                # A probe is one token. Waiting behind the other instances' requests would fail a healthy server.
                if not request.is_probe:
                    await self._slots.reserve(claim, end + _SPARE_TOKENS)
                async for chunk in chunks:
                    yield chunk
                    if (length := length + len(chunk.tokens)) >= end and not chunk.finish_reason:
                        end = stretch_end(request, length)
                        await self._slots.reserve(claim, end + _SPARE_TOKENS)

    def close(self) -> None:
        self._slots.close()
        self._bls.close()


def load_source(serving: Serving) -> BlsSource:
    manifest, bls = serving.manifest, Bls(serving.triton, serving.manifest.slots)

    def connect(entry: EngineEntry, timeout: float, cooldown: float) -> BlsEngine:
        assert entry.tensorrt
        # Only the target streams, and a call to a model that is not decoupled costs less.
        name, is_target = entry.tensorrt.triton_model, entry is manifest.target
        model = EngineModel(name, is_target, bls, _streamer(name) if is_target else None, timeout, cooldown)
        return BlsEngine(entry, model, manifest.instances)

    # After the draft has timed out once, other requests skip it for a while instead of each waiting for it.
    draft = connect(manifest.draft, manifest.draft_timeout, manifest.engine_timeout) if manifest.draft else None
    target = connect(manifest.target, manifest.engine_timeout, cooldown=0)
    loop = SpeculativeLoop.for_repository(manifest, target, draft, serving.on_fallback, serving.bridge)
    return BlsSource(loop, _slots(serving), target, bls)


def _streamer(name: str) -> "Streamer | None":
    if not (port := OwnPort.from_environment()):
        return None
    try:
        from .streaming import Streamer
    except ImportError as error:
        log.warning("Plain decoding will come in bursts (%s). Install specserve in Triton's own Python.", error)
        return None
    return Streamer(port, name)


def _slots(serving: Serving) -> SharedSlots:
    """A Triton that was started by hand gives its instances no folder, so each keeps to its share."""
    manifest = serving.manifest
    total = manifest.max_batch_size if serving.shared else manifest.fair_share
    sizes = [(entry.settings_as(TensorRtSettings).kv_tokens, entry.max_seq_len) for entry in manifest.engines]
    pools = [Pool(-(-tokens * total // manifest.max_batch_size), longest) for tokens, longest in sizes if tokens]
    return SharedSlots(total, manifest.slots, pools, serving.shared, serving.on_waiting)
