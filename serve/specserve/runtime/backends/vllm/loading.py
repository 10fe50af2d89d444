"""Loads a repository into vLLM's process, and streams its tokens."""

import asyncio
import hashlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...api.errors import ServerError, SpecserveError, UnsupportedOption
from ...api.manifest import Manifest
from ...api.results import DraftSource
from ...api.tokens import TokenChunk, TokenRequest, TokenSource
from ...engine.blocks import CacheUsage
from ..delegation import Answer, check_draft_tokens, ranked_logprobs
from ..guidance import Guidance
from ..hosting import FAILURE_FILE, Node
from ..record import Serving
from . import VllmSettings
from .arguments import engine_arguments
from .process import EngineProcess
from .sampling import vllm_request

if TYPE_CHECKING:
    from .host import Output

log = logging.getLogger(__name__)

_ENGINE = "vLLM"
_WATCH_SECONDS = 0.5
_BEHIND_STEPS = 3
_LAST_WORDS_SECONDS = 1  # Running requests get this long to tell their callers, before `serve` ends.


def load_source(serving: Serving) -> "VllmSource":
    return VllmSource(serving)


@contextmanager
def follow(root: Path, manifest: Manifest, node: Node, environment: Mapping[str, str]) -> Iterator[Callable[[], bool]]:
    """Run this machine's part of the target. The block gets a function that says if it has loaded, or raises."""
    has_loaded = False

    def check() -> bool:
        nonlocal has_loaded
        if process.has_message():
            process.wait_until_loaded()  # Any message after the first says why it has ended.
            has_loaded = True
        return has_loaded

    with (
        closing(Guidance(root, manifest, _ENGINE)) as guidance,
        closing(EngineProcess(_setup(root, manifest, guidance, node), environment)) as process,
    ):
        yield check


def _setup(root: Path, manifest: Manifest, guidance: Guidance, node: Node | None) -> dict[str, Any]:
    if manifest.nodes > 1 and not node:
        raise SpecserveError(
            f"This repository is for {manifest.nodes} nodes. Start it with `specserve serve --leader`."
        )
    build = hashlib.sha256(json.dumps(manifest.to_json(), sort_keys=True).encode()).hexdigest()[:12]
    tokenizer = {"tokenizer": guidance.folder} if guidance.folder else {}
    return {
        "arguments": engine_arguments(root, manifest) | tokenizer,
        "adapters": {name: str((root / entry.path).absolute()) for name, entry in manifest.adapters.items()},
        "memory_gib": manifest.target.settings_as(VllmSettings).memory_gib,
        "node": node and {**asdict(node), "count": manifest.nodes, "build": build},
    }


