"""No request may keep a bystander waiting for a second, take a second to be refused, or pass the cap on memory."""

import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
from tritonclient.grpc import service_pb2_grpc

from soak.cases import CONTEXT as CONTEXT
from soak.cases import every_case
from soak.models import processes
from specserve.gateway.limits import DEFAULT_LIMITS
from support.commands import serving

MOST_SECONDS = 1
AT_ONCE = 4  # Each case is sent alone, and then this many times at once.
CONNECTIONS = 340
ONE_TOKEN = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()


def post(address, route, body):
    """The status and the body. The answer is not parsed, since that would hold up this process's own bystander."""
    with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may come before all has been sent.
            connection.request("POST", route, body)
        response = connection.getresponse()
        return response.status, response.read()


def send(server, stub, case):
    """Whether it was served, refused or told to come back, with the seconds that this took and any error."""
    start = time.monotonic()
    if case.route:
        status, body = post(server.address("OpenAI"), case.route, case.request)
        outcome = {200: "served", 400: "refused", 413: "refused", 429: "busy"}.get(status, f"status {status}")
        error = "" if status == 200 else body[:300].decode()
    else:
        case.request.model_name = "tiny"
        error = [response.error_message for response in stub.ModelStreamInfer(iter([case.request]), timeout=120)][-1]
        outcome = "refused" if error.startswith("INVALID_REQUEST") else "failed" if error else "served"
    return outcome, time.monotonic() - start, error


@dataclass
class Watch:
    longest_wait: float = 0
    peak_mib: float = 0


def peak_mib(family):
    """The sum of the peaks that the kernel has recorded for each process, with their shared memory counted once."""

    def mib(name):
        fields = [status.partition(f"{name}:")[2] for status in statuses]
        return [int(field.split()[0]) / 2**10 for field in fields if field]

    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in family]
    return sum(mib("VmHWM")) - sum(mib("RssShmem")) + max(mib("RssShmem"))


@contextmanager
def watched(server, cap_mib):
    """A bystander asks the gateway for one token at a time, and a server that passes the cap is killed."""
    watch, family, ended = Watch(), processes(server), threading.Event()
    for process in family:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # This resets its peak.

    def stand_by():
        while True:
            start = time.monotonic()
            status, body = post(server.address("OpenAI"), "/v1/completions", ONE_TOKEN)
            assert status == 200, body
            watch.longest_wait = max(watch.longest_wait, time.monotonic() - start)
            if ended.wait(0.02):
                return

    def enforce_cap():
        while True:
            is_last = ended.wait(0.05)
            with suppress(FileNotFoundError, psutil.Error):  # The process that tries new grammars may be replaced.
                watch.peak_mib = max(watch.peak_mib, peak_mib(processes(server)))
            if watch.peak_mib > cap_mib:
                server.process.kill()
                raise AssertionError(f"The server took {watch.peak_mib:.0f} MiB, which is past the cap.")
            if is_last:
                return

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(enforce_cap), pool.submit(stand_by)]
        try:
            yield watch
        finally:
            ended.set()
            for job in jobs:
                job.result()


def try_case(server, stub, case, cap_mib):
    due = "served" if case.is_served else "refused"
    with watched(server, cap_mib) as alone:
        outcome, seconds, error = send(server, stub, case)
    faults = [f"{outcome}, and not {due}: {error}"] * (outcome != due)
    faults += ["slow refusal"] * (outcome == "refused" and seconds >= MOST_SECONDS)
    faults += ["slow bystander"] * (alone.longest_wait >= MOST_SECONDS)
    together = alone
    # Several long answers fill the batch, and then a bystander rightly waits for its turn.
    if not case.is_served or seconds < MOST_SECONDS:
        with watched(server, cap_mib) as together, ThreadPoolExecutor(AT_ONCE) as pool:
            outcomes = {each for each, _, _ in pool.map(lambda _: send(server, stub, case), range(AT_ONCE))}
        faults += [f"{outcomes} at once"] * (not outcomes <= {due, "busy"})
        faults += ["slow bystander at once"] * (together.longest_wait >= MOST_SECONDS)
    memory = max(alone.peak_mib, together.peak_mib)
    waits = f"{alone.longest_wait:9.2f} " + (f"{together.longest_wait:9.2f}" if together is not alone else " " * 9)
    print(
        f"{case.name:52} {outcome:7} {seconds:7.2f} {waits} {memory:5.0f}",
        *(f"FAILED: {f}" for f in faults),
        flush=True,
    )
    return not faults, seconds * (outcome == "refused"), max(alone.longest_wait, together.longest_wait), memory


def try_connections(server, cap_mib):
    """A quarter each send nothing, half of their headers, half of a large body, and one whole request."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    openings = [b"", head[:30], head % 2**24 + b" " * 2**23, head % len(ONE_TOKEN) + ONE_TOKEN]
    host, _, port = server.address("OpenAI").rpartition(":")
    with ExitStack() as stack, watched(server, cap_mib) as watch:
        callers = []
        for number in range(CONNECTIONS):
            callers.append(stack.enter_context(socket.create_connection((host, int(port)), timeout=60)))
            with suppress(ConnectionError):
                callers[-1].sendall(openings[number % 4])
        start, still_open = time.monotonic(), 0
        for caller in callers:
            try:
                caller.settimeout(max(0.01, start + DEFAULT_LIMITS.idle_seconds + 5 - time.monotonic()))
                with suppress(ConnectionError):
                    while caller.recv(2**16):
                        pass
            except TimeoutError:
                still_open += 1
    print(
        f"{CONNECTIONS} idle, half-sent or stalled connections: "
        f"{still_open} open after {time.monotonic() - start:.0f} s. "
        f"The bystander waited {watch.longest_wait:.2f} s at most, and memory reached {watch.peak_mib:.0f} MiB."
    )
    return not still_open and watch.longest_wait < MOST_SECONDS


def check(repository, cap_mib):
    with serving(repository, "--openai-port", 0) as server, grpc.insecure_channel(server.url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        post(server.address("OpenAI"), "/v1/completions", ONE_TOKEN)
        print(f"{'Request':52} {'Outcome':7} {'Seconds':7} {'Bystander':9} {f'{AT_ONCE} at once':9} {'MiB':>5}")
        passed, *figures = zip(*(try_case(server, stub, case, cap_mib) for case in every_case()), strict=True)
        refusal, wait, memory = map(max, figures)
        print(
            f"{len(passed)} cases. At most: a refusal {refusal:.2f} s, a bystander {wait:.2f} s, and {memory:.0f} MiB."
        )
        return try_connections(server, cap_mib) and all(passed)
