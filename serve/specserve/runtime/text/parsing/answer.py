"""The parser of a whole chat answer: any reasoning first, and then text and tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..chat.tools import ToolUse
from ..formats import CHANNEL, CHANNELS, CONSTRAIN, END, MESSAGE, START, ReasoningFormat, Stage, ToolFormat
from .calls import CallReader
from .reader import Parts, Piece, Reader, Reading, Sink

_RECIPIENT = "to=functions."


@dataclass(frozen=True)
class AnswerLayout:
    """What one answer may hold. Its grammar, if it has one, and its parser both follow this."""

    reasoning: ReasoningFormat | None
    calls: ToolFormat | None
    tools: ToolUse
    stage: Stage
    # This is set if the text has an output format. Up to this many newlines before the text are then dropped, and
    # nothing within it is markup.
    gap: int | None = None

    @property
    def has_channels(self) -> bool:
        return any(each and each.name == CHANNELS for each in (self.reasoning, self.calls))


class AnswerParser:
    def __init__(self, layout: AnswerLayout, marked: Callable[[str], str], spellings: Mapping[int, str]) -> None:
        """`marked` spells a marker as it appears in the text that is fed, and `spellings` translates that back."""
        self.is_reasoning = layout.stage == "reasoning"
        self.is_done = False  # The answer has made all the calls that it may.
        self._layout, self._marked, self._spellings, self._reader = layout, marked, spellings, Reader()
        short_ids = bool(layout.calls and layout.calls.has_short_ids)
        self._parts = Parts(spellings, bool(layout.tools.functions), short_ids)
        self._steps = self._channels() if layout.has_channels else self._answer()

    @property
    def has_calls(self) -> bool:
        return bool(self._parts.calls)

    def feed(self, text: str, is_last: bool = False) -> Piece:
        piece = self._parse(text, is_last)
        if self._layout.tools.required:  # The grammar allows no text, so any is the start of a call that was cut short.
            piece.text = ""
        return piece

    def _parse(self, text: str, is_last: bool) -> Piece:
        self._reader.unread += text
        self._reader.closed = is_last
        self.is_done = next(self._steps, True) is True
        if is_last:
            self._parts.finish()
        return self._parts.take()

    def _answer(self) -> Reading[None]:
        reader, parts, layout = self._reader, self._parts, self._layout
        if layout.reasoning and layout.stage != "answer":
            yield from self._reasoning(layout.reasoning)
        if layout.calls and layout.tools.functions:
            calls = CallReader(reader, parts, layout.tools, layout.calls, self._marked)
            parts.text((yield from reader.spaces()))
            is_plain = layout.calls.has_plain_markers and not layout.tools.required
            # Llama's calls have no opener, so only the start of an answer can be one.
            if start := (yield from reader.sees(calls.opener, "" if layout.calls.opener else "{")):
                may_be_quoted = is_plain or (start == "{" and not layout.tools.required)
                yield from self._calls_if_alone(layout.calls) if may_be_quoted else calls.read()
            is_free = not is_plain and (layout.gap is None or self.has_calls)
            while is_free and not calls.is_done and (yield from reader.until([calls.opener], parts.text)):
                yield from calls.read()
            if calls.is_done:
                return
        yield from reader.until([], parts.text)

    def _calls_if_alone(self, calls: ToolFormat) -> Reading[None]:
        """Hold calls back until the answer ends. If words follow them, they were only quoted, so they count as text."""
        reader, parts, held = self._reader, self._parts, list[str]()
        tools = replace(self._layout.tools, parallel=True, required=True)  # Required calls are not held back.
        ahead = AnswerParser(AnswerLayout(None, calls, tools, "answer"), self._marked, self._spellings)
        found, marks = dict[tuple[int, str], list[str]](), list[str]()  # `marks` collects stray punctuation.
        while True:
            held.append(reader.unread)
            piece, reader.unread = ahead._parse(reader.unread, reader.closed), ""
            if any(map(str.isalnum, piece.text)):
                reader.unread = "".join(held)
                return
            marks.append(piece.text)
            for call in piece.tool_calls:
                found.setdefault((call.index, call.name), []).append(call.arguments)
            if reader.closed:
                break
            yield
        for (_, name), arguments in list(found.items())[: None if self._layout.tools.parallel else 1]:
            parts.start_call(name)
            parts.arguments("".join(arguments))
        parts.text("".join(marks))

    def _reasoning(self, reasoning: ReasoningFormat) -> Reading[None]:
        reader, gap = self._reader, self._layout.gap
        opener, closer = self._marked(reasoning.opener), self._marked(reasoning.closer)
        space = yield from reader.spaces()
        if not (yield from reader.take(opener)) and not self.is_reasoning:
            self._parts.text(space)
            return
        self.is_reasoning = True
        yield from reader.until([closer], self._parts.reasoning)
        yield from reader.take(closer)
        self.is_reasoning = False
        if gap is None:
            yield from reader.spaces()
        for _ in range(gap or 0):
            yield from reader.take("\n")

    def _channels(self) -> Reading[None]:
        """gpt-oss writes messages, each with a header that says whether it is reasoning, text or a call."""
        reader, parts = self._reader, self._parts
        channel, message, start, end = map(self._marked, (CHANNEL, MESSAGE, START, END))
        while (yield from reader.peek()):
            sink: Sink = parts.text
            if (yield from reader.sees(channel, start, f" {_RECIPIENT}")):
                header: list[str] = []
                yield from reader.until([message], header.append)
                has_message = bool((yield from reader.take(message)))
                sink = self._sink_for("".join(header).replace(channel, " ").replace(start, " "), has_message)
            self.is_reasoning = sink == parts.reasoning
            yield from reader.until([end], sink)
            yield from reader.take(end)
            if self.has_calls and not self._layout.tools.parallel:
                return

    def _sink_for(self, header: str, has_message: bool) -> Sink:
        words = header.replace(self._marked(CONSTRAIN), " ").split()
        if recipient := next((word for word in words if word.startswith(_RECIPIENT)), None):
            if has_message and (name := recipient.removeprefix(_RECIPIENT)) in self._layout.tools.functions:
                self._parts.start_call(name)
                return self._parts.arguments
            self._parts.text(f"{recipient} ")  # A call of a function that the request does not have stays in the text.
            return self._parts.text
        return self._parts.reasoning if "analysis" in words else self._parts.text
