"""Every family with every drafter gives plain decoding's tokens, whatever else the engine is doing."""

import asyncio
import json
from contextlib import aclosing

import numpy as np
import pytest

from specserve.runtime.api.manifest import Manifest
from specserve.runtime.api.options import Options
from specserve.runtime.backends.loading import load_generator
from specserve.runtime.engine.scheduler import Scheduler
from support.checkpoints import sentencepiece_tokenizer, write_checkpoint
from support.commands import build_repository
from support.current_models import write_small
from support.fitted_heads import write_head_for

FAMILIES = ["smollm3", "phi-4-mini", "gemma-3", "gemma-4 e2b", "qwen3.5", "lfm2"]
QUICK = [("qwen3.5", "mtp"), ("lfm2", "model"), ("gemma-4 e2b", "eagle3")]
CASES = [
    pytest.param(family, drafter, marks=[] if (family, drafter) in QUICK else pytest.mark.full)
    for family in FAMILIES
    for drafter in ("lookup", "prediction", "model", "another tokenizer", "eagle3", *["mtp"] * (family == "qwen3.5"))
]
TEXT = np.random.default_rng(0).integers(0, 94, 200).tolist()
# A bias towards a few tokens makes the answers repeat themselves, so that even a random drafter is sometimes right.
BIAS = json.dumps(dict.fromkeys(TEXT[:3], 12.0))


def draft_for(folder, target, drafter):
    if drafter == "eagle3":
        return write_head_for(target, folder, "eagle3")
    if drafter == "another tokenizer":
        return write_checkpoint(folder, tokenizer=sentencepiece_tokenizer(["the"]))
    return target if drafter == "model" else None  # By default it is in int4, and so is often wrong.


async def answer(generator, options, patience=None):
    """Its tokens and its chunks. With `patience`, the caller leaves after so many chunks."""
    chunks = []
    async with aclosing(generator.answer(generator.prepare("", Options(**options)))) as stream:
        async for chunk in stream:
            chunks.append(chunk)
            if len(chunks) == patience:
                break
    return [token for chunk in chunks for token in chunk.token_ids], chunks


@pytest.mark.parametrize(("family", "drafter"), CASES)
def test_answers_are_plain_decodings_under_load_cancels_preemption_and_reuse(
    tmp_path, monkeypatch, caplog, family, drafter
):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preempted.append(1) or preempt(self))
    write_small(target := tmp_path / "target", family)
    keys = {"limits": {"max_seq_len": 160, "max_batch_size": 4}, "speculation": {"built_in_head": drafter == "mtp"}}
    repository = build_repository(tmp_path, target, draft_for(tmp_path / "draft", target, drafter), **keys)
    monkeypatch.setattr("specserve.runtime.backends.cpu.cache.pages_for", lambda *_: 2)  # 8 pages for 4 slots
    generator = load_generator(repository, Manifest.read(repository), triton=None)
    asked = [
        {"input_ids": (*TEXT[:52], *TEXT[60 + n : 64 + 2 * n]), "max_tokens": 60, "end_id": -1, "logit_bias": BIAS}
        | ({"temperature": 0.8, "top_p": 0.95, "seed": n} if n % 2 else {})
        for n in range(6)
    ]

    async def run():
        plain = [
            await answer(generator, each | {"draft_tokens": 0, "reuse_prefix": False, "cache_salt": "own"})
            for each in asked
        ]
        for options, (_, chunks) in zip(asked, plain, strict=True) if drafter == "prediction" else ():
            text = "".join(chunk.text for chunk in chunks)
            options["prediction"] = f"{text[:20]}an edit{text[30:]}"
        alone = [await answer(generator, each) for each in asked[:2]]
        lengths = [
            each | {"draft_tokens": length} for each, length in zip(asked, [None, None, 3, 5, None, 2], strict=True)
        ]
        _, *loaded = await asyncio.gather(
            answer(generator, asked[0], patience=3), *(answer(generator, each) for each in lengths)
        )
        return [tokens for tokens, _ in plain], alone + loaded

    plain, found = asyncio.run(run())
    generator.close()
    assert [tokens for tokens, _ in found] == plain[:2] + plain
    ends = [chunks[-1] for _, chunks in found]
    assert 0 < sum(end.speculation.accepted for end in ends) < sum(end.speculation.drafted for end in ends)
    sources = {chunk.round.source for _, chunks in found for chunk in chunks if chunk.round}
    assert (drafter if drafter in ("lookup", "prediction") else "model") in sources
    assert preempted
    assert any(end.usage.cached_tokens for end in ends)
    assert not [record for record in caplog.records if record.name.startswith("specserve")]
