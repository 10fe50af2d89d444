"""Loads a repository into TensorRT-LLM's `LLM`, and streams its tokens."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorrt_llm import LLM

from ...api.errors import ServerError, SpecserveError, UnsupportedOption
from ...api.manifest import Manifest
from ...api.options import Options
from ...api.tokens import Logprobs, TokenChunk, TokenRequest, TokenSource
from ..delegation import Answer, ranked_logprobs
from ..guidance import Guidance
from ..record import Serving
from .arguments import check_logprobs, check_options, llm_arguments, sampling_params
from .speculation import SpeculationSetup

log = logging.getLogger(__name__)

_ENGINE = "TensorRT-LLM"
_SHUTDOWN_SECONDS = 4


def load_source(serving: Serving) -> "LlmApiSource":
    return LlmApiSource(serving.root, serving.manifest)


def load_llm(arguments: dict[str, Any], guidance: Guidance) -> Any:
    """Make the LLM, with guided decoding unless its release, its model or its way of speculating has none."""
    if guidance.folder:
        guided = {"tokenizer": guidance.folder, "guided_decoding_backend": "llguidance", "skip_tokenizer_init": False}
        try:
            return LLM(**arguments | guided)
        except Exception as error:
            # A worker's error comes as the cause of a general one.
            if not any(word in f"{error} {error.__cause__}".lower() for word in ("guided", "llguid", "tokenizer")):
                raise
            guidance.give_up(error.__cause__ or error)
    return LLM(**arguments)


class LlmApiSource(TokenSource):
    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._speculation = SpeculationSetup(root, manifest)
        arguments = llm_arguments(root, manifest, self._speculation)
        self._guidance = Guidance(root, manifest, _ENGINE)
        self._llm = load_llm(arguments, self._guidance)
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
                steps, counted, chunk = aiter(result), 0, TokenChunk([])
                answer = Answer(request, grammar, speculation.source, _ENGINE)
                while not chunk.finish_reason:
                    # This is the same object each time, with more tokens.
                    output = (await self._next(steps, request)).outputs[0]
                    new = list(output.token_ids[(seen := answer.length) : request.max_tokens])
                    drafted = self._drafted(result, counted)
                    counted += drafted
                    # Each response after the first is one step.
                    counts = (drafted, min(len(new) - 1, speculation.length)) if seen and new else (0, 0)
                    chunk = answer.add(new, output.finish_reason, *counts)
                    if request.options.logprobs is not None:
                        chunk = _with_logprobs(chunk, output.logprobs[seen:], request.options)
                    if not seen:
                        chunk = replace(chunk, cached_tokens=getattr(result, "cached_tokens", None))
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


def _with_logprobs(chunk: TokenChunk, entries: Sequence[Any], options: Options) -> TokenChunk:
    if len(entries) < len(chunk.tokens):
        raise ServerError("TensorRT-LLM gave fewer log probabilities than tokens. Leave logprobs out.")
    pairs = zip(chunk.tokens, entries, strict=False)
    return replace(chunk, logprobs=[_read_logprobs(*pair, options) for pair in pairs])


def _read_logprobs(token: int, entries: Mapping[int, Any], options: Options) -> Logprobs:
    """`entries` has the likeliest tokens, and from release 1.3 on also the chosen token."""
    values = {each: float(entry.logprob) for each, entry in entries.items()}
    if token not in values and not (options.greedy and values):
        raise ServerError(f"TensorRT-LLM gave no log probability for token {token}. Leave logprobs out.")
    return ranked_logprobs(token, values, options.logprobs or 0)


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
