"""The public Triton model: serves each request as a task, and always answers it."""

import asyncio
import gc
import logging
from pathlib import Path
from typing import Any

from ..api.errors import ServerError, SpecserveError, drop_tracebacks, write_error
from ..api.manifest import Manifest
from ..api.tensor_cache import TensorCache
from ..api.wire import LOG_PREFIX
from ..backends.loading import load_generator
from .admission import Gate
from .call import Call, Instance
from .metrics import CacheSampler, Metrics
from .stops import Stops

log = logging.getLogger(__name__)


class PublicModel:
    def __init__(self, triton: Any, root: Path, instance: str = "0") -> None:
        """`triton` is the `triton_python_backend_utils` module, which exists only inside the server."""
        self._triton = triton
        logging.getLogger(__name__.rsplit(".", 2)[0]).addHandler(_TritonLog(triton.Logger))  # for the whole runtime
        manifest = Manifest.read(root)
        metrics = Metrics(triton, manifest.name, instance)
        gate = Gate(manifest.fair_share, -(-manifest.max_queue // manifest.instances), metrics.set_load)
        caches = CacheSampler(metrics.set_cache)
        generator = load_generator(
            root, manifest, triton, metrics.count_fallback, caches.add, gate.control, gate.set_waiting
        )
        generator.grammars.warm_up()
        generator.tokenizer.warm_up()
        self._instance = Instance(
            triton, TensorCache(triton), generator, gate, metrics, caches, Stops(), manifest.sampling_defaults
        )
        gc.freeze()  # Otherwise each full collection would walk all of the libraries' objects, and stall every request.

    async def execute(self, requests: list[Any]) -> None:
        await asyncio.gather(*map(self._serve, requests))
        await asyncio.sleep(0.05)  # Triton leaks a call that returns before Triton has registered it.

    def close(self) -> None:
        self._instance.tensors.clear()
        self._instance.stops.close()
        self._instance.caches.close()
        self._instance.generator.close()

    async def _serve(self, request: Any) -> None:
        sender = request.get_response_sender()
        call, outcome = Call(self._instance, request, sender), ""
        try:
            last = await call.run()
        except Exception as caught:  # Triton would only log it, and the client would wait forever.
            error = _safe_to_send(caught)
            last = self._triton.InferenceResponse(error=self._triton.TritonError(write_error(error)))
            outcome = error.code.lower()
            drop_tracebacks(caught)
        try:
            if outcome:
                call.record_failure(outcome)
        finally:
            # The final flag is sent with a response, because most gRPC clients never see a flag on its own.
            sender.send(last, flags=self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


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
