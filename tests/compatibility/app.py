"""A program written against release 0.1.0. It takes a server's address and a prompt, and prints what it sees."""

import asyncio
import json
import socket
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict

import specserve
from specserve import AsyncClient, Client, Reply, SpecserveError

GREEDY = {"max_tokens": 16, "end_id": -1}
ENDLESS = {"max_tokens": 30000, "end_id": -1, "draft_tokens": 0}


def answer(reply):
    return {"text": reply.text, "ids": reply.token_ids, "finish": reply.finish_reason, "usage": asdict(reply.usage)}


def streamed(chunks):
    reply, rounds = Reply.from_chunks(chunks), [chunk.round for chunk in chunks if chunk.round]
    return answer(reply) | {
        "first_has_prompt_tokens": chunks[0].prompt_tokens == reply.usage.prompt_tokens,
        "rounds_add_up": 0 < sum(each.accepted for each in rounds) == reply.speculation.accepted,
    }


def failure(call, *arguments, **options):
    """The release's gateway reads the field from a refusal's first word, and knows a full context by a phrase."""
    try:
        call(*arguments, **options)
    except specserve.InvalidRequest as error:
        return ["InvalidRequest", str(error).split()[0], "limits.max_seq_len" in str(error)]
    except SpecserveError as error:
        return [type(error).__name__]
    return None


def overloaded(url):
    with Client(url, retries=0) as client, ExitStack() as streams:
        for _ in range(client.describe().max_batch_size):
            next(streams.enter_context(closing(client.stream("Hello", **ENDLESS))))
        return failure(client.generate, "Hello")


def unavailable():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{deaf.getsockname()[1]}", retries=0) as client:
            return failure(client.generate, "Hello")


async def without_blocking(url, prompt):
    async with AsyncClient(url) as client:
        await client.wait_until_ready()
        await client.check_health()
        chunks = [chunk async for chunk in client.stream(prompt, **GREEDY, draft_tokens=3)]
        return {
            "async describe": asdict(await client.describe()),
            "async generate": answer(await client.generate(prompt, **GREEDY)),
            "async stream": streamed(chunks),
        }


def observe(url, prompt):
    seen = {"version": specserve.__version__, "package": specserve.__file__}
    with Client(url) as client, Client(url, secret="not-the-secret") as stranger:
        client.wait_until_ready()
        client.check_health()
        sampled = [client.generate(prompt, **GREEDY, temperature=0.9, top_k=40, top_p=0.9, seed=7) for _ in range(2)]
        seen |= {
            "describe": asdict(client.describe()),
            "generate": answer(client.generate(prompt, **GREEDY)),
            "generate many": [answer(reply) for reply in client.generate_many([prompt] * 2, **GREEDY)],
            "stream": streamed(list(client.stream(prompt, **GREEDY, draft_tokens=3))),
            "chat": asdict(client.generate([{"role": "user", "content": "Hello"}], **GREEDY).usage),
            "seed": [sampled[0].seed, sampled[0].token_ids == sampled[1].token_ids],
            "long text": failure(client.generate, "x" * 33000),
            "long chat": failure(client.generate, [{"role": "user", "content": "x" * 33000}]),
            # The first is one token too long, and the second never reaches the tokenizer.
            "no room to answer": failure(client.generate, "x" * 32768)[::2],
            "long input_ids": failure(client.generate, "", input_ids=[40] * 33000)[::2],
            # Only the server knows the vocabulary, so these two are not refused by the client itself.
            "bad end_id": failure(client.generate, prompt, end_id=10**6),
            "bad input_ids": failure(client.generate, "", input_ids=[10**6])[0],
            "bad messages": failure(client.generate, [{"role": "user"}]),
            "wrong secret": failure(stranger.generate, prompt),
            "no server": unavailable(),
        }
        seen |= asyncio.run(without_blocking(url, prompt))
        seen["timeout"] = failure(client.generate, "Hello", **ENDLESS, timeout=0.2)
    deadline = time.monotonic() + 30
    while True:  # The request that timed out may hold its slot a little longer.
        try:
            return seen | {"full queue": overloaded(url)}
        except specserve.Overloaded:
            assert time.monotonic() < deadline
            time.sleep(0.05)


if __name__ == "__main__":
    print(json.dumps(observe(sys.argv[1], json.loads(sys.argv[2]))))
