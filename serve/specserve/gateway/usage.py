"""Counts the tokens of all the choices of one request."""

from ..runtime.api.results import Chunk, Speculation
from .fields import Json


class Tally:
    def __init__(self) -> None:
        self._prompt_tokens: dict[int, int] = {}  # by prompt
        self._cached_tokens: dict[int, int] = {}
        self._tokens = self._reasoning_tokens = 0
        self._speculation = Speculation()

    def add(self, prompt: int, chunk: Chunk) -> None:
        """A prompt counts once, however many choices it has."""
        self._tokens += len(chunk.token_ids)
        self._speculation += chunk.speculation or Speculation()
        if count := chunk.usage.prompt_tokens if chunk.usage else chunk.prompt_tokens:
            self._prompt_tokens[prompt] = count
        if chunk.usage:
            self._reasoning_tokens += chunk.usage.reasoning_tokens
            if (cached := chunk.usage.cached_tokens) is not None:  # Its later choices find what its first one left.
                self._cached_tokens[prompt] = min(cached, self._cached_tokens.get(prompt, cached))

    def for_completions(self) -> Json:
        prompt, accepted = sum(self._prompt_tokens.values()), self._speculation.accepted
        cached = {"prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())}}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            **(cached if self._cached_tokens else {}),
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": self._speculation.drafted - accepted,
            },
        }

    def for_responses(self) -> Json:
        """Clients of the Responses API need every count, so an unknown one is 0."""
        prompt = sum(self._prompt_tokens.values())
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": sum(self._cached_tokens.values()), "cache_write_tokens": 0},
            "output_tokens": self._tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self._tokens,
        }
