"""The public Triton model: serves each request as a task, and always answers it."""

import asyncio
import json
import logging
from contextlib import aclosing
from pathlib import Path
from typing import Any

from .assemble import load_generator
from .errors import ServerError, SpecserveError
from .manifest import Manifest
from .results import Chunk, Reply
from .wire import WireRequest, read_request, write_chunk

log = logging.getLogger(__name__)

_CANCEL_POLL_SECONDS = 0.2


class PublicModel:
    def __init__(self, triton: Any, root: Path) -> None:
        """`triton` is the `triton_python_backend_utils` module, which exists only inside the server."""
        self._triton = triton
        logging.getLogger(__package__).addHandler(_TritonLog(triton.Logger))
        self._generator = load_generator(root, Manifest.read(root), triton)

    async def execute(self, requests: list[Any]) -> None:
        await asyncio.gather(*map(self._serve, requests))

    async def _serve(self, request: Any) -> None:
        sender = request.get_response_sender()
        answer = asyncio.create_task(self._answer(request, sender))
        # Cancellation is checked after every round. This covers the wait for a slot and a long prompt.
        while not (await asyncio.wait([answer], timeout=_CANCEL_POLL_SECONDS))[0]:
            if sender.is_cancelled():
                answer.cancel()
                break
        try:
            last = await answer
        except asyncio.CancelledError:
            last = self._error("CANCELLED", "The client cancelled the request.")
        except SpecserveError as error:
            last = self._error(error.code, str(error))
        except Exception:  # Triton would only log it, and the client would wait for ever
            log.exception("A request failed.")
            last = self._error(ServerError.code, "The server failed on this request. See its log.")
        # The flag rides on a response, since most gRPC clients never see one that comes alone.
        sender.send(last, flags=self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def _answer(self, triton_request: Any, sender: Any) -> Any:
        """Send every response but the last, and return that one."""
        tensors = {tensor.name(): tensor.as_numpy() for tensor in triton_request.inputs()}
        request = read_request(tensors, json.loads(triton_request.parameters() or "{}"))
        wanted = set(triton_request.requested_output_names())
        unsent: list[Chunk] = []
        async with aclosing(self._generator.generate(request.prompt, request.options, request.echo)) as chunks:
            async for chunk in chunks:
                if sender.is_cancelled():
                    raise asyncio.CancelledError
                if request.stream and not chunk.finish_reason:
                    sender.send(self._response(chunk, request, wanted))
                else:
                    unsent.append(chunk)
        return self._response(
            unsent[0] if request.stream else Chunk(**vars(Reply.from_chunks(unsent))), request, wanted
        )

    def _response(self, chunk: Chunk, request: WireRequest, wanted: set[str]) -> Any:
        # Triton would drop unwanted outputs itself, but without the GIL, which corrupts Python's heap.
        outputs = write_chunk(chunk, request)
        tensors = [self._triton.Tensor(name, value) for name, value in outputs.items() if name in wanted]
        return self._triton.InferenceResponse(output_tensors=tensors)

    def _error(self, code: str, message: str) -> Any:
        # A gRPC stream carries only an error's text, so the code goes there.
        return self._triton.InferenceResponse(error=self._triton.TritonError(f"{code}: {message}"))


class _TritonLog(logging.Handler):
    def __init__(self, logger: Any) -> None:
        super().__init__(logging.WARNING)
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        write = self._logger.log_error if record.levelno >= logging.ERROR else self._logger.log_warn
        write(self.format(record))