class VllmSource(TokenSource):
    def __init__(self, serving: Serving) -> None:
        self._manifest = manifest = serving.manifest
        self._guidance = Guidance(serving.root, manifest, _ENGINE)
        setup = _setup(serving.root, manifest, self._guidance, Node.from_environment())
        speculation = setup["arguments"].get("speculative_config", {})
        self._length = speculation.get("num_speculative_tokens", 0)
        self._backs_off = "num_speculative_tokens_per_batch_size" in speculation
        self._source: DraftSource = "model" if manifest.draft or manifest.head else "lookup"
        self._numbers = itertools.count()
        self._streams: dict[int, asyncio.Queue[Output | ServerError]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._usage, self._busy_since, self._is_closed = 0.0, 0.0, False
        self._has_stopped = False
        self._process = EngineProcess(setup, os.environ)
        try:
            capacity = self._process.wait_until_loaded()
        except SpecserveError as error:
            self.close()
            _tell_launcher(serving.shared, str(error))
            raise
        serving.on_cache("target", lambda: CacheUsage(round(self._usage * capacity), 0, capacity))
        threading.Thread(target=self._report_death, args=(serving.shared,), daemon=True).start()

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        request.check_vocabulary(self._manifest.target.vocab_size)
        check_draft_tokens(request.options, self._manifest.backend, self._length, self._backs_off)
        message = vllm_request(request)
        grammar = await asyncio.to_thread(self._guidance.check_for, request) if request.constraint else None
        answer, number = Answer(request, grammar, self._source, _ENGINE), next(self._numbers)
        stream, their_reason = self._open(number), None
        try:
            self._process.send((number, message | {"grammar": grammar and grammar.lark}))
            while True:
                if isinstance(output := await stream.get(), ServerError):
                    raise output
                _, tokens, their_reason, drafted, accepted, more = output
                if more and (refusal := more.get("refusal")):
                    raise UnsupportedOption(f"vLLM refused the request: {refusal[0]}", param=refusal[1])
                chunk = answer.add(tokens if request.max_tokens else [], their_reason, drafted, accepted)
                if more and (scores := _add_details(chunk, more, request)):
                    yield scores
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            del self._streams[number]
            if not their_reason:
                self._process.send((number, None))

    def close(self) -> None:
        self._is_closed = True
        self._process.close()
        self._guidance.close()

    def _open(self, number: int) -> "asyncio.Queue[Output | ServerError]":
        if self._loop is None:  # Triton's event loop does not exist yet while the model loads.
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._process.connection, self._receive)
            self._watch()
        if self._has_stopped:
            raise _stopped()
        if not self._streams:
            self._busy_since = time.monotonic()
        return self._streams.setdefault(number, asyncio.Queue())

    def _receive(self) -> None:
        """Take all the steps that have come, so that vLLM never waits for us."""
        steps = 0
        while (message := self._process.receive()) is not None:
            (self._usage, outputs), self.last_pass_at = message, time.monotonic()
            for output in outputs:
                if (stream := self._streams.get(output[0])) is not None:  # Otherwise its abort is on the way.
                    stream.put_nowait(output)
            steps += bool(outputs)
            self.is_behind = steps >= _BEHIND_STEPS
            if not self._process.has_message():
                return
        asyncio.get_running_loop().remove_reader(self._process.connection)
        self._has_stopped = True
        self._fail_all(_stopped)

    def _watch(self) -> None:
        """One timer serves all requests. It fails them if vLLM has not finished any step within the timeout."""
        timeout = self._manifest.engine_timeout
        if time.monotonic() - max(self.last_pass_at, self._busy_since) >= timeout:
            self._fail_all(lambda: ServerError(f"vLLM gave no answer in {timeout:g} s."))
        if not self._is_closed:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def _fail_all(self, error: Callable[[], ServerError]) -> None:
        for stream in self._streams.values():
            stream.put_nowait(error())

    def _report_death(self, shared: Path | None) -> None:
        self._process.wait()
        time.sleep(_LAST_WORDS_SECONDS)
        if self._is_closed:
            return
        if self._loop is None:  # No request has come, so nothing has read its last message.
            self._process.receive()
        log.error(reason := self._process.failure())
        _tell_launcher(shared, reason)


def _tell_launcher(shared: Path | None, reason: str) -> None:
    if shared:
        (shared / FAILURE_FILE).write_text(reason, encoding="utf-8")


def _stopped() -> ServerError:
    return ServerError("vLLM has stopped. See the server's log.")


def _add_details(chunk: TokenChunk, more: Mapping[str, Any], request: TokenRequest) -> TokenChunk | None:
    """Return the chunk that must come first, with the prompt's log probabilities, if there is one."""
    options, chunk.cached_tokens = request.options, more["cached_tokens"]
    if options.logprobs is not None:
        pairs = zip(chunk.tokens, more["logprobs"], strict=False)  # The end token has an entry too.
        chunk.logprobs = [ranked_logprobs(*pair, options.logprobs) for pair in pairs]
    if not more["prompt_logprobs"]:
        return None
    pairs = zip(request.prompt[1:], more["prompt_logprobs"], strict=True)
    return TokenChunk([], prompt_logprobs=[ranked_logprobs(*pair, options.prompt_logprobs or 0) for pair in pairs])
