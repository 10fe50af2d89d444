"""The chunks of an answer, as a response object and as the events that build it."""

import secrets
import time
from collections.abc import Iterator
from typing import TypeVar

from ...runtime.api.results import Chunk, ToolCall
from ...runtime.api.wire import chunk_bytes
from ..encoding import encoded
from ..errors import ApiError
from ..fields import Json
from ..logprobs import TextTokens, entries
from ..requests import Completion
from ..responses import event
from ..usage import Tally
from .output import Call, Event, Item, Message, Reasoning

_AnyItem = TypeVar("_AnyItem", bound=Item)
_STATELESS = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}


class ItemResponse:
    """One item is open at a time, and it is closed when the next one begins."""

    def __init__(self, request: Completion, model: str, repeated: Json) -> None:
        head = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        self._fields: Json = {**head, "model": model, **repeated, **_STATELESS, "status": "in_progress"}
        self._fields |= {"completed_at": None, "error": None, "incomplete_details": None, "usage": None}
        self._items: list[Item] = []
        self._calls: dict[int, Call] = {}
        self._tokens = TextTokens() if request.logprobs else None
        self._tally = Tally()
        self._sent = 0
        self._size, self._last_size = len(encoded(repeated)), 0  # of the whole response, and of its latest chunk
        self._unsent: list[Event] = [(kind, {"response": self.whole()}) for kind in ("created", "in_progress")]

    @property
    def backlog(self) -> int:
        """About how many bytes are yet to be written. Any event but a delta may repeat all that came before it."""
        has_only_deltas = self._unsent and all(kind.endswith(".delta") for kind, _ in self._unsent)
        return self._last_size if has_only_deltas else self._size

    def add(self, index: int, chunk: Chunk) -> None:
        self._last_size = chunk_bytes(chunk)
        self._size += self._last_size
        self._tally.add(index, chunk)
        if self._tokens:
            self._tokens.add(chunk.logprobs)
        # Text that shares a chunk with the rest of a call came after that call.
        begun = [call for call in chunk.tool_calls if call.index in self._calls]
        new = [call for call in chunk.tool_calls if call.index not in self._calls]
        self._add_calls(begun)
        if chunk.reasoning:
            item = self._open if isinstance(self._open, Reasoning) else self._begin(Reasoning(len(self._items)))
            self._unsent.append(item.extend(chunk.reasoning))
        if chunk.text:
            self._add_text(chunk.text)
        self._add_calls(new)
        if chunk.finish_reason:
            self._finish(is_cut=chunk.finish_reason == "length")

    def whole(self) -> Json:
        return self._fields | {"output": [item.to_json() for item in self._items]}

    def events(self, index: int) -> Iterator[bytes]:
        """For what was added since the last call."""
        unsent, self._unsent = self._unsent, []
        for kind, fields in unsent:
            yield self._event(f"response.{kind}", fields)

    def last_events(self) -> Iterator[bytes]:
        yield self._event(f"response.{self._fields['status']}", {"response": self.whole()})

    def failure_events(self, error: ApiError) -> Iterator[bytes]:
        # The openai package raises only for an event that has an `error` object.
        yield self._event("error", {"code": error.code, "message": str(error), "param": error.param, **error.body})
        self._fields |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield from self.last_events()

    @property
    def _open(self) -> Item | None:
        return self._items[-1] if self._items else None

    def _begin(self, item: _AnyItem) -> _AnyItem:
        if self._open:
            self._unsent += self._open.close("completed")
        self._items.append(item)
        self._unsent += item.open()
        return item

    def _add_text(self, text: str) -> None:
        before = self._open
        item = before if isinstance(before, Message) else self._begin(Message(len(self._items)))
        tokens = self._tokens.take(text, opens=item is not before) if self._tokens else []
        self._unsent.append(item.extend(text, entries(tokens)))

    def _add_calls(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if call.index not in self._calls:
                self._calls[call.index] = self._begin(Call(len(self._items), call))
            if call.arguments:
                self._unsent.append(self._calls[call.index].extend(call.arguments))

    def _finish(self, is_cut: bool) -> None:
        status = "incomplete" if is_cut else "completed"
        if not is_cut and all(isinstance(item, Reasoning) for item in self._items):
            self._begin(Message(len(self._items)))  # Agents ask again and again until they get a message or a call.
        if self._open:
            self._unsent += self._open.close(status)
        self._fields |= {"status": status, "usage": self._tally.for_responses()}
        if is_cut:
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._fields["completed_at"] = int(time.time())

    def _event(self, kind: str, fields: Json) -> bytes:
        number, self._sent = self._sent, self._sent + 1
        size = self._last_size if kind.endswith(".delta") else self._size
        return f"event: {kind}\n".encode() + event({"type": kind, "sequence_number": number, **fields}, size)
