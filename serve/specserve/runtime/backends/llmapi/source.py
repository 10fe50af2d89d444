"""TensorRT-LLM's `LLM` as a token source."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from tensorrt_llm import LLM

from ...api.errors import ServerError
from ...api.manifest import Manifest
from ...api.results import DraftSource, FinishReason, Round
from ...api.tokens import TokenChunk, TokenRequest
from .arguments import check_options, llm_arguments, samples_with_bias, sampling_params

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 4


class LlmApiSource:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        arguments = llm_arguments(root, manifest)
        self._biased = samples_with_bias(arguments)
        self._llm = LLM(**arguments)
        self._manifest = manifest
        self._draft_length = manifest.info(chat=False).max_draft_tokens or 0
        self._draft_source: DraftSource = "model" if manifest.draft else "lookup"
        self._slots = asyncio.Semaphore(manifest.slots)
        self._last_heard = 0.0

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        request.check_vocabulary(self._manifest.target.vocab_size)
        check_options(request.options, self._draft_length, self._biased)
        async with self._slots:
            # `streaming` must go by keyword: the third position is another argument's.
            result = self._llm.generate_async(
                list(request.prompt), sampling_params=sampling_params(request), streaming=True
            )
            try:
                steps, seen, chunk = aiter(result), 0, TokenChunk([])
                while not chunk.finish_reason:
                    # This is the same object each time, with more tokens.
                    output = (await self._next(steps)).outputs[0]
                    new = list(output.token_ids[seen : request.max_tokens])
                    chunk = self._chunk(request, new, seen, output.finish_reason)
                    seen += len(new)
                    if new or chunk.finish_reason:
                        yield chunk
            finally:
                if not result.finished:
                    result.abort()

    def close(self) -> None:
        # shutdown never returns if a worker has died.
        stopping = threading.Thread(target=self._llm.shutdown, daemon=True)
        stopping.start()
        stopping.join(_SHUTDOWN_SECONDS)

    async def _next(self, steps: Any) -> Any:
        """A dead worker sends no error, so it is a failure if no request at all has had an answer for the timeout."""
        step, timeout = asyncio.ensure_future(anext(steps, None)), self._manifest.engine_timeout
        try:
            while not (await asyncio.wait([step], timeout=timeout))[0]:
                if time.monotonic() - self._last_heard >= timeout:
                    raise ServerError(f"TensorRT-LLM gave no answer in {timeout:g} s.")
        finally:
            step.cancel()
        if step.exception() or step.result() is None:
            log.error("TensorRT-LLM failed: %s", step.exception() or "its stream ended early")
            raise ServerError("TensorRT-LLM failed. See the server's log.")
        self._last_heard = time.monotonic()
        return step.result()

    def _chunk(self, request: TokenRequest, new: list[int], seen: int, their_reason: str | None) -> TokenChunk:
        end = next((i for i, token in enumerate(new) if token in request.end_ids), None)
        reason: FinishReason | None = None
        if end is not None:
            reason = "stop"
        elif seen + len(new) == request.max_tokens or their_reason == "length":
            reason = "length"
        elif their_reason == "stop":
            reason = "stop"
        elif their_reason:
            raise ServerError(f"TensorRT-LLM ended the request early, as {their_reason}.")
        # Each response after the first is one step. 1.2 leaves its own counts at zero, so assume a full draft.
        checked = None
        if self._draft_length and seen and new:
            accepted = min(len(new) - 1, self._draft_length, len(new) if end is None else end + 1)
            checked = Round(self._draft_source, self._draft_length, accepted)
        return TokenChunk(new[:end], reason, checked)
