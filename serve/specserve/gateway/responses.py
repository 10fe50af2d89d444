"""Chunks of answers, as the objects and events of OpenAI's API."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from ..runtime.api.results import Chunk, Speculation
from .requests import Completion

Json = dict[str, Any]


def event(data: Json) -> bytes:
    # In ASCII, since some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n".encode()


class ApiResponse:
    """All the choices of one request, as they grow."""

    def __init__(self, request: Completion, model: str) -> None:
        self._request = request
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._texts: dict[int, list[str]] = {}
        self._finish_reasons: dict[int, str | None] = {}
        self._prompt_tokens: dict[int, int] = {}  # by prompt
        self._tokens = 0
        self._speculation = Speculation()

    def add(self, index: int, chunk: Chunk) -> None:
        lead = "" if index in self._texts else self._request.choices[index].lead
        self._texts.setdefault(index, []).append(lead + chunk.text)
        self._finish_reasons[index] = chunk.finish_reason
        self._tokens += len(chunk.token_ids)
        if count := chunk.usage.prompt_tokens if chunk.usage else chunk.prompt_tokens:
            self._prompt_tokens[index // self._request.n] = count
        self._speculation += chunk.speculation or Speculation()

    def whole(self) -> Json:
        choices = []
        for index in sorted(self._texts):
            text = "".join(self._texts[index])
            content = (
                {"message": {"role": "assistant", "content": text, "refusal": None}}
                if self._request.chat
                else {"text": text}
            )
            choices.append(self._choice(index, content, self._finish_reasons[index]))
        kind = "chat.completion" if self._request.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def events(self, index: int) -> Iterator[bytes]:
        """For the chunk that was last added to this choice."""
        text, reason, is_first = self._texts[index][-1], self._finish_reasons[index], len(self._texts[index]) == 1
        if not self._request.chat:
            yield self._event([self._choice(index, {"text": text}, reason)])
            return
        if text or is_first:
            delta = {"role": "assistant", "content": text} if is_first else {"content": text}
            yield self._event([self._choice(index, {"delta": delta}, None)])
        if reason:
            yield self._event([self._choice(index, {"delta": {}}, reason)])

    def last_events(self) -> Iterator[bytes]:
        if self._request.final_usage:
            yield self._event([])
        yield b"data: [DONE]\n\n"

    def _event(self, choices: list[Json]) -> bytes:
        data = {
            **self._head,
            "object": "chat.completion.chunk" if self._request.chat else "text_completion",
            "choices": choices,
        }
        if self._request.final_usage:
            data["usage"] = self._usage() if self._request.running_usage or not choices else None
        return event(data)

    def _choice(self, index: int, content: Json, reason: str | None) -> Json:
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> Json:
        prompt, accepted = sum(self._prompt_tokens.values()), self._speculation.accepted
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": self._speculation.drafted - accepted,
            },
        }


Answer = ApiResponse  # its name in release 0.1
