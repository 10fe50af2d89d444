"""A long, mixed load. No answer may be lost or differ from its solo run, and the server may not grow."""

import http.client
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random

from soak.models import function, processes, user
from specserve import Chunk, Client, InvalidRequest, SpecserveError
from support.commands import serving
from support.leftovers import shared_memory_of
from support.metrics import eventually, metric
from support.schemas import random_schema

VARIANTS = 100  # of each kind of request. That is more grammars than the server keeps compiled.
SAMPLES = 10
ALLOWED_GROWTH = {"memory MiB": 16, "threads": 4, "descriptors": 8, "/dev/shm MiB": 2}
EQUAL, CANCELLED, REFUSED, CUT = "equal to its solo run", "cancelled", "refused", "cut while streaming"

PLAIN = {"max_tokens": 16, "end_id": -1}
BAD_CALLS = [
    ("", {}),
    ("x" * 5000, {}),
    ("Hi", {"draft_tokens": 99}),
    ([{"role": "user"}], {}),
    ("Hi", {"end_id": 9999}),
    ("Hi", {"regex": "(a"}),
    ("Hi", {"grammar": "start: missing"}),
    ("Hi", {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}),
    ([user("Hi")], {"tools": [{"type": "function", "function": {}}]}),
]
BAD_BODIES = [
    b"{",
    b"\xff",
    b"[" * 5000,
    b'{"messages": 1}',
    b'{"messages": [{"role": "user", "content": ""}], "n": 33}',
]


def text(variant):
    return f"Prompt {variant} " * (1 + variant % 7)


def tool_options(variant):
    tools = [function(number, value=random_schema(Random(variant + number), depth=3)) for number in range(2)]
    return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80}


# Each takes the variant and a number that no other request has, and gives a prompt and options.
ANSWERED = {
    "greedy": lambda variant, _: (text(variant), PLAIN),
    "seeded": lambda variant, _: ([user(text(variant))], PLAIN | {"temperature": 1, "seed": variant, "logprobs": 1}),
    "schema": lambda variant, _: (
        text(variant),
        {"json_schema": random_schema(Random(variant % 20)), "max_tokens": 24},
    ),
    "new schema": lambda variant, unique: (
        text(variant),
        {"json_schema": random_schema(Random(variant)) | {"title": f"Number {unique}"}, "max_tokens": 24},
    ),
    "regex": lambda variant, _: (text(variant), {"regex": f"[a-f]{{{2 + variant % 9}}}-[0-9]"}),
    "tools": lambda variant, _: ([user(text(variant))], tool_options(variant % 10)),
}
MIX = {
    "greedy": 25,
    "seeded": 10,
    "schema": 15,
    "new schema": 2,
    "regex": 8,
    "tools": 10,
    "gateway": 10,
    "cancel": 5,
    "cancel under a grammar": 3,
    "hang up": 2,
    "bad call": 6,
    "bad body": 4,
}


class Caller:
    """One gRPC client, and one connection to the gateway."""

    def __init__(self, client, gateway=None):
        self.client, self.web = client, gateway and http.client.HTTPConnection(gateway, timeout=120)
        self.has_streamed = False

    def send(self, kind, variant, unique):
        """What was answered, or one of the other outcomes."""
        self.has_streamed = False
        if kind in ANSWERED:
            return self._stream(*ANSWERED[kind](variant, unique))
        if kind.startswith("cancel"):
            return self._stream(*ANSWERED["greedy" if kind == "cancel" else "schema"](variant, unique), cancel=True)
        if kind == "bad call":
            return self._stream(*BAD_CALLS[variant % len(BAD_CALLS)])
        if kind == "bad body":
            return self._post(BAD_BODIES[variant % len(BAD_BODIES)])
        body = {"messages": [user(text(variant))], "n": 2, "seed": variant, "stream": kind == "hang up"}
        body |= tool_options(variant % 10) if variant % 4 == 0 else {"max_tokens": 16}
        return self._post(json.dumps(body).encode(), hang_up=kind == "hang up")

    def _stream(self, prompt, options, cancel=False):
        chunks = []
        try:
            with closing(self.client.stream(prompt, **options)) as stream:
                for chunk in stream:
                    if cancel:
                        return CANCELLED
                    chunks.append(chunk)
                    self.has_streamed = True
        except InvalidRequest:
            return REFUSED
        whole = Chunk.joined(chunks)
        return whole.token_ids, whole.text, [(call.name, call.arguments) for call in whole.tool_calls], whole.logprobs

    def _post(self, body, hang_up=False):
        self.web.request("POST", "/v1/chat/completions", body)
        response = self.web.getresponse()
        if hang_up and response.status == 200:
            response.close()
            self.web.close()
            return CANCELLED
        answer = json.load(response)
        if response.status != 200:
            return REFUSED if response.status == 400 else f"LOST: {response.status} {answer}"
        messages = [choice["message"] for choice in answer["choices"]]
        return [(each["content"], [call["function"] for call in each.get("tool_calls", [])]) for each in messages]


