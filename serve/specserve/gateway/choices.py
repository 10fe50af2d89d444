"""One choice of a completion, whole or as the parts of events. Each part lacks only its index."""

from collections.abc import Iterator

from ..runtime.api.results import Chunk, ToolCall
from .fields import Json
from .logprobs import Columns, entries
from .requests import Choice, Completion


class TextChoice:
    def __init__(self, request: Completion, choice: Choice) -> None:
        self._lead, self._is_first = choice.lead, True
        self._columns = Columns() if request.logprobs else None

    def whole(self, chunk: Chunk) -> Json:
        lead = self._lead if self._is_first else ""
        if self._columns:
            if self._is_first:
                self._columns.add(chunk.prompt_logprobs, lead, ends=True)
            self._columns.add(chunk.logprobs, chunk.text, ends=bool(chunk.finish_reason))
        self._is_first = False
        logprobs = self._columns.take() if self._columns else None
        return {"text": lead + chunk.text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        yield self.whole(chunk)


class ChatChoice:
    def __init__(self, request: Completion, choice: Choice) -> None:
        self._request, self._may_call = request, "tools" in choice.options
        self._is_first = True
        self._calls_begun: set[int] = set()

    def whole(self, chunk: Chunk) -> Json:
        content = (chunk.text or None) if chunk.tool_calls else chunk.text
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(chunk)}
        message |= self._calls([call.to_json() for call in chunk.tool_calls])
        return {"message": message, "logprobs": self._logprobs(chunk), "finish_reason": self._finish_reason(chunk)}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        if self._is_first:  # It goes alone, since the openai package counts a choice's first logprobs twice.
            self._is_first = False
            yield _part({"role": "assistant", "content": None if self._may_call else ""})
        # Some clients read only one of these from an event, and only its first call.
        deltas = [_reasoning(chunk), {"content": chunk.text} if chunk.text else {}]
        deltas += [self._calls([self._call_delta(call)]) for call in chunk.tool_calls]
        logprobs = self._logprobs(chunk) if chunk.logprobs else None
        for delta in [delta for delta in deltas if delta] or ([{}] if logprobs else []):
            yield _part(delta, logprobs)
            logprobs = None
        if chunk.finish_reason:
            yield _part({}, reason=self._finish_reason(chunk))

    def _call_delta(self, call: ToolCall) -> Json:
        """Clients join every string in the deltas, so only a call's first has its id and its name."""
        if call.index in self._calls_begun:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_begun.add(call.index)
        return {"index": call.index, **call.to_json()}

    def _calls(self, calls: list[Json]) -> Json:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._request.legacy_functions else {"tool_calls": calls}

    def _logprobs(self, chunk: Chunk) -> Json | None:
        return {"content": entries(chunk.logprobs), "refusal": None} if self._request.logprobs else None

    def _finish_reason(self, chunk: Chunk) -> str | None:
        is_legacy_call = self._request.legacy_functions and chunk.finish_reason == "tool_calls"
        return "function_call" if is_legacy_call else chunk.finish_reason


def _reasoning(chunk: Chunk) -> Json:
    """OpenAI has no field for it. Some clients read DeepSeek's name, and others OpenRouter's."""
    return dict.fromkeys(("reasoning_content", "reasoning"), chunk.reasoning) if chunk.reasoning else {}


def _part(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
