"""The program behind `scripts/soak`. It exits with status 1 if an answer is lost or differs, or if the server grows."""

import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import click

from specserve import Client, InvalidRequest, SpecserveError
from support.checkpoints import write_checkpoint
from support.commands import build_repository, serving
from support.machines import machine_for
from support.metrics import eventually, metric

PROMPTS = [f"Prompt {number} " * (1 + number % 7) for number in range(100)]
OPTIONS = {"max_tokens": 16, "end_id": -1}
INVALID = [("", {}), ("x" * 5000, {}), ("Hi", {"draft_tokens": 99}), ([{"role": "user"}], {}), ("Hi", {"end_id": 9999})]
SAMPLES = 5
ALLOWED_GROWTH = {"memory MiB": 8, "threads": 4, "descriptors": 8, "/dev/shm MiB": 2}


def usage(server):
    processes = server.descendants()
    regions = {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
    return {
        "memory MiB": sum(process.memory_info().rss for process in processes) / 2**20,
        "threads": sum(process.num_threads() for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "/dev/shm MiB": sum(Path(region).stat().st_size for region in regions if Path(region).exists()) / 2**20,
    }


def one_request(client, number, expected, kind="answer"):
    index, tokens = number % len(PROMPTS), []
    try:
        if kind == "invalid":
            prompt, options = INVALID[number // 10 % len(INVALID)]
            client.generate(prompt, **options)
            return "WRONG: accepted"
        with closing(client.stream(PROMPTS[index], **OPTIONS)) as chunks:
            for chunk in chunks:
                tokens += chunk.token_ids
                if kind == "cancel":
                    return "cancelled"
    except InvalidRequest:
        return "refused" if kind == "invalid" else "WRONG: refused"
    except SpecserveError as error:
        return "cut while streaming" if tokens else f"LOST: {error}"
    return "equal to its solo run" if tokens == expected[index] else "WRONG: differs"


def load(stack, urls, clients, numbers, expected, kinds):
    connections = [stack.enter_context(Client(urls, timeout=120)) for _ in range(clients)]
    pool = stack.enter_context(ThreadPoolExecutor(clients))
    return [
        pool.submit(one_request, connections[n % clients], n, expected, kinds.get(n % 10, "answer")) for n in numbers
    ]


def soak(repository, requests, clients):
    with serving(repository) as server:
        with Client(server.url) as client:
            expected = [client.generate(prompt, **OPTIONS).token_ids for prompt in PROMPTS]
        outcomes, history, started = Counter(), [], time.monotonic()
        for part in range(SAMPLES):
            numbers = range(part * requests // SAMPLES, (part + 1) * requests // SAMPLES)
            with ExitStack() as stack:
                futures = load(stack, server.url, clients, numbers, expected, {3: "cancel", 7: "invalid"})
                outcomes.update(future.result() for future in futures)
            eventually(lambda: metric(server, "running_requests") == 0)
            history.append(usage(server))
            print(
                f"after {outcomes.total():6}:", ", ".join(f"{name} {value:.0f}" for name, value in history[-1].items())
            )
        print(dict(outcomes), f"{outcomes.total() / (time.monotonic() - started):.0f} requests a second")
    grown = [name for name, allowed in ALLOWED_GROWTH.items() if history[-1][name] > history[0][name] + allowed]
    print("Grew after warm-up:", grown or "nothing")
    return expected, not grown and set(outcomes) == {"equal to its solo run", "cancelled", "refused"}


def kill_a_replica(repository, requests, clients, expected):
    with serving(repository) as doomed, serving(repository) as other, ExitStack() as stack:
        futures = load(stack, [doomed.url, other.url], clients, range(requests), expected, {})
        eventually(lambda: metric(doomed, "requests_total") > requests / 6, seconds=600)
        triton = next(process for process in doomed.descendants() if process.name() == "tritonserver")
        triton.kill()
        outcomes = Counter(future.result() for future in futures)
    print("Two replicas, one killed:", dict(outcomes))
    return set(outcomes) <= {"equal to its solo run", "cut while streaming"}


@click.command(context_settings={"show_default": True})
@click.option("--requests", default=10_000)
@click.option("--clients", default=64)
@click.option(
    "--backend",
    default="cpu",
    type=click.Choice(["cpu", "torch", "tensorrt", "llmapi"]),
    help="The last two use stand-ins.",
)
def main(requests, clients, backend):
    """A tenth of the requests are cancelled, and a tenth are invalid. The first fifth is the warm-up."""
    with tempfile.TemporaryDirectory() as name, machine_for(backend, folder := Path(name)):
        pair = write_checkpoint(folder / "target"), write_checkpoint(folder / "draft", noise=0.15)
        repository = build_repository(folder, *pair, backend=backend)
        expected, steady = soak(repository, requests, clients)
        sys.exit(0 if kill_a_replica(repository, requests // 5, clients, expected) and steady else 1)


if __name__ == "__main__":
    main()
