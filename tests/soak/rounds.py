"""Speculation beside plain streams, early stops and grammars, on engines that step as fast as real ones."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from specserve import Client, SpecserveError

# The real engines' spinning threads delay all others, and a race then shows within seconds instead of hours.
BUSY = {"STANDIN_SPINNERS": 2}
VARIANTS = 12  # of each kind of request
SILENCE_SECONDS = 20  # A request that takes this long has met a deadlock.
_PLAIN = {"max_tokens": 120, "end_id": -1, "draft_tokens": 0}
_DRAFTED = _PLAIN | {"draft_tokens": 4}
_PATTERN = {"regex": "([a-w]{2,9} ){6}[0-9]{2}", "max_tokens": 80}
# Each caller sends one kind of request, again and again. A kind that stops leaves after its second chunk.
CALLERS = [
    *[("plain", _PLAIN)] * 4,
    *[("drafted", _DRAFTED)] * 4,
    ("adaptive", _PLAIN | {"draft_tokens": None}),
    ("sampled", _DRAFTED | {"temperature": 0.8, "seed": 7}),
    ("plain under a grammar", _PATTERN | {"draft_tokens": 0}),
    ("drafted under a grammar", _PATTERN | {"draft_tokens": 4}),
    ("plain that stops", _PLAIN),
    ("drafted that stops", _DRAFTED),
]


def prompt(variant):
    return f"Prompt {variant} " * (1 + variant)


def answer(client, kind, variant, options):
    """Its tokens, and how many rounds verified a draft."""
    with closing(client.stream(prompt(variant), **options)) as stream:
        chunks = list(itertools.islice(stream, 2 if kind.endswith("stops") else None))
    return [token for chunk in chunks for token in chunk.token_ids], sum(bool(chunk.round) for chunk in chunks)


def solo_runs(client, variants):
    """A greedy answer is compared with the target's own, and one that stops with the start of that."""
    solo, known = {}, {}
    for (kind, options), variant in itertools.product(CALLERS, range(variants)):
        alone = options if "seed" in options else options | {"draft_tokens": 0}
        if (key := (variant, str(alone))) not in known:
            known[key] = client.generate(prompt(variant), **alone).token_ids
        solo[kind, variant] = known[key]
    assert len(set(map(tuple, known.values()))) == len(known), "Different requests got the same answer."
    return solo


def check(server, rounds, variants=VARIANTS, stops=True):
    """Without `stops`, no request is left early, so only the engines' streams can be to blame for a hang."""
    callers = [caller for caller in CALLERS if stops or not caller[0].endswith("stops")]
    answers, verified, failures = [], [0] * len(callers), []

    def call(number):
        kind, options = callers[number]
        for variant in itertools.cycle(range(variants)):
            if failures or sum(verified) >= rounds:
                return
            try:
                tokens, count = answer(client, kind, variant, options)
            except SpecserveError as error:
                failures.append(f"{kind}, after {time.monotonic() - started:.0f} s: {error}")
                return
            expected = solo[kind, variant]
            if not tokens or tokens != (expected[: len(tokens)] if kind.endswith("stops") else expected):
                failures.append(f"{kind} differs from its solo run")
            answers.append(kind)
            verified[number] += count
            time.sleep(0.05 * kind.endswith("stops"))

    with Client(server.url, timeout=SILENCE_SECONDS, retries=0) as client, ThreadPoolExecutor(len(callers)) as pool:
        solo, started = solo_runs(client, variants), time.monotonic()
        list(pool.map(call, range(len(callers))))
    print(f"{sum(verified)} rounds in {time.monotonic() - started:.0f} s. Answers: {dict(Counter(answers))}")
    print("Failures:", failures or "none")
    return not failures and set(answers) == dict(callers).keys()
