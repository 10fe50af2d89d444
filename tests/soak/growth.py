"""At ten times the usual size of an input, our own time and memory may grow about tenfold at most.

Time is the CPU time of the gateway, which runs in this process, and of the server. A prompt is sent once beforehand, so
that its prefill, whose attention is quadratic in any engine, comes from the KV cache. Memory is the peak of what Python
and NumPy allocate for the request in the gateway and in a LocalClient, which runs the server's code in this process.
"""

import csv
import json
import time
import tracemalloc
from functools import partial

from starlette.testclient import TestClient

from soak.models import function, user
from specbuild import LocalClient
from specserve import AsyncClient
from specserve.bench.prompts import read_prompts
from specserve.gateway.app import make_app
from support.commands import serving

CONTEXT = 32768
MOST_GROWTH = 12
ROUNDS, SECONDS_A_ROUND = 3, 0.7


def words(length):
    return " ".join(str(number * 7919 % 1000) for number in range(length))[:length]


def history(length):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    turns = [user("a"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "b"}]
    return [turns[number % 3] for number in range(length)]


def tools(count):
    return {"tools": [function(number) for number in range(count)], "tool_choice": "required"}


# The usual size, and a function from a size to the messages and the options.
REQUESTS = {
    "prompt tokens": (3000, lambda size: ([user(words(size))], {})),
    "output tokens": (300, lambda size: ([user("Hi")], {"max_tokens": size, "min_tokens": size, "logprobs": 1})),
    "messages": (90, lambda size: (history(size), {})),
    "tools": (18, lambda size: ([user("Hi")], tools(size))),
}
USUAL_PROMPT_FILE = 2000  # prompts


def prompt_file(folder, suffix, size):
    path, records = folder / f"{size}.{suffix}", [(f'{number}, "é" {words(200)}', "a") for number in range(size)]
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == "csv":
            csv.writer(file).writerows([("prompt", "category"), *records])
        else:
            file.writelines(json.dumps({"prompt": text, "category": kind}) + "\n" for text, kind in records)
    assert len(read_prompts(path)) == size
    return path


def peak_bytes(work):
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cpu_seconds(work, others):
    def used():
        return time.process_time() + sum(sum(process.cpu_times()[:2]) for process in others)

    work()
    before, runs, end = used(), 0, time.monotonic() + SECONDS_A_ROUND
    while time.monotonic() < end:
        work()
        runs += 1
    return (used() - before) / runs


def compare(name, usual, timed, traced, others=()):
    """`timed` has the work for each of the two sizes, and `traced` a list of works for each."""
    rounds = [[cpu_seconds(work, others) for work in timed] for _ in range(ROUNDS)]
    short, long = map(min, zip(*rounds, strict=True))
    less, more = (sum(map(peak_bytes, works)) for works in traced)
    good = max(long / short, more / less) <= MOST_GROWTH
    print(
        f"{name:26} {usual:5} to {10 * usual:5}: "
        f"time {short * 1000:6.1f} to {long * 1000:7.1f} ms ({long / short:4.1f}x), "
        f"memory {less / 2**10:6.0f} to {more / 2**10:6.0f} KiB ({more / less:4.1f}x){'' if good else '  FAILED'}",
        flush=True,
    )
    return good


def check(repository):
    passed = []
    with (
        serving(repository) as server,
        TestClient(make_app(AsyncClient(server.url))) as web,
        LocalClient(repository) as local,
    ):

        def post(messages, options):
            body = {"messages": messages, "max_tokens": 1, "temperature": 0} | options
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
            response = web.post("/v1/chat/completions", json=body)
            assert response.status_code == 200, response.text

        def generate(messages, options):
            local.generate(messages, **{"max_tokens": 1} | options)

        for name, (usual, request) in REQUESTS.items():
            sizes = [request(usual), request(10 * usual)]
            traced = [[partial(post, *each), partial(generate, *each)] for each in sizes]
            passed.append(compare(name, usual, [works[0] for works in traced], traced, server.descendants()))
    for suffix in ("csv", "jsonl"):
        paths = [prompt_file(repository.parent, suffix, USUAL_PROMPT_FILE * times) for times in (1, 10)]
        works = [partial(read_prompts, path) for path in paths]
        passed.append(compare(f"prompts in a {suffix} file", USUAL_PROMPT_FILE, works, [[work] for work in works]))
    return all(passed)
