"""Writes chunks as the response object of /v1/responses, and as the events that build it."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ...runtime.api.results import Chunk, ToolCall
from ..errors import ApiError
from ..exchange import TokenCounts, event
from ..settings import Json
from .logprobs import TextTokens, entries

_Event = tuple[str, Json]  # an event's type and its fields
_AnyItem = TypeVar("_AnyItem", bound="_Item")
_STATELESS = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}


class _Item:
    """An output item, which gives the events that open, extend and close it."""

    prefix: str  # Its id starts with this.
    stem: str  # The types of its delta and done events start with this.

    def __init__(self, index: int) -> None:
        self.index, self.id, self.status = index, f"{self.prefix}_{secrets.token_hex(16)}", "in_progress"
        self._pieces: list[str] = []
        self._place: Json = {"item_id": self.id, "output_index": index}

    def to_json(self) -> Json:
        raise NotImplementedError

    def open(self) -> Iterator[_Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.to_json()}

    def extend(self, piece: str) -> _Event:
        self._pieces.append(piece)
        return f"{self.stem}.delta", {**self._place, "delta": piece}

    def close(self, status: str) -> Iterator[_Event]:
        self.status = status
        yield from self._last_events()
        yield "output_item.done", {"output_index": self.index, "item": self.to_json()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _last_events(self) -> Iterator[_Event]:
        raise NotImplementedError


class _Call(_Item):
    prefix, stem = "fc", "function_call_arguments"

    def __init__(self, index: int, call: ToolCall) -> None:
        super().__init__(index)
        self._call = call

    def to_json(self) -> Json:
        head = {"id": self.id, "type": "function_call", "status": self.status}
        return head | {"call_id": self._call.id, "name": self._call.name, "arguments": self._text}

    def _last_events(self) -> Iterator[_Event]:
        yield f"{self.stem}.done", {**self._place, "name": self._call.name, "arguments": self._text}


class _TextItem(_Item):
    """An item whose content is one text part. An event of its own adds that part after the item opens."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0
        self._has_part = False

    def open(self) -> Iterator[_Event]:
        yield from super().open()
        self._has_part = True
        yield "content_part.added", {**self._place, "part": self._part()}

    def _content(self) -> list[Json]:
        return [self._part()] if self._has_part else []

    def _part(self) -> Json:
        return {"type": self.stem, "text": self._text}

    def _last_events(self) -> Iterator[_Event]:
        part = self._part()
        yield f"{self.stem}.done", self._place | {name: part[name] for name in ("text", "logprobs") if name in part}
        yield "content_part.done", {**self._place, "part": part}


class _Reasoning(_TextItem):
    prefix, stem = "rs", "reasoning_text"

    def to_json(self) -> Json:
        return {"id": self.id, "type": "reasoning", "status": self.status, "summary": [], "content": self._content()}


class _Message(_TextItem):
    prefix, stem = "msg", "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Any] = []

    def to_json(self) -> Json:
        head = {"id": self.id, "type": "message", "status": self.status}
        return {**head, "role": "assistant", "content": self._content()}

    def extend(self, piece: str, logprobs: Sequence[Any] = ()) -> _Event:
        kind, fields = super().extend(piece)
        self._logprobs += logprobs
        return kind, fields | {"logprobs": logprobs}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}


class ResponseWriter:
    """One output item is open at a time, and it is closed when the next one begins."""

    def __init__(self, model: str, repeated: Json, has_logprobs: bool) -> None:
        head = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        self._fields: Json = {**head, "model": model, **repeated, **_STATELESS, "status": "in_progress"}
        self._fields |= {"completed_at": None, "error": None, "incomplete_details": None, "usage": None}
        self._items: list[_Item] = []
        self._calls: dict[int, _Call] = {}
        self._tokens = TextTokens() if has_logprobs else None
        self._counts = TokenCounts()
        self._sent = 0  # events
        self._unsent: list[_Event] = [(kind, {"response": self.whole()}) for kind in ("created", "in_progress")]

    def add(self, index: int, chunk: Chunk) -> None:
        self._counts.add(index, chunk)
        if self._tokens:
            self._tokens.add(chunk.logprobs)
        # Text that shares a chunk with the rest of a call came after that call.
        begun = [call for call in chunk.tool_calls if call.index in self._calls]
        new = [call for call in chunk.tool_calls if call.index not in self._calls]
        self._add_calls(begun)
        if chunk.reasoning:
            item = self._open if isinstance(self._open, _Reasoning) else self._begin(_Reasoning(len(self._items)))
            self._unsent.append(item.extend(chunk.reasoning))
        if chunk.text:
            self._add_text(chunk.text)
        self._add_calls(new)
        if chunk.finish_reason:
            self._finish(is_cut=chunk.finish_reason == "length")

    def whole(self) -> Json:
        return self._fields | {"output": [item.to_json() for item in self._items]}

    def events(self) -> Iterator[bytes]:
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
    def _open(self) -> _Item | None:
        return self._items[-1] if self._items else None

    def _begin(self, item: _AnyItem) -> _AnyItem:
        if self._open:
            self._unsent += self._open.close("completed")
        self._items.append(item)
        self._unsent += item.open()
        return item

    def _add_text(self, text: str) -> None:
        before = self._open
        item = before if isinstance(before, _Message) else self._begin(_Message(len(self._items)))
        tokens = self._tokens.take(text, opens=item is not before) if self._tokens else []
        self._unsent.append(item.extend(text, entries(tokens)))

    def _add_calls(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if call.index not in self._calls:
                self._calls[call.index] = self._begin(_Call(len(self._items), call))
            if call.arguments:
                self._unsent.append(self._calls[call.index].extend(call.arguments))

    def _finish(self, is_cut: bool) -> None:
        status = "incomplete" if is_cut else "completed"
        if not is_cut and all(isinstance(item, _Reasoning) for item in self._items):
            self._begin(_Message(len(self._items)))  # Agents ask again and again until they get a message or a call.
        if self._open:
            self._unsent += self._open.close(status)
        self._fields |= {"status": status, "usage": self._usage()}
        if is_cut:
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._fields["completed_at"] = int(time.time())

    def _usage(self) -> Json:
        """Clients of this API need every count, so an unknown one is 0."""
        counts = self._counts
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached or 0, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.completion,
        }

    def _event(self, kind: str, fields: Json) -> bytes:
        number, self._sent = self._sent, self._sent + 1
        return f"event: {kind}\n".encode() + event({"type": kind, "sequence_number": number, **fields})
