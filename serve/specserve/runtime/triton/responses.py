"""Turns the chunks of one choice into Triton's responses."""

import time
from typing import Any

import numpy as np

from ..api.large_work import by_size
from ..api.results import Chunk
from ..api.wire import INDEX_OUTPUTS, Tensors, WireRequest, chunk_bytes, write_chunk

# Triton buffers the responses that a client has not read, and each takes far more memory than its text.
# So after this many responses to a request, a choice's rounds are merged into one for each interval of seconds.
_FREE_RESPONSES, _LATER_INTERVAL = 2048, 0.1


class Responder:
    def __init__(self, triton: Any, sender: Any, request: WireRequest, wanted: set[str], choice: int = 0) -> None:
        """`choice` counts through the choices of all of the request's prompts."""
        self._triton, self._sender, self._request, self._wanted = triton, sender, request, wanted
        self._indexes = {
            name: np.array([[index]], np.int32)
            for name, index in zip(INDEX_OUTPUTS, divmod(choice, request.num_choices), strict=True)
            # A single choice has these only if its caller asks for them. When a caller names no outputs, Triton
            # lists them all. We never send context_logits, so a list that includes it is taken to be that case.
            if request.total_choices > 1 or "context_logits" not in wanted
        }
        self._held: list[Chunk] = []
        self._free = _FREE_RESPONSES // request.total_choices
        self._sent_at = self._total_logprob = 0.0

    def add(self, chunk: Chunk) -> None:
        self._held.append(chunk)

    async def send_if_due(self) -> None:
        """A choice's last chunk is left for the caller, who knows whether it ends the request too."""
        due = self._free > 0 or time.monotonic() - self._sent_at >= _LATER_INTERVAL
        if self._request.stream and due and not self._held[-1].finish_reason:
            self._sender.send(await self.large_response())
            self._free, self._sent_at = self._free - 1, time.monotonic()

    def response(self) -> Any:
        """Merge the chunks that have not been sent into one response."""
        return self._as_response(self._outputs())

    async def large_response(self) -> Any:
        """The same, but written off the event loop if it is large."""
        return self._as_response(await by_size(sum(map(chunk_bytes, self._held)), self._outputs))

    def _outputs(self) -> Tensors:
        held, self._held = self._held, []
        chunk = Chunk.joined(held) if len(held) > 1 or not self._request.stream else held[0]
        outputs = write_chunk(chunk, self._request) | self._indexes
        if self._request.upstream_logprobs:
            self._total_logprob += outputs["output_log_probs"].sum()
            outputs["cum_log_probs"] = np.array([[self._total_logprob]], np.float32)
        return outputs

    def _as_response(self, outputs: Tensors) -> Any:
        # Triton would drop unwanted outputs itself, but without the GIL, which corrupts Python's heap.
        tensors = [self._triton.Tensor(name, value) for name, value in outputs.items() if name in self._wanted]
        return self._triton.InferenceResponse(output_tensors=tensors)
