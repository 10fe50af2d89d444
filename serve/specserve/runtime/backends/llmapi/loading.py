"""Loads a repository into TensorRT-LLM's `LLM`, and streams its tokens."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...api.errors import ServerError, SpecserveError, UnsupportedOption
from ...api.manifest import Manifest
from ...api.options import Options
from ...api.results import FinishReason, Round
from ...api.tokens import Logprobs, TokenChunk, TokenRequest, TokenSource
from ..record import Serving
from .arguments import check_logprobs, check_options, llm_arguments, sampling_params
from .guidance import GrammarCheck, Guidance
from .speculation import SpeculationSetup

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 4


def load_source(serving: Serving) -> "LlmApiSource":
    return LlmApiSource(serving.root, serving.manifest)


class LlmApiSource(TokenSource):
    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._speculation = SpeculationSetup(root, manifest)
        arguments = llm_arguments(root, manifest, self._speculation)
        self._guidance = Guidance(root, manifest)
        self._llm = self._guidance.load(arguments)
        self._manifest = manifest
        self._slots = asyncio.Semaphore(manifest.slots)
        self._running = 0
        self._last_heard = 0.0

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        request.check_vocabulary(self._manifest.target.vocab_size)
        speculation = self._speculation
        check_options(request.options, speculation.length, speculation.sampling_fault, bool(speculation.schedule))
        check_logprobs(request, speculation)
        grammar = await asyncio.to_thread(self._guidance.check_for, request) if request.constraint else None
        async with self._slots:
            result = self._submit(request, grammar.lark if grammar else None)
            self._running += 1
            try:
                steps, seen, counted, chunk = aiter(result), 0, 0, TokenChunk([])
                while not chunk.finish_reason:
                    # This is the same object each time, with more tokens.
                    output = (await self._next(steps, request)).outputs[0]
                    new = list(output.token_ids[seen : request.max_tokens])
                    drafted = self._drafted(result, counted)
                    counted += drafted
                    chunk = self._chunk(request, new, seen, drafted, output.finish_reason, grammar)
                    if request.options.logprobs is not None:
                        chunk = _with_logprobs(chunk, output.logprobs[seen:], request.options)
                    if not seen:
                        chunk = replace(chunk, cached_tokens=getattr(result, "cached_tokens", None))
                    seen += len(new)
                    if new or chunk.finish_reason:
                        yield chunk
            finally:
                self._running -= 1
                if not result.finished:
                    result.abort()

    def close(self) -> None:
        # shutdown never returns if a worker has died.
        stopping = threading.Thread(target=self._llm.shutdown, daemon=True)
        stopping.start()
        stopping.join(_SHUTDOWN_SECONDS)
        self._guidance.close()

    def _submit(self, request: TokenRequest, lark: str | None) -> Any:
        try:
            # `streaming` must go by keyword: the third position is another argument's.
            return self._llm.generate_async(
                list(request.prompt),
                sampling_params=sampling_params(request, lark),
                streaming=True,
                cache_salt=request.options.cache_salt,
            )
        except Exception as error:
            raise _failure(request, error) from error

    async def _next(self, steps: Any, request: TokenRequest) -> Any:
        """A dead worker sends no error, so this fails if no request at all has had an answer within the timeout."""
        step, timeout = asyncio.ensure_future(anext(steps, None)), self._manifest.engine_timeout
        try:
            while not (await asyncio.wait([step], timeout=timeout))[0]:
                if time.monotonic() - self._last_heard >= timeout:
                    raise ServerError(f"TensorRT-LLM gave no answer in {timeout:g} s.")
        finally:
            step.cancel()
        if step.exception() or step.result() is None:
            raise _failure(request, step.exception() or "its stream ended early")
        self._last_heard = time.monotonic()
        return step.result()

    def _drafted(self, result: Any, counted: int) -> int:
        """How many tokens the last step drafted. Where a release keeps no totals, assume all that the load allowed."""
        if not hasattr(result, "spec_dec_totals"):
            return self._speculation.length_for(self._running)
        _, total = result.spec_dec_totals or (0, 0)
        return int(total) - counted

    def _chunk(
        self,
        request: TokenRequest,
        new: list[int],
        seen: int,
        drafted: int,
        their_reason: str | None,
        grammar: GrammarCheck | None,
    ) -> TokenChunk:
        end = next((i for i, token in enumerate(new) if token in request.end_ids), None)
        reason: FinishReason | None = None
        is_complete = grammar and grammar.follow(new[:end], [] if end is None else [new[end]])
        if is_complete or end is not None:
            reason = "stop"
        elif seen + len(new) == request.max_tokens or their_reason == "length":
            reason = "length"
        elif their_reason == "stop":
            reason = "stop"
        elif their_reason:
            raise ServerError(f"TensorRT-LLM ended the request early, as {their_reason}.")
        checked = None
        if seen and new:  # Each response after the first is one step.
            accepted = min(len(new) - 1, self._speculation.length, len(new) if end is None else end + 1)
            checked = Round(self._speculation.source, max(drafted, accepted), accepted) if drafted or accepted else None
        return TokenChunk(new[:end], reason, checked)


def _with_logprobs(chunk: TokenChunk, entries: Sequence[Any], options: Options) -> TokenChunk:
    if len(entries) < len(chunk.tokens):
        raise ServerError("TensorRT-LLM gave fewer log probabilities than tokens. Leave logprobs out.")
    pairs = zip(chunk.tokens, entries, strict=False)
    return replace(chunk, logprobs=[_read_logprobs(*pair, options.logprobs or 0, options.greedy) for pair in pairs])


def _read_logprobs(token: int, entries: Mapping[int, Any], alternatives: int, greedy: bool) -> Logprobs:
    """`entries` has the likeliest tokens, and from release 1.3 on also the chosen token."""
    ranked = sorted(((each, float(entry.logprob)) for each, entry in entries.items()), key=lambda p: (-p[1], p[0]))
    if token in entries:
        return [(token, float(entries[token].logprob)), *ranked[:alternatives]]
    if greedy and ranked:  # It tied with the best, and the two searches broke the tie differently.
        return [(token, ranked[0][1]), *ranked[:alternatives]]
    raise ServerError(f"TensorRT-LLM gave no log probability for token {token}. Leave logprobs out.")


def _failure(request: TokenRequest, cause: object) -> SpecserveError:
    """Upstream's message may hold the server's paths, so it goes only to the log."""
    log.error("TensorRT-LLM failed: %s", cause)
    if request.constraint and "Guided decoding error" in str(cause):
        param = request.constraint.param
        return UnsupportedOption(
            f"TensorRT-LLM could not follow the grammar of {param}. Simplify it, or see the server's log.", param=param
        )
    if request.options.min_p and "min_p" in str(cause):
        return UnsupportedOption(
            f"min_p is {request.options.min_p:g}, which the llmapi backend cannot honour while this TensorRT-LLM "
            "speculates. Leave it out, or use a later release.",
            param="min_p",
        )
    return ServerError("TensorRT-LLM failed. See the server's log.")
