"""The three kinds of output item. Each gives the events that open, extend and close it, as a type and its fields."""

import secrets
from collections.abc import Iterator

from ...runtime.api.results import ToolCall
from ..fields import Json

Event = tuple[str, Json]


class Item:
    prefix: str  # of its id
    stem: str  # of the types of its delta and done events

    def __init__(self, index: int) -> None:
        self.index, self.id, self.status = index, f"{self.prefix}_{secrets.token_hex(16)}", "in_progress"
        self._pieces: list[str] = []
        self._place: Json = {"item_id": self.id, "output_index": index}

    def to_json(self) -> Json:
        raise NotImplementedError

    def open(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.to_json()}

    def extend(self, piece: str) -> Event:
        self._pieces.append(piece)
        return f"{self.stem}.delta", {**self._place, "delta": piece}

    def close(self, status: str) -> Iterator[Event]:
        self.status = status
        yield from self._last_events()
        yield "output_item.done", {"output_index": self.index, "item": self.to_json()}

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _last_events(self) -> Iterator[Event]:
        raise NotImplementedError


class Call(Item):
    prefix, stem = "fc", "function_call_arguments"

    def __init__(self, index: int, call: ToolCall) -> None:
        super().__init__(index)
        self._call = call

    def to_json(self) -> Json:
        head = {"id": self.id, "type": "function_call", "status": self.status}
        return head | {"call_id": self._call.id, "name": self._call.name, "arguments": self._text}

    def _last_events(self) -> Iterator[Event]:
        yield f"{self.stem}.done", {**self._place, "name": self._call.name, "arguments": self._text}


class _TextItem(Item):
    """Its content is one part, which is added after the item itself."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0
        self._has_part = False

    def open(self) -> Iterator[Event]:
        yield from super().open()
        self._has_part = True
        yield "content_part.added", {**self._place, "part": self._part()}

    def _content(self) -> list[Json]:
        return [self._part()] if self._has_part else []

    def _part(self) -> Json:
        return {"type": self.stem, "text": self._text}

    def _last_events(self) -> Iterator[Event]:
        part = self._part()
        yield f"{self.stem}.done", self._place | {name: part[name] for name in ("text", "logprobs") if name in part}
        yield "content_part.done", {**self._place, "part": part}


class Reasoning(_TextItem):
    prefix, stem = "rs", "reasoning_text"

    def to_json(self) -> Json:
        return {"id": self.id, "type": "reasoning", "status": self.status, "summary": [], "content": self._content()}


class Message(_TextItem):
    prefix, stem = "msg", "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Json] = []

    def to_json(self) -> Json:
        head = {"id": self.id, "type": "message", "status": self.status}
        return {**head, "role": "assistant", "content": self._content()}

    def extend(self, piece: str, logprobs: list[Json] | None = None) -> Event:
        kind, fields = super().extend(piece)
        self._logprobs += logprobs or []
        return kind, fields | {"logprobs": logprobs or []}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}
