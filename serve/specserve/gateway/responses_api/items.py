"""Turns the items of a request's `input` into chat messages."""

from ..fields import Json, invalid, listed, present, string, unsupported

Content = str | list[Json]

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class History:
    """The items of one answer are its reasoning, its text and its calls. Together they make one message."""

    def __init__(self, instructions: str | None, items: object) -> None:
        self.messages: list[Json] = []
        self.names = {"messages": "input"}  # the item behind each message, for errors
        self._thoughts: dict[int, list[str]] = {}  # by the index of their message
        if instructions:
            self._begin({"role": "system", "content": instructions}, "instructions")
        if isinstance(items, str):
            self._begin({"role": "user", "content": items}, "input")
        elif isinstance(items, list) and (items or instructions):
            for index, item in enumerate(items):
                self._add(present(item, f"input[{index}]"), f"input[{index}]")
        elif items is not None or not instructions:
            raise invalid("input", items, "a string or a list of one or more items")
        for index, thoughts in self._thoughts.items():
            self.messages[index]["reasoning_content"] = "\n\n".join(thoughts)

    def _add(self, item: Json, where: str) -> None:
        kind = item.get("type", "item_reference" if item.keys() == {"id"} else "message")
        if kind == "message":
            self._add_message(item, where)
        elif kind == "reasoning":
            self._add_reasoning(item, where)
        elif kind == "function_call":
            function = {name: string(item, name, where) for name in ("name", "arguments")}
            call = {"id": string(item, "call_id", where), "type": "function", "function": function}
            self._answer(where).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _content(item.get("output"), f"{where}.output")
            self._begin({"role": "tool", "tool_call_id": string(item, "call_id", where), "content": content}, where)
        elif kind == "item_reference":
            raise unsupported(f"{where}.type", kind, "Nothing is stored, so send the item itself.")
        else:
            raise unsupported(f"{where}.type", kind, "Send message, reasoning, function_call or function_call_output.")

    def _add_message(self, item: Json, where: str) -> None:
        if (role := item.get("role")) not in _ROLES:
            raise invalid(f"{where}.role", role, f"one of {', '.join(_ROLES)}")
        content, last = _content(item.get("content"), f"{where}.content"), self._last
        # Many templates take only one system message, and all of them want results right after their calls.
        follows_instructions = role in ("system", "developer") and self.names.get(self._place(-1)) == "instructions"
        is_same_answer = role == last.get("role") == "assistant" and (not last["content"] or "tool_calls" in last)
        if not (follows_instructions or is_same_answer):
            self._begin({"role": role, "content": content}, where)
        elif last["content"]:
            last["content"] = _as_parts(last["content"])
            last["content"] += _as_parts(content)
        else:
            last["content"] = content

    def _add_reasoning(self, item: Json, where: str) -> None:
        """One that has only `encrypted_content` is another provider's, and means nothing to this model."""
        name = "content" if item.get("content") else "summary"
        if text := "\n\n".join(_texts(item.get(name, []), f"{where}.{name}")):
            self._answer(where)
            self._thoughts.setdefault(len(self.messages) - 1, []).append(text)

    @property
    def _last(self) -> Json:
        return self.messages[-1] if self.messages else {}

    def _answer(self, where: str) -> Json:
        if self._last.get("role") != "assistant":
            self._begin({"role": "assistant", "content": ""}, where)
        return self._last

    def _begin(self, message: Json, where: str) -> None:
        self.names[self._place(0)] = where
        self.messages.append(message)

    def _place(self, offset: int) -> str:
        return f"messages[{len(self.messages) + offset}]"


def _content(value: object, where: str) -> Content:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise invalid(where, value, "a string or a list of text parts")
    texts = _texts(value, where)
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def _as_parts(content: Content) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _texts(parts: object, where: str) -> list[str]:
    texts = []
    for index, each in enumerate(listed(parts, where)):
        part = present(each, place := f"{where}[{index}]")
        if (kind := part.get("type")) not in _TEXT_PARTS:
            raise unsupported(f"{place}.type", kind, "The model reads only text, so send input_text.")
        texts.append(string(part, "refusal" if kind == "refusal" else "text", place))
    return texts
