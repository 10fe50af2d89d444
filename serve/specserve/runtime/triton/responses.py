"""Turns the chunks of one choice into Triton's responses."""

import time
from typing import Any

from ..api.outputs import INDEX_OUTPUTS, LOG_PROBS, MANY_LOGPROBS, TOTAL_LOG_PROB, count_logprobs, write_chunk
from ..api.results import Chunk
from ..api.tasks import offload
from ..api.tensor_cache import TensorCache
from ..api.wire import Tensors, WireRequest

# Triton buffers the responses that a client has not read, and each takes far more memory than its text.
# So after this many responses to a request, a choice's rounds are merged into one response for each interval.
# They are also merged while the engine is ahead of us, since sending takes most of our time.
_UNMERGED_RESPONSES, _MERGE_SECONDS = 2048, 0.1


class Responder:
    def __init__(
        self, triton: Any, tensors: TensorCache, sender: Any, request: WireRequest, wanted: set[str], choice: int = 0
    ) -> None:
        """`choice` is its number among the choices of all the request's prompts. `wanted` names the outputs."""
        self._triton, self._sender, self._request, self._wanted = triton, sender, request, wanted
        self._tensors = tensors
        self._indexes = {
            output.name: output.encoding.array(index)
            for output, index in zip(INDEX_OUTPUTS, divmod(choice, request.num_choices), strict=True)
            # A single choice has these only if its caller asks for them. When a caller names no outputs, Triton
            # lists them all. We never send context_logits, so a list that includes it is taken to be that case.
            if request.total_choices > 1 or "context_logits" not in wanted
        }
        self._has_logprobs = (request.options.logprobs, request.options.prompt_logprobs) != (None, None)
        self._held: list[Chunk] = []
        self._unmerged_left = _UNMERGED_RESPONSES // request.total_choices
        self._sent_at = self._total_logprob = 0.0

    def add(self, chunk: Chunk) -> None:
        self._held.append(chunk)

    async def send_if_due(self, is_behind: bool = False) -> None:
        """A choice's last chunk is left for the caller, who knows whether it ends the request too."""
        due = (self._unmerged_left > 0 and not is_behind) or time.monotonic() - self._sent_at >= _MERGE_SECONDS
        if self._request.stream and due and not self._held[-1].finish_reason:
            self._sender.send(await self.response())
            self._unmerged_left, self._sent_at = self._unmerged_left - 1, time.monotonic()

    async def response(self) -> Any:
        """Merge the chunks that have not been sent into one response."""
        outputs = await offload(self._outputs, self._has_logprobs and count_logprobs(*self._held) > MANY_LOGPROBS)
        # Triton would drop unwanted outputs itself, but without the GIL, which corrupts Python's heap.
        tensors = self._tensors.convert({name: value for name, value in outputs.items() if name in self._wanted})
        self._tensors.forget_recent()
        return self._triton.InferenceResponse(output_tensors=tensors)

    def _outputs(self) -> Tensors:
        held, self._held = self._held, []
        chunk = Chunk.joined(held) if len(held) > 1 or not self._request.stream else held[0]
        outputs = write_chunk(chunk, self._request.flags) | self._indexes
        if "return_log_probs" in self._request.flags:
            outputs[LOG_PROBS.name] = logprobs = LOG_PROBS.encoding.array([each.logprob for each in chunk.logprobs])
            self._total_logprob += logprobs.sum()
            outputs[TOTAL_LOG_PROB.name] = TOTAL_LOG_PROB.encoding.array(self._total_logprob)
        return outputs
