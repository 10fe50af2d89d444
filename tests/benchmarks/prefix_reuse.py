"""Twelve chats of about 1,500 tokens, with one system prompt, take turns on running servers of the same cpu recipe.

python tests/benchmarks/prefix_reuse.py HOST:PORT [OTHER:PORT ...]

Each turn goes to every server before the next begins, and the servers must give the same answer. A turn's history is
the previous turn's prompt and answer.
"""

import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

from specserve import Client

CHATS = 12
RULES = " ".join(f"Rule {n}: answer question type {n} briefly." for n in range(1, 16))
GOODS = ("lamps", "chairs", "kettles", "ropes", "tents", "maps", "boots", "clocks")
TOWNS = ("Leeds", "Porto", "Lyon", "Turin", "Ghent", "Malmo")
QUESTIONS = ("Which town had the largest order?", "And which had the smallest?")


def first_turn(seed):
    draw = random.Random(seed)
    lines = [
        f"On day {day}, {draw.choice(TOWNS)} ordered {draw.randrange(900)} {draw.choice(GOODS)}." for day in range(78)
    ]
    ledger = f"Here is ledger {seed}.\n" + "\n".join(lines) + "\nWhat is it about?"
    return [{"role": "system", "content": RULES}, {"role": "user", "content": ledger}]


def ask(client, messages):
    """The seconds to the first token, the answer, and its usage."""
    started, stream = time.perf_counter(), client.stream(messages, max_tokens=16, timeout=600)
    chunks = [next(stream)]
    seconds = time.perf_counter() - started
    chunks += stream
    return seconds, "".join(chunk.text for chunk in chunks), chunks[-1].usage


def main(urls):
    chats, histories = [first_turn(seed) for seed in range(CHATS)], [0] * CHATS
    first, later, reused = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        clients = {url: stack.enter_context(Client(url)) for url in urls}
        for question in (*QUESTIONS, None):
            for number, chat in enumerate(chats):
                answers = set()
                for url, client in clients.items():
                    seconds, text, usage = ask(client, chat)
                    answers.add(text)
                    (later if histories[number] else first)[url].append(seconds)
                    if histories[number]:
                        reused[url].append(usage.cached_tokens / histories[number])
                assert len(answers) == 1, answers
                histories[number] = usage.prompt_tokens + usage.completion_tokens
                chat += [{"role": "assistant", "content": text}, {"role": "user", "content": question}]
    print(f"The chats end at {min(histories)} to {max(histories)} tokens.")
    for url in urls:
        ratios = [theirs / ours for ours, theirs in zip(later[urls[0]], later[url], strict=True)]
        print(
            f"{url}: first token after {statistics.median(first[url]):.2f} s in first turns, and "
            f"{statistics.median(later[url]):.2f} s in later ones, which is {statistics.median(ratios):.1f} times the "
            f"first server's ({min(ratios):.1f} to {max(ratios):.1f}). "
            f"Later turns reused {min(reused[url]):.1%} to {max(reused[url]):.1%} of their history."
        )


if __name__ == "__main__":
    main(sys.argv[1:])
