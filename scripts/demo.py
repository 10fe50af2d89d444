"""The second half of `scripts/demo`: serve a repository, and ask one question with and without speculation."""

import sys
import time
from pathlib import Path

from specserve import Client, Reply, SpecserveError
from specserve.launch.endpoints import Endpoints
from specserve.launch.server import Server

QUESTION = "Why is the sky blue, and why are sunsets red?"


def ask(client: Client, draft_tokens: int | None) -> tuple[Reply, float]:
    """Stream the answer to standard output. Return it with its tokens a second after the first chunk."""
    chunks, times = [], []
    for chunk in client.stream([{"role": "user", "content": QUESTION}], max_tokens=96, draft_tokens=draft_tokens):
        chunks.append(chunk)
        times.append(time.perf_counter())
        print(chunk.text, end="", flush=True)
    print("\n")
    later = sum(len(chunk.token_ids) for chunk in chunks[1:])
    return Reply.from_chunks(chunks), later / max(times[-1] - times[0], 1e-9)


def main(repository: Path) -> int:
    print("Starting Triton", file=sys.stderr)
    with Server(repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0)) as server:
        server.wait_until_ready()
        with Client(server.endpoints.url("grpc")) as client:
            print(f"\n> {QUESTION}\n\n[with speculation]")
            fast, fast_rate = ask(client, draft_tokens=None)
            print("[without]")
            plain, plain_rate = ask(client, draft_tokens=0)
    same = fast.token_ids == plain.token_ids
    print(f"With speculation:    {fast_rate:5.1f} tokens/s ({fast.speculation.acceptance_rate:.0%} of drafts kept)")
    print(f"Without speculation: {plain_rate:5.1f} tokens/s")
    print(
        f"Speed-up: {fast_rate / max(plain_rate, 1e-9):.2f}x. The answers are {'identical' if same else 'DIFFERENT'}."
    )
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except SpecserveError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
