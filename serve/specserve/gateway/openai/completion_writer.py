"""Writes chunks as the objects and events of /v1/chat/completions and /v1/completions."""

import secrets
import time
from collections.abc import Iterator, Sequence

from ...runtime.api.results import Chunk, ToolCall
from ..errors import ApiError
from ..exchange import TokenCounts, event
from ..settings import Json
from .logprobs import Columns, entries
from .requests import ClosedObject


class StreamOptions(ClosedObject):
    unchecked = frozenset({"include_obfuscation"})  # It only pads the events, so it is accepted and has no effect.
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextChoice:
    """One choice of /v1/completions. `whole` and `parts` give everything but its index."""

    id_prefix, whole_object, event_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, echoed_prompt: str, has_logprobs: bool) -> None:
        self._echoed_prompt, self._is_first = echoed_prompt, True
        self._columns = Columns() if has_logprobs else None

    def whole(self, chunk: Chunk) -> Json:
        echoed = self._echoed_prompt if self._is_first else ""
        if self._columns:
            if self._is_first:
                self._columns.add(chunk.prompt_logprobs, echoed, ends=True)
            self._columns.add(chunk.logprobs, chunk.text, ends=bool(chunk.finish_reason))
        self._is_first = False
        logprobs = self._columns.take() if self._columns else None
        return {"text": echoed + chunk.text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        yield self.whole(chunk)


class ChatChoice:
    """One choice of /v1/chat/completions. A request that sent `functions` gets its call as `function_call`."""

    id_prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, may_call: bool, sent_functions: bool, has_logprobs: bool) -> None:
        self._may_call, self._sent_functions, self._has_logprobs = may_call, sent_functions, has_logprobs
        self._is_first = True
        self._calls_begun: set[int] = set()

    def whole(self, chunk: Chunk) -> Json:
        content = (chunk.text or None) if chunk.tool_calls else chunk.text
        message = {"role": "assistant", "content": content, "refusal": None, **_reasoning(chunk)}
        message |= self._calls([call.to_json() for call in chunk.tool_calls])
        return {"message": message, "logprobs": self._logprobs(chunk), "finish_reason": self._finish_reason(chunk)}

    def parts(self, chunk: Chunk) -> Iterator[Json]:
        if self._is_first:  # The role goes alone, since the openai package counts a first event's logprobs twice.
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
        """Clients join every string in the deltas, so only a call's first delta has its id and its name."""
        if call.index in self._calls_begun:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_begun.add(call.index)
        return {"index": call.index, **call.to_json()}

    def _calls(self, calls: list[Json]) -> Json:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._sent_functions else {"tool_calls": calls}

    def _logprobs(self, chunk: Chunk) -> Json | None:
        return {"content": entries(chunk.logprobs), "refusal": None} if self._has_logprobs else None

    def _finish_reason(self, chunk: Chunk) -> str | None:
        is_legacy_call = self._sent_functions and chunk.finish_reason == "tool_calls"
        return "function_call" if is_legacy_call else chunk.finish_reason


def _reasoning(chunk: Chunk) -> Json:
    """OpenAI has no field for reasoning. Some clients read DeepSeek's name, and others OpenRouter's."""
    return dict.fromkeys(("reasoning_content", "reasoning"), chunk.reasoning) if chunk.reasoning else {}


def _part(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}


class CompletionWriter:
    def __init__(
        self,
        choices: Sequence[ChatChoice | TextChoice],
        n: int,
        model: str,
        options: StreamOptions,
        has_prediction: bool = False,
    ) -> None:
        """`choices` has `n` for each prompt."""
        self._choices, self._n, self._options = choices, n, options
        self._has_prediction = has_prediction
        identity = f"{choices[0].id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._unsent: dict[int, list[Chunk]] = {}
        self._counts = TokenCounts()

    def add(self, index: int, chunk: Chunk) -> None:
        self._unsent.setdefault(index, []).append(chunk)
        self._counts.add(index // self._n, chunk)

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._choices[index].whole(Chunk.joined(chunks))}
            for index, chunks in sorted(self._unsent.items())
        ]
        return {**self._head, "object": self._choices[0].whole_object, "choices": choices, "usage": self._usage()}

    def events(self) -> Iterator[bytes]:
        unsent, self._unsent = self._unsent, {}
        for index, chunks in unsent.items():
            for chunk in chunks:
                for part in self._choices[index].parts(chunk):
                    yield self._event([{"index": index, **part}])

    def last_events(self) -> Iterator[bytes]:
        if self._options.include_usage:
            yield self._event([])
        yield b"data: [DONE]\n\n"

    def failure_events(self, error: ApiError) -> Iterator[bytes]:
        yield event(error.body)

    def _event(self, choices: list[Json]) -> bytes:
        data = {**self._head, "object": self._choices[0].event_object, "choices": choices}
        if self._options.include_usage:
            data["usage"] = self._usage() if self._options.continuous_usage_stats or not choices else None
        return event(data)

    def _usage(self) -> Json:
        counts, speculation = self._counts, self._counts.speculation
        # Without a prediction, OpenAI's two counts for one are those of all drafts.
        accepted, rejected = speculation.accepted, speculation.drafted - speculation.accepted
        if self._has_prediction:
            accepted, rejected = counts.accepted_prediction, counts.rejected_prediction
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            **({} if counts.cached is None else {"prompt_tokens_details": {"cached_tokens": counts.cached}}),
            "completion_tokens_details": {
                "reasoning_tokens": counts.reasoning,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }
