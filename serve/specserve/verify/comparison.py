"""What the checks share: the two sides that they compare, and the outcome that they report."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from ..client import Client, Prompt
from ..runtime.api.errors import SpecserveError, UnsupportedOption
from ..runtime.api.options import MAX_LOGPROBS
from ..runtime.api.results import Chunk, Reply

Status = Literal["pass", "near-tie", "bug", "skipped"]


class Sides:
    def __init__(self, client: Client, baseline: Client | None, concurrency: int, adapter: str | None = None) -> None:
        """`baseline` is a server of the target alone, for a backend that cannot turn speculation off."""
        self.client = client
        self.plain = baseline or client
        self.concurrency = concurrency
        self.adapter = adapter
        self.info = client.describe()
        if self.info.backend is None:
            raise SpecserveError(
                f"{client.url} does not say what it serves. Build its repository again, with this release."
            )
        self.exact = bool(self.info.exact) and baseline is None

    @property
    def lengths(self) -> list[int]:
        """Fixed draft lengths that the server takes: the shortest, one between, and the longest."""
        most = (self.info.max_draft_tokens or 0) if self.info.plans_rounds else 0
        return sorted({min(length, most) for length in (1, 3, most)} - {0})

    def generate(self, client: Client, prompt: Prompt, **options: Any) -> Reply:
        return client.generate(prompt, adapter=self.adapter, **options)

    def stream(self, client: Client, prompt: Prompt, **options: Any) -> list[Chunk]:
        return list(client.stream(prompt, adapter=self.adapter, **options))

    def generate_many(self, client: Client, prompts: Sequence[Prompt], **options: Any) -> list[Reply]:
        return client.generate_many(prompts, concurrency=self.concurrency, adapter=self.adapter, **options)

    def next_logprobs(self, prompt: Prompt, answer: Sequence[int]) -> dict[int, float]:
        """The log probabilities of the likeliest tokens after `answer`, or nothing if the server gives none."""
        options: dict[str, Any] = {"max_tokens": 1, "draft_tokens": 0, "end_id": -1, "logprobs": MAX_LOGPROBS}
        try:
            reply = self.generate(self.plain, prompt, input_ids=answer, **options)
        except UnsupportedOption:
            return {}
        return {each.token_id: each.logprob or 0.0 for each in reply.logprobs[0].top}

    def next_tokens(self, prompt: Prompt, answers: Sequence[Sequence[int]], **options: Any) -> list[int | None]:
        """Draw the next token of each answer in a one-token request, which speculation cannot affect."""

        def draw(so_far: Sequence[int]) -> int | None:
            reply = self.generate(self.plain, prompt, input_ids=so_far, max_tokens=1, draft_tokens=0, **options)
            return reply.token_ids[0] if reply.token_ids else None

        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(draw, answers))


@dataclass(frozen=True)
class Difference:
    """The first position at which two greedy answers differ. A token of None is the end of the answer."""

    prompt: int  # counted from 1
    run: str
    position: int  # in the answer, from 0
    after: str  # the text just before it
    expected: int | None
    found: int | None
    gap: float | None  # between the two tokens' logits; None if it was not measured, or is too wide to measure
    is_bug: bool
    reason: str

    def __str__(self) -> str:
        expected, found = ("the end" if token is None else f"token {token}" for token in (self.expected, self.found))
        where = f"Prompt {self.prompt}, {self.run}: position {self.position}, after {self.after!r}"
        return f"{where}, has {found} in place of {expected}. {self.reason}"


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Status
    detail: str
    differences: list[Difference] = field(default_factory=list)
