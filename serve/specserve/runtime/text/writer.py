"""Turns rounds of tokens into chunks of an answer, as if the tokens had come one at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..api.results import Chunk, FinishReason, Speculation, TokenLogprob, ToolCall, Usage
from ..api.tokens import TokenChunk, TokenRequest
from .controls import ControlTokens
from .parsing.answer import AnswerLayout, AnswerParser
from .parsing.reader import Piece, start_of_partial
from .vocabulary import Vocabulary

_FIRST_SURROGATE, _SURROGATES = 0xD800, 0x800


class StopScanner:
    """Passes text through, but holds back any ending that could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""
        self._starts = [0] * len(stops)  # In the held text, each stop string can begin no earlier than this.

    def add(self, text: str) -> str:
        """Return the text that is now safe to send. A stop string itself never is."""
        if not self._stops:
            return text
        text = self._held + text
        places = list(zip(self._stops, self._starts, strict=True))
        if hits := [index for stop, start in places if (index := text.find(stop, start)) >= 0]:
            self.stopped = True
            self.flush()
            return text[: min(hits)]
        starts = [start_of_partial(text, stop, start) for stop, start in places]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


class Marks:
    """The control tokens that a parser or a stop string looks for, each as one lone surrogate.

    Decoded text never holds one, so text that merely spells such a token cannot be taken for it.
    """

    def __init__(self, controls: ControlTokens, texts: list[str], hidden: set[str]) -> None:
        """A `hidden` token is left out of the text wherever it is not markup."""
        found = list(dict.fromkeys(token for text in texts for token in controls.pattern.findall(text)))[:_SURROGATES]
        self._pattern = controls.pattern
        self._marks = {token: chr(_FIRST_SURROGATE + index) for index, token in enumerate(found)}
        self.by_id = {controls.ids[token]: mark for token, mark in self._marks.items()}
        self.spellings = {ord(mark): "" if token in hidden else token for token, mark in self._marks.items()}

    def marked(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._marks.get(match[0], match[0]), text)


@dataclass(frozen=True)
class Answer:
    """A finished answer, to be checked against its constraint."""

    whole: Chunk  # without an echoed prompt
    met_stop_string: bool


