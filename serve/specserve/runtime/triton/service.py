"""The public Triton model: serves each request as a task, and always answers it."""

import asyncio
import gc
import json
import logging
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ..api.errors import DeadlineExceeded, InvalidRequest, ServerError, SpecserveError
from ..api.manifest import Manifest
from ..api.results import Chunk, Speculation, Usage
from ..api.wire import DESCRIBE_ID, HEALTH_CHECK_ID, LOG_PREFIX, WireRequest, read_request
from ..api.wire_errors import write_error
from ..backends.loading import load_generator
from .admission import Gate
from .cache_watch import CacheWatch
from .metrics import Metrics, Tally
from .responses import Responder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class _Cancelled(SpecserveError):
    code = "CANCELLED"


class PublicModel:
    def __init__(self, triton: Any, root: Path, instance: str = "0") -> None:
        """`triton` is the `triton_python_backend_utils` module, which exists only inside the server."""
        self._triton = triton
        logging.getLogger(__name__.rsplit(".", 2)[0]).addHandler(_TritonLog(triton.Logger))  # for the whole runtime
        manifest = Manifest.read(root)
        self._metrics = Metrics(triton, manifest.name, instance)
        self._gate = Gate(manifest.slots, -(-manifest.max_queue // manifest.instances), self._metrics.set_load)
        self._caches = CacheWatch(self._metrics.set_cache)
        self._generator = load_generator(root, manifest, triton, self._metrics.count_fallback, self._caches.add)
        self._generator.grammars.warm_up()
        self._sampling_defaults = manifest.sampling_defaults
        self._last_token = 0.0
        gc.freeze()  # Otherwise each full collection would walk all of the libraries' objects, and stall every request.

    async def execute(self, requests: list[Any]) -> None:
        await asyncio.gather(*map(self._serve, requests))
        await asyncio.sleep(0.05)  # Triton leaks a call that returns before Triton has registered it.

    def close(self) -> None:
        self._caches.close()
        self._generator.close()

    async def _serve(self, request: Any) -> None:
        sender, tally = request.get_response_sender(), Tally()
        is_probe = False
        try:
            parameters = _parameters(request)
            # Triton 2.51's /generate passes the id as a parameter.
            ids = {request.request_id(), parameters.pop("id", None)}
            is_probe = not ids.isdisjoint((HEALTH_CHECK_ID, DESCRIBE_ID))
            if DESCRIBE_ID in ids:
                last = self._description(request, parameters, sender)
            else:
                with self._gate.probe() if is_probe else self._gate.request(), self._caches.request():
                    last = await self._watch(request, parameters, sender, tally, is_probe)
            outcome = tally.finish_reason
        except Exception as caught:  # Triton would only log it, and the client would wait for ever
            error = _safe_to_send(caught)
            last = self._triton.InferenceResponse(error=self._triton.TritonError(write_error(error)))
            outcome = error.code.lower()
        try:
            if outcome and not is_probe:  # Tokenizing has no outcome unless it fails.
                self._metrics.record(tally, outcome)
        finally:
            # The final flag is sent with a response, because most gRPC clients never see a flag on its own.
            sender.send(last, flags=self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _description(self, triton_request: Any, parameters: dict[str, object], sender: Any) -> Any:
        _, responder = self._read(triton_request, parameters, sender)
        responder.add(_without_tokens(json.dumps({"exact": self._generator.exact})))
        return responder.response()

    def _read(self, triton_request: Any, parameters: dict[str, object], sender: Any) -> tuple[WireRequest, Responder]:
        tensors = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
        request = read_request(tensors, parameters, self._sampling_defaults)
        return request, Responder(self._triton, sender, request, set(triton_request.requested_output_names()))

    async def _watch(
        self, triton_request: Any, parameters: dict[str, object], sender: Any, tally: Tally, is_probe: bool
    ) -> Any:
        """Send every response but the last, and return that one."""
        request, responder = self._read(triton_request, parameters, sender)
        if is_probe and request.options.max_tokens != 1:
            raise InvalidRequest(
                f"The id {HEALTH_CHECK_ID} is for health checks, which ask for one token. Use another."
            )
        answer = asyncio.create_task(self._answer(request, sender, tally, responder, is_probe))
        try:
            # `_answer` checks after every round. This covers the wait for a slot, and a long prefill.
            while not (await asyncio.wait([answer], timeout=_POLL_SECONDS))[0]:
                _check_wanted(request, sender, tally)
                # If another request has had a token since this health check arrived, the server is healthy.
                if is_probe and self._last_token > tally.arrived:
                    responder.add(_without_tokens(""))
                    return responder.response()
        finally:
            if answer.cancel():
                await asyncio.gather(answer, return_exceptions=True)
        answer.result()
        return responder.response()

    async def _answer(
        self, request: WireRequest, sender: Any, tally: Tally, responder: Responder, is_probe: bool
    ) -> None:
        if request.task != "generate":
            responder.add(await self._generator.run_task(request.task, request.prompt, request.options))
            return
        answer = self._generator.generate(request.prompt, request.options, request.echo, is_probe)
        async with aclosing(answer) as chunks:
            async for chunk in chunks:
                tally.add(chunk)
                self._last_token = tally.last
                _check_wanted(request, sender, tally)
                responder.add(chunk)


def _without_tokens(text: str) -> Chunk:
    return Chunk(text, [], "length", Usage(1, 0), Speculation(), 0, prompt_tokens=1)


def _parameters(request: Any) -> dict[str, object]:
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError as error:
        raise InvalidRequest("A parameter is not valid UTF-8. This model takes only its inputs.") from error


def _check_wanted(request: WireRequest, sender: Any, tally: Tally) -> None:
    if sender.is_cancelled():
        raise _Cancelled("The request was cancelled.")
    if request.timeout and time.monotonic() - tally.arrived > request.timeout:
        raise DeadlineExceeded(f"The request did not finish within timeout_seconds ({request.timeout:g}).")


def _safe_to_send(error: Exception) -> SpecserveError:
    """An error that is not one of ours could reveal a path or a traceback, so it is logged and replaced."""
    if isinstance(error, SpecserveError):
        return error
    log.error("A request failed.", exc_info=error)
    return ServerError("The server failed on this request. See its log.")


class _TritonLog(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__(logging.WARNING)
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        write = self._logger.log_error if record.levelno >= logging.ERROR else self._logger.log_warn
        write(LOG_PREFIX + self.format(record))
