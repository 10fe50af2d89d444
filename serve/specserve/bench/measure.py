"""Times contenders on the same prompts. Their runs are interleaved, so a drift in speed affects them all alike."""

import json
import secrets
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from ..cli.progress import track
from ..client import Client
from ..runtime.api.errors import SpecserveError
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


def specserve_contender(
    client: Client, raw: bool = False, cold: bool = False, predicts: bool = False, **options: Any
) -> Contender:
    """With `cold`, no prefix is reused. A backend that cannot turn reuse off gets a new salt for each request.

    With `predicts`, each prompt is sent with its prediction.
    """
    turns_reuse_off = cold and "reuse_prefix" in (client.describe().options or ())

    def answer(prompt: Prompt) -> Iterable[tuple[int, Round | None]]:
        uncached: dict[str, Any] = {"reuse_prefix": False} if turns_reuse_off else {"cache_salt": secrets.token_hex(8)}
        chunks = client.stream(
            prompt.text if raw else prompt.messages,
            **options,
            **(uncached if cold else {}),
            prediction=prompt.prediction if predicts else None,
        )
        return ((len(chunk.token_ids), chunk.round) for chunk in chunks)

    return answer


class OpenAIContender:
    """Any OpenAI-compatible server as a contender."""

    def __init__(
        self,
        url: str,
        settings: Mapping[str, Any],
        key: str | None = None,
        raw: bool = False,
        timeout: float = 600,
        predicts: bool = False,
    ) -> None:
        """`settings` go into every request. If they name no model, the first that the server lists is used."""
        url = url if url.startswith(("http://", "https://")) else f"http://{url}"
        self._base = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._raw, self._timeout, self._predicts = raw, timeout, predicts
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))
        self._settings = {**settings, "stream": True, "stream_options": {"include_usage": True}}
        if not settings.get("model"):
            with self._call("models") as response:
                self._settings["model"] = json.load(response)["data"][0]["id"]

    def __call__(self, prompt: Prompt) -> Iterator[tuple[int, None]]:
        """The API does not say how many tokens an event holds. Each counts as one, and `usage` supplies the rest."""
        body: dict[str, Any] = {"prompt": prompt.text} if self._raw else {"messages": prompt.messages}
        if self._predicts and prompt.prediction:
            body["prediction"] = {"type": "content", "content": prompt.prediction}
        counted, total, finished = 0, 0, False
        with self._call("completions" if self._raw else "chat/completions", {**self._settings, **body}) as lines:
            for line in lines:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise ValueError(event["error"])
                total = (event.get("usage") or {}).get("completion_tokens", total)
                for choice in event.get("choices") or ():
                    finished = finished or bool(choice.get("finish_reason"))
                    delta = choice.get("delta") or choice
                    if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning", "text")):
                        counted += 1
                        yield 1, None
            if not finished:
                raise ValueError("its stream ended without a finish reason")
        yield max(0, total - counted), None

    @contextmanager
    def _call(self, route: str, body: object = None) -> Iterator[Any]:
        url = f"{self._base}/{route}"
        request = urllib.request.Request(url, json.dumps(body).encode() if body else None, self._headers)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise SpecserveError(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from error
        except (OSError, HTTPException, ValueError, LookupError) as error:
            raise SpecserveError(f"Cannot use {url}: {error}. Check that it is an OpenAI-compatible API.") from error