class ChunkWriter:
    def __init__(
        self,
        request: TokenRequest,
        vocabulary: Vocabulary,
        controls: ControlTokens,
        layout: AnswerLayout,
        continues: bool,
        echoed_prompt: str,
    ) -> None:
        """If the answer `continues` other text, its first word keeps the space before it."""
        options = request.options
        self._request, self._vocabulary, self._echoed = request, vocabulary, echoed_prompt
        self._detokenizer = vocabulary.detokenizer(continues, options.skip_special_tokens)
        markers = [marker for each in (layout.reasoning, layout.calls) if each for marker in each.markers]
        hidden = controls.special if options.skip_special_tokens else set()
        self._marks = Marks(controls, [*markers, *options.stop], hidden)
        self._parser = AnswerParser(layout, self._marks.marked, self._marks.spellings) if markers else None
        # A stop string applies to the answer's text. One that holds markup is also looked for before parsing.
        markup = [stop for stop in options.stop if controls.pattern.search(stop) or any(m in stop for m in markers)]
        self._markup_stops, self._stops = StopScanner(list(map(self._marks.marked, markup))), StopScanner(options.stop)
        self._kept: list[Chunk] = []  # An answer with a constraint is kept, to be checked at its end.
        self._length = self._reasoning_tokens = self._calls = 0
        self._cached_tokens: int | None = None
        self._rounds = self._drafted = self._accepted = 0
        self._predicted: Counter[bool] = Counter()  # the tokens proposed from the prediction, by whether they were kept
        self._prompt_logprobs: list[TokenLogprob] = []
        if options.prompt_logprobs is not None:
            self._prompt_logprobs.append(vocabulary.unpredicted(request.prompt[0]))

    def add(self, chunk: TokenChunk) -> Chunk | None:
        """Return None for a chunk that has only log probabilities of the prompt. They go out with the first token."""
        self._prompt_logprobs += map(self._vocabulary.described, chunk.prompt_logprobs)
        if chunk.prompt_logprobs and not (chunk.tokens or chunk.finish_reason):
            return None
        if chunk.round:
            self._rounds += 1
            self._drafted += chunk.round.drafted
            self._accepted += chunk.round.accepted
            if self._request.prediction:
                self._predicted.update(node.accepted for node in chunk.round.nodes if node.source == "prediction")
        if self._cached_tokens is None:
            self._cached_tokens = chunk.cached_tokens
        is_first, whole, ends = not self._length, Piece(text=self._echoed), []
        for token in chunk.tokens:
            mark = self._marks.by_id.get(token)
            self._write(self._detokenizer.flush(is_whole=True) + mark if mark else self._detokenizer.add(token), whole)
            ends.append(len(whole.text))
            if self._has_stopped:
                break
        reason = self._finish(chunk.finish_reason, whole)
        self._length += len(ends)
        written = Chunk(
            whole.text,
            chunk.tokens[: len(ends)],
            round=chunk.round and chunk.round.with_text(ends),
            prompt_tokens=len(self._request.prompt) if is_first or reason else None,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            logprobs=list(map(self._vocabulary.described, chunk.logprobs[: len(ends)])),
            prompt_logprobs=self._prompt_logprobs,
        )
        if self._request.constraint:
            text = whole.text[len(self._echoed) :]
            self._kept.append(Chunk(text, written.token_ids, reason, tool_calls=whole.tool_calls))
        self._echoed, self._prompt_logprobs = "", []
        if reason is None:
            return written
        predicted = self._predicted[True], self._predicted[False]
        usage = Usage(len(self._request.prompt), self._length, self._cached_tokens, self._reasoning_tokens, *predicted)
        speculation = Speculation(self._rounds, self._drafted, self._accepted)
        return replace(written, finish_reason=reason, usage=usage, speculation=speculation, seed=self._request.seed)

    def answer(self) -> Answer:
        return Answer(Chunk.joined(self._kept), self._stops.stopped or self._markup_stops.stopped)

    @property
    def _has_stopped(self) -> bool:
        return self._stops.stopped or self._markup_stops.stopped or bool(self._parser and self._parser.is_done)

    def _write(self, text: str, whole: Piece) -> None:
        """Add one token's text."""
        was_reasoning = self._parser and self._parser.is_reasoning
        self._parse(self._markup_stops.add(text), whole)
        self._reasoning_tokens += bool(self._parser and (was_reasoning or self._parser.is_reasoning))

    def _parse(self, text: str, whole: Piece, is_last: bool = False) -> None:
        if self._parser is None:
            whole.text += self._stops.add(text.translate(self._marks.spellings))
            return
        piece = self._parser.feed(text, is_last)
        whole.reasoning += piece.reasoning
        whole.text += self._stops.add(piece.text)
        for call in piece.tool_calls:
            if call.index == self._calls:  # No stop string spans a call, so the text before it is complete.
                whole.text += self._stops.flush()
                self._calls += 1
            _append(whole.tool_calls, call)

    def _finish(self, reason: FinishReason | None, whole: Piece) -> FinishReason | None:
        """If the answer is over, write what was held back, and say why it ended."""
        if not (reason or self._has_stopped):
            return None
        stopped = self._has_stopped
        if not self._stops.stopped:
            held = self._detokenizer.flush(is_whole=reason == "stop")
            rest = "" if stopped else self._markup_stops.add(held) + self._markup_stops.flush()
            self._parse(rest, whole, is_last=True)
            whole.text += self._stops.flush()
        if not (stopped or self._stops.stopped or reason == "stop"):
            return reason
        return "tool_calls" if self._parser and self._parser.has_calls else "stop"


def _append(calls: list[ToolCall], piece: ToolCall) -> None:
    if calls and calls[-1].index == piece.index:
        piece = replace(piece, arguments=calls.pop().arguments + piece.arguments)
    calls.append(piece)
