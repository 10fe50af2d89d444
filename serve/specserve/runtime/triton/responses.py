"""Sends one request's chunks to Triton."""

import time
from typing import Any

import numpy as np

from ..api.results import Chunk
from ..api.wire import INDEX_OUTPUTS, WireRequest, write_chunk

# Triton buffers the responses that a client has not read, and each takes far more memory than its text.
# So after this many responses, rounds are merged into one response for each interval of seconds.
_FREE_RESPONSES, _LATER_INTERVAL = 2048, 0.1


class Responder:
    def __init__(self, triton: Any, sender: Any, request: WireRequest, wanted: set[str]) -> None:
        self._triton, self._sender, self._request, self._wanted = triton, sender, request, wanted
        # The index outputs go only to a caller that asks for them. When a caller names no outputs, Triton lists
        # them all. We never send context_logits, so a list that includes it is taken to be that case.
        self._indexes = {} if "context_logits" in wanted else INDEX_OUTPUTS
        self._held: list[Chunk] = []
        self._sent = 0
        self._sent_at = self._total_logprob = 0.0

    def add(self, chunk: Chunk) -> None:
        self._held.append(chunk)
        due = self._sent < _FREE_RESPONSES or time.monotonic() - self._sent_at >= _LATER_INTERVAL
        if self._request.stream and due and not chunk.finish_reason:
            self._sender.send(self.response())
            self._sent, self._sent_at = self._sent + 1, time.monotonic()

    def response(self) -> Any:
        """Merge the chunks that have not been sent into one response."""
        held, self._held = self._held, []
        chunk = Chunk.joined(held) if len(held) > 1 or not self._request.stream else held[0]
        outputs = write_chunk(chunk, self._request) | self._indexes
        if self._request.upstream_logprobs:
            self._total_logprob += outputs["output_log_probs"].sum()
            outputs["cum_log_probs"] = np.array([[self._total_logprob]], np.float32)
        # Triton would drop unwanted outputs itself, but without the GIL, which corrupts Python's heap.
        tensors = [self._triton.Tensor(name, value) for name, value in outputs.items() if name in self._wanted]
        return self._triton.InferenceResponse(output_tensors=tensors)