def solo_runs(server):
    with Client(server.url) as client:
        caller = Caller(client, server.address("OpenAI"))
        solo = {(kind, variant): caller.send(kind, variant, -1) for kind in MIX for variant in range(VARIANTS)}
    for (kind, variant), result in solo.items():
        due = REFUSED if kind.startswith("bad") else None if kind in (*ANSWERED, "gateway") else CANCELLED
        assert (result if isinstance(result, str) else None) == due, (kind, variant, result)
    assert any(solo["tools", variant][2] for variant in range(VARIANTS)), "No tool was called."
    return solo


def start(stack, urls, gateway, clients, numbers, mix, solo):
    """A future for each request's outcome."""
    local = threading.local()
    callers = [Caller(stack.enter_context(Client(urls, timeout=120)), gateway) for _ in range(clients)]
    for caller in filter(lambda caller: caller.web, callers):
        stack.callback(caller.web.close)

    def outcome(number):
        random, caller = Random(number), local.caller
        kind, variant = random.choices([*mix], [*mix.values()])[0], random.randrange(VARIANTS)
        try:
            result = caller.send(kind, variant, number)
        except (SpecserveError, OSError, http.client.HTTPException) as error:
            return CUT if caller.has_streamed else f"LOST: {error!r}"
        if result != solo[kind, variant]:
            return f"WRONG: {kind}, {result if isinstance(result, str) else 'differs'}"
        return result if isinstance(result, str) else EQUAL

    pool = ThreadPoolExecutor(clients, initializer=lambda: setattr(local, "caller", callers.pop()))
    stack.enter_context(pool)
    return [pool.submit(outcome, number) for number in numbers]


def usage(server):
    family = processes(server)
    regions = shared_memory_of(family)
    return {
        "memory MiB": sum(process.memory_info().rss for process in family) / 2**20,
        "threads": sum(process.num_threads() for process in family),
        "descriptors": sum(process.num_fds() for process in family),
        "/dev/shm MiB": sum(region.stat().st_size for region in regions if region.exists()) / 2**20,
    }


def is_steady(server, requests, clients, solo):
    outcomes, history, started = Counter(), [], time.monotonic()
    for part in range(SAMPLES):
        numbers = range(part * requests // SAMPLES, (part + 1) * requests // SAMPLES)
        with ExitStack() as stack:
            futures = start(stack, server.url, server.address("OpenAI"), clients, numbers, MIX, solo)
            outcomes.update(future.result() for future in futures)
        eventually(lambda: metric(server, "running_requests") == 0)
        time.sleep(1)  # for the server to close the callers' connections
        history.append(usage(server))
        figures = ", ".join(f"{name} {value:.0f}" for name, value in history[-1].items())
        print(f"after {outcomes.total():6}: {figures}", flush=True)
    print(dict(outcomes), f"{outcomes.total() / (time.monotonic() - started):.0f} requests a second")
    warm = history[SAMPLES // 5 - 1]
    grown = [name for name, allowed in ALLOWED_GROWTH.items() if history[-1][name] > warm[name] + allowed]
    print("Grew after the first fifth:", grown or "nothing")
    return not grown and set(outcomes) == {EQUAL, CANCELLED, REFUSED}


def survives_a_replica(repository, requests, clients, solo):
    with serving(repository) as doomed, serving(repository) as other, ExitStack() as stack:
        futures = start(stack, [doomed.url, other.url], None, clients, range(requests), {"greedy": 1}, solo)
        eventually(lambda: metric(doomed, "requests_total") > requests / 6, seconds=600)
        next(process for process in doomed.descendants() if process.name() == "tritonserver").kill()
        outcomes = Counter(future.result() for future in futures)
    print("Two replicas, one killed:", dict(outcomes))
    return set(outcomes) <= {EQUAL, CUT}


def check(repository, requests, clients):
    with serving(repository, "--openai-port", 0) as server:
        solo = solo_runs(server)
        steady = is_steady(server, requests, clients, solo)
    return survives_a_replica(repository, min(requests // 5, 2000), clients, solo) and steady
