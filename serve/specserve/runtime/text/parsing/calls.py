"""Reads tool calls that are JSON objects, alone or in a list, or a name followed by its arguments."""

import json
from collections.abc import Callable

from ..chat.tools import ToolUse
from ..formats import ToolFormat
from .reader import Parts, Reader, Reading

_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "id", "type")


class CallReader:
    """A call begins once its function is known and its arguments open. Until then, it may turn out to be text."""

    def __init__(
        self, reader: Reader, parts: Parts, tools: ToolUse, calls: ToolFormat, marked: Callable[[str], str]
    ) -> None:
        self._reader, self._parts, self._tools, self._format = reader, parts, tools, calls
        self.opener = marked(calls.opener or calls.markers[0])
        self._markers = list(map(marked, calls.markers))

    @property
    def is_done(self) -> bool:
        return bool(self._parts.calls) and not self._tools.parallel

    def read(self) -> Reading[None]:
        """Read one opener and its calls. Whatever is read and is no call is given back as text."""
        reader = self._reader
        reader.record = []
        yield from reader.take(self.opener)
        yield from reader.spaces()
        # Where a marker is plain text, its bracket must not be taken for the start of a list.
        has_no_json = (yield from reader.peek()) not in "[{" or (yield from reader.sees(*self._markers))
        if self._format.name == "mistral" and has_no_json:
            yield from self._named_call()
        else:
            yield from self._objects()
        if not reader.record and not self.is_done:
            yield from self._closer()
        self._parts.text("".join(reader.record))
        reader.record = None

    def _objects(self) -> Reading[None]:
        reader = self._reader
        in_list = yield from reader.take("[" if self._format.opener else "")
        yield from reader.spaces()
        if in_list and (yield from reader.take("]")):  # SmolLM2 writes an empty list when it needs no function.
            self._commit()
            return
        while (yield from self._object()):
            self._commit()
            if self.is_done:
                return
            yield from reader.spaces()
            if not (yield from reader.take(",", ";")) and (yield from reader.peek()) != "{":
                yield from reader.take("]" if in_list else "")
                self._commit()
                return

    def _object(self) -> Reading[bool]:
        reader, values = self._reader, dict[str, str]()
        yield from reader.spaces()
        if not (yield from reader.take("{")):
            return False
        while (key := (yield from self._string())) in (*_ARGUMENT_KEYS, *_OTHER_KEYS):
            yield from reader.spaces()
            if not (yield from reader.take(":")):
                break
            yield from reader.spaces()
            opens_arguments = key in _ARGUMENT_KEYS and (yield from reader.peek()) == "{"
            if opens_arguments and "name" in values:
                yield from self._stream(values["name"])
                yield from self._end_of_object()
                return True
            value = yield from self._raw() if opens_arguments else self._string()
            if value is None or (key == "name" and value not in self._tools.functions):
                break
            values["arguments" if key in _ARGUMENT_KEYS else str(key)] = value
            yield from reader.spaces()
            if (yield from reader.take("}")):
                return self._whole(values)
            if not (yield from reader.take(",")):
                break
        return False

    def _end_of_object(self) -> Reading[None]:
        """Any keys after the arguments belong to the call, and are not used."""
        reader = self._reader
        yield from reader.spaces()
        if (yield from reader.take("}", ",")) == ",":
            yield from reader.spaces()
            if (yield from reader.peek()) in ('"', "}"):
                yield from reader.json_value(len, self._markers, depth=1)

    def _whole(self, values: dict[str, str]) -> bool:
        """Emit a call at once, if its arguments came before its name, or as a string, or not at all."""
        if "name" not in values or not (self._format.opener or "arguments" in values):
            return False
        self._parts.start_call(values["name"])
        self._parts.arguments(values.get("arguments", "{}"))
        return True

    def _named_call(self) -> Reading[None]:
        reader, name = self._reader, list[str]()
        found = yield from reader.until([*self._markers, "{", "\n"], name.append)
        if (yield from reader.take(self._markers[1])):  # The model's own id for the call is not used.
            found = yield from reader.until([self._markers[0], self._markers[2], "{"], len)
        if found and (function := "".join(name).strip()) in self._tools.functions:
            yield from reader.take(self._markers[2])
            yield from reader.spaces()
            if (yield from reader.peek()) == "{":
                yield from self._stream(function)
                self._commit()

    def _stream(self, name: str) -> Reading[None]:
        self._parts.start_call(name)
        yield from self._reader.json_value(self._parts.arguments, self._markers)

    def _closer(self) -> Reading[None]:
        if self._format.after.endswith(self._format.markers[-1]):
            yield from self._reader.spaces()
            if (yield from self._reader.take(self._markers[-1])):
                self._commit()

    def _raw(self) -> Reading[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self._reader.json_value(pieces.append, self._markers)) else None

    def _string(self) -> Reading[str | None]:
        yield from self._reader.spaces()
        if (yield from self._reader.peek()) != '"' or (text := (yield from self._raw())) is None:
            return None
        try:
            # An escape in it could spell half of a character, which nothing could send on.
            return str(json.loads(self._parts.spelled(text), strict=False)).encode(errors="replace").decode()
        except ValueError:
            return None

    def _commit(self) -> None:
        """What has been read so far belongs to a call, so it will not be given back as text."""
        self._reader.record = []
