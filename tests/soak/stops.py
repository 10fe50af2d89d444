"""Leaves streams early in every way, on a Triton whose races are widened so far that resets would soon hang it."""

import asyncio
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from soak.models import processes
from specserve import AsyncClient, Client, DeadlineExceeded, SpecserveError
from support.metrics import eventually, metric

WIDENED = {"TRITONSERVER_DELAY_GRPC_RESPONSE": 3}  # Triton then sleeps for 3 ms before it writes each response.
CALLERS = 2  # One is plain and one speculates. Two plain ones would make responses faster than Triton then writes them.
ALLOWED_DESCRIPTORS = 4  # The count depends on which of the server's own connections are being renewed.


def endless(number, timeout=20):
    return {"max_tokens": 4000, "end_id": -1, "draft_tokens": 4 * (number % 2), "timeout": timeout}


def by_break(server, client, number):
    for _ in client.stream("Hi", **endless(number)):
        break


def by_close(server, client, number):
    with Client(server.url, "tiny") as own:
        next(stream := own.stream("Hi", **endless(number)))
    del stream


def by_cancelled_task(server, client, number):
    """Some tasks are cancelled before their first chunk, and some before their request has even been written."""

    async def cancel():
        async with AsyncClient(server.url, "tiny") as own:
            await own.wait_until_ready()
            task = asyncio.create_task(own.generate("Hi", **endless(number)) if number % 3 else read(own))
            await asyncio.sleep(0.004 * (number % 8))
            assert task.cancel()

    async def read(own):
        async for _ in own.stream("Hi", **endless(number)):
            pass

    asyncio.run(cancel())


def by_hang_up(server, client, number):
    body = {"prompt": "Hi", "stream": True, "max_tokens": 4000, "ignore_eos": True, "temperature": 0}
    with closing(http.client.HTTPConnection(server.address("OpenAI"), timeout=20)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: {")


def by_timeout(server, client, number):
    with suppress(DeadlineExceeded):
        list(client.stream("Hi", **endless(number, timeout=0.005 * (1 + number % 8))))
        raise AssertionError("The request finished.")


WAYS = {
    "break": by_break,
    "close": by_close,
    "cancelled task": by_cancelled_task,
    "hang-up": by_hang_up,
    "timeout": by_timeout,
}


def leave(server, way, count):
    """Return how many streams were left before one failed, and that one's error."""
    left, errors = [], []

    def call(first):
        for number in range(first, count, callers):
            if errors:
                return
            try:
                way(server, client, number)
                left.append(number)
            except (SpecserveError, OSError, AssertionError) as error:
                errors.append(error)

    callers = 1 if way is by_cancelled_task else CALLERS  # grpc.aio is not made for several loops at once.
    with Client(server.url, "tiny", retries=0) as client, ThreadPoolExecutor(callers) as pool:
        client.wait_until_ready()
        list(pool.map(call, range(callers)))
    return len(left), errors[0] if errors else None


def descriptors(server):
    eventually(lambda: metric(server, "running_requests") == 0)
    time.sleep(0.5)  # for the server to close the callers' connections
    return sum(process.num_fds() for process in processes(server))


def check(server, count):
    for way in WAYS.values():  # The server opens some of its descriptors when it first needs them.
        if error := leave(server, way, 8)[1]:
            print(f"Failed within the first {8 * len(WAYS)} streams: {error!r}")
            return False
    before = descriptors(server)
    for name, way in WAYS.items():
        started, cancelled = time.monotonic(), metric(server, "requests_total", outcome="cancelled")
        left, error = leave(server, way, count)
        print(f"{name}: {left} streams in {time.monotonic() - started:.0f} s", end="", flush=True)
        if error:
            print(f", and then {error!r}")
            return False
        with Client(server.url, timeout=20) as client:
            assert len(client.generate("Hi", max_tokens=5, end_id=-1).token_ids) == 5
        after, cancelled = descriptors(server), metric(server, "requests_total", outcome="cancelled") - cancelled
        print(f", {cancelled:.0f} counted as cancelled, descriptors {before} -> {after}")
        if after > before + ALLOWED_DESCRIPTORS or cancelled < left / 2:
            return False
    return True
