"""The second half of `scripts/demo`: serve a repository, and ask a few questions with and without speculation."""

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from specserve import Client, SpecserveError
from specserve.launch.endpoints import Endpoints
from specserve.launch.server import Server

# The gain depends on the text, so there is one question of each of several kinds.
QUESTIONS = (
    "Why is the sky blue, and why are sunsets red?",
    "A baker makes 14 trays of 12 rolls and sells three quarters of them. How many are left? Show the steps.",
    "Write a short email that asks my landlord to repair a leaking kitchen tap.",
    "Summarize this: The town's library closed in March for repairs to its roof. The work was due to end in June, but "
    "builders found rot in the beams, and the council had to find more money. It will now open in October, with "
    "longer hours on Saturdays and a new room for children.",
)


@dataclass
class Run:
    """The answers of one way of decoding. Tokens and seconds are counted from each answer's first chunk."""

    draft_tokens: int | None
    answers: list[list[int]] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 1e-9

    def ask(self, client: Client, question: str, show: bool) -> None:
        chunks, times = [], []
        for chunk in client.stream(
            [{"role": "user", "content": question}], max_tokens=64, draft_tokens=self.draft_tokens
        ):
            chunks.append(chunk.token_ids)
            times.append(time.perf_counter())
            print(chunk.text * show, end="", flush=True)
        self.answers.append([token for chunk in chunks for token in chunk])
        self.tokens += sum(map(len, chunks[1:]))
        self.seconds += times[-1] - times[0]

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def main(repository: Path) -> int:
    print("Starting Triton", file=sys.stderr)
    fast, plain = Run(draft_tokens=None), Run(draft_tokens=0)
    with Server(repository, Endpoints(grpc_port=0, http_port=0, metrics_port=0)) as server:
        server.wait_until_ready()
        with Client(server.endpoints.url("grpc")) as client:
            for question in QUESTIONS:
                print(f"\n> {question}\n")
                fast.ask(client, question, show=True)
                print("\n\n[timing the same without speculation]", flush=True)
                plain.ask(client, question, show=False)
    same = fast.answers == plain.answers
    print(f"\nWith speculation:    {fast.rate:5.1f} tokens/s")
    print(f"Without speculation: {plain.rate:5.1f} tokens/s")
    print(
        f"Speed-up: {fast.rate / max(plain.rate, 1e-9):.2f}x. The answers are {'identical' if same else 'DIFFERENT'}."
    )
    return 0 if same else 1


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except SpecserveError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
