"""Times contenders on the same prompts. Their runs are interleaved, so a drift in speed affects them all alike."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..cli.progress import track
from ..client import Client
from ..runtime.api.results import Round
from .prompts import Prompt

# A contender streams one answer. For each chunk, it yields the number of tokens and their round, if that is known.
Contender = Callable[[Prompt], Iterable[tuple[int, Round | None]]]

WARM_UP = Prompt([{"role": "user", "content": "Say hello."}])


@dataclass(frozen=True)
class Sample:
    """The timings of one request. The time to its first chunk counts as prefill, and the rest as decode."""

    category: str
    tokens: int
    first_seconds: float
    decode_tokens: int
    decode_seconds: float
    rounds: list[Round]


@dataclass(frozen=True)
class Wave:
    """Requests that were sent together, and the time until the last had finished."""

    samples: list[Sample]
    seconds: float


def measure(contenders: Mapping[str, Contender], prompts: Sequence[Prompt], concurrency: int) -> dict[str, list[Wave]]:
    """Send waves of `concurrency` prompts to each contender. The last wave is filled from the start of the list."""
    names = list(contenders)
    waves: dict[str, list[Wave]] = {name: [] for name in names}
    with ThreadPoolExecutor(concurrency) as pool:
        for number in track(range(-(-len(prompts) // concurrency)), f"Concurrency {concurrency}"):
            batch = [prompts[(number * concurrency + i) % len(prompts)] for i in range(concurrency)]
            for turn in range(len(names)):  # The contenders take turns to go first.
                name = names[(number + turn) % len(names)]
                started = time.perf_counter()
                samples = list(pool.map(timed, [contenders[name]] * concurrency, batch))
                waves[name].append(Wave(samples, time.perf_counter() - started))
    return waves


def timed(contender: Contender, prompt: Prompt) -> Sample:
    started = time.perf_counter()
    pieces = [(time.perf_counter(), count, round_) for count, round_ in contender(prompt)]
    (first, first_count, _), (last, _, _) = pieces[0], pieces[-1]
    tokens = sum(count for _, count, _ in pieces)
    rounds = [round_ for _, _, round_ in pieces if round_]
    return Sample(prompt.category, tokens, first - started, tokens - first_count, last - first, rounds)


def specserve_contender(client: Client, raw: bool = False, cold: bool = False, **options: Any) -> Contender:
    """With `cold`, no prefix is reused. A backend that cannot turn reuse off gets a new salt for each request."""
    turns_reuse_off = cold and "reuse_prefix" in (client.describe().options or ())

    def answer(prompt: Prompt) -> Iterable[tuple[int, Round | None]]:
        uncached: dict[str, Any] = {"reuse_prefix": False} if turns_reuse_off else {"cache_salt": secrets.token_hex(8)}
        chunks = client.stream(prompt.text if raw else prompt.messages, **options, **(uncached if cold else {}))
        return ((len(chunk.token_ids), chunk.round) for chunk in chunks)

    return answer
