"""Collects what a parser finds, until it is taken for a chunk."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...api.results import ToolCall


@dataclass
class Piece:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Parts:
    """Space around the reasoning and around calls is only layout, so it is held back until more text follows it."""

    def __init__(self, spellings: Mapping[int, str], expects_calls: bool, short_ids: bool) -> None:
        """`spellings` is for `str.translate`, and says what a control token is when it turns out to be only text."""
        self.calls = 0
        self._spellings, self._expects_calls, self._short_ids = spellings, expects_calls, short_ids
        self._piece, self._call = Piece(), ToolCall("", "", "")
        self._has_reasoning = self._has_text = self._follows_call = False
        self._reasoning_space, self._text_space = list[str](), list[str]()

    def take(self) -> Piece:
        piece, self._piece = self._piece, Piece()
        return piece

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)

    def reasoning(self, text: str) -> None:
        text = self.spelled(text)
        if body := _without_last_space(text if self._has_reasoning else text.lstrip(), self._reasoning_space):
            self._piece.reasoning += body
            self._has_reasoning = True

    def text(self, text: str) -> None:
        text = self.spelled(text)
        if body := _without_last_space(text, self._text_space) if self._expects_calls else text:
            self._piece.text += body.lstrip() if self._follows_call and not self._has_text else body
            self._has_text, self._follows_call = True, False

    def start_call(self, name: str) -> None:
        identity = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
        self._call = ToolCall(identity, name, "", self.calls)
        self._piece.tool_calls.append(self._call)
        self._text_space, self._follows_call = [], True
        self.calls += 1

    def arguments(self, text: str) -> None:
        calls = self._piece.tool_calls
        if text := self.spelled(text):
            before = calls.pop().arguments if calls else ""
            calls.append(replace(self._call, arguments=before + text))

    def finish(self) -> None:
        if not self._follows_call:
            self._piece.text += "".join(self._text_space)
        self._text_space = []


def _without_last_space(text: str, held: list[str]) -> str:
    """Hold back the space that ends the text. What was held is not read again until more than space follows it."""
    if not (body := text.rstrip()):
        held.append(text)
        return ""
    before = "".join(held)
    held[:] = [text[len(body) :]]
    return before + body
