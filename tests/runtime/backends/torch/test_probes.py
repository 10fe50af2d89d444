"""A health probe leaves a conversation's cached prefix alone, even in a cache with a single slot."""

import asyncio

import pytest

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.api.options import Options
from specserve.runtime.backends.loading import load_generator
from support.commands import build_repository

pytestmark = pytest.mark.slow

CHAT = "".join(chr(97 + index * index % 26) for index in range(1500))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_turn_after_a_probe_computes_only_its_new_tokens(tmp_path, tiny_target, backend):
    limits = {"max_seq_len": 1536, "max_batch_size": 1}
    root = build_repository(tmp_path, tiny_target, backend=backend, limits=limits)
    generator = load_generator(root, Manifest.read(root), triton=None)

    async def ask(prompt, is_probe=False, **options):
        options = Options(max_tokens=1 if is_probe else 4, end_id=-1, **options)
        chunks = [chunk async for chunk in generator.generate(prompt, options, is_probe=is_probe)]
        return chunks[-1].usage.cached_tokens, [each.logprob for chunk in chunks for each in chunk.logprobs or ()]

    async def converse():
        _, expected = await ask(CHAT + "ok", logprobs=0, cache_salt="another")
        await ask(CHAT)
        for _ in range(3):
            await ask("Hello", is_probe=True)
        assert len(expected) == 4
        assert await ask(CHAT + "ok", logprobs=0) == (1500, pytest.approx(expected, abs=1e-4))

    try:
        asyncio.run(converse())
    finally:
        generator.close()
