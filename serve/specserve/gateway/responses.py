"""Chunks of answers, as the objects and events of OpenAI's two completion routes."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator

from ..runtime.api.results import Chunk
from ..runtime.api.wire import chunk_bytes
from .choices import ChatChoice, TextChoice
from .encoding import encoded
from .errors import ApiError
from .fields import Json as Json
from .requests import Completion
from .usage import Tally


def event(data: Json, size: int = 0) -> bytes:
    return b"data: %b\n\n" % encoded(data, size)


class ApiResponse:
    """All the choices of one request, as they grow."""

    def __init__(self, request: Completion, model: str) -> None:
        self._request = request
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = [(ChatChoice if request.chat else TextChoice)(request, each) for each in request.choices]
        self._unsent: dict[int, list[Chunk]] = {}
        self._tally = Tally()
        self._sizes: Counter[int] = Counter({index: len(each.lead) for index, each in enumerate(request.choices)})

    @property
    def backlog(self) -> int:
        """About how many bytes are yet to be written."""
        return self._sizes.total()

    def add(self, index: int, chunk: Chunk) -> None:
        self._unsent.setdefault(index, []).append(chunk)
        self._sizes[index] += chunk_bytes(chunk)
        self._tally.add(index // self._request.n, chunk)

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._choices[index].whole(Chunk.joined(chunks))}
            for index, chunks in sorted(self._unsent.items())
        ]
        kind = "chat.completion" if self._request.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._tally.for_completions()}

    def events(self, index: int) -> Iterator[bytes]:
        """For what was added to this choice since the last call."""
        size = self._sizes.pop(index, 0)
        for chunk in self._unsent.pop(index, []):
            for part in self._choices[index].parts(chunk):
                yield self._event([{"index": index, **part}], size)

    def last_events(self) -> Iterator[bytes]:
        if self._request.final_usage:
            yield self._event([])
        yield b"data: [DONE]\n\n"

    def failure_events(self, error: ApiError) -> Iterator[bytes]:
        yield event(error.body)

    def _event(self, choices: list[Json], size: int = 0) -> bytes:
        data = {
            **self._head,
            "object": "chat.completion.chunk" if self._request.chat else "text_completion",
            "choices": choices,
        }
        if self._request.final_usage:
            data["usage"] = self._tally.for_completions() if self._request.running_usage or not choices else None
        return event(data, size)
