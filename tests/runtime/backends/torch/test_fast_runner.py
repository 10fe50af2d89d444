"""The fast runner against transformers, and under the real loop. On a GPU if there is one, else in the interpreter."""

import asyncio
import dataclasses

import numpy as np
import pytest
import torch

from specserve.runtime.backends.torch.fast import PAGE, attention, decoder, workspace_bytes
from specserve.runtime.backends.torch.fast import runner as fast
from specserve.runtime.engine.runner import NOT_FINITE, Segment
from support.decoders import ON_GPU, VOCAB, exact_logits, fast_runner, tiny_model
from support.scripted import ScriptedRunner, Stack, request
from support.slotted import Slotted

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, VOCAB, 400).tolist()
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SECOND_LAYER_SLIDES = {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
ARCHITECTURES = {
    "llama": {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6, "num_key_value_heads": 4},
    # Seven heads to a group leave a row of each tile empty.
    "qwen2": {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1, **SECOND_LAYER_SLIDES},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, "rope_scaling": YARN, "max_position_embeddings": 128},
}


def error(runner, expected):
    return float((runner.decoder.logits[: len(expected)].cpu() - expected).norm() / expected.norm())


def with_graphs(model, **settings):
    runner = fast_runner(model, **settings)
    runner.record_graphs()
    return runner


@pytest.mark.parametrize(
    ("kind", "dtype", "int8"),
    [
        *((kind, torch.float16, False) for kind in ARCHITECTURES),
        ("llama", torch.float16, True),
        pytest.param("qwen3", torch.bfloat16, False, marks=pytest.mark.skipif(not ON_GPU, reason="numpy lacks it")),
    ],
)
def test_logits_are_transformers_after_a_rejected_draft_and_in_a_mixed_pass(monkeypatch, kind, dtype, int8):
    if not ON_GPU:  # With small pages, a short sequence goes round all the splits of attention.
        for module in (attention, decoder, fast):
            monkeypatch.setattr(module, "PAGE", 16)
        monkeypatch.setattr(attention, "SPLITS", 2)
    length, model = 390 if ON_GPU else 36, tiny_model(kind, dtype=dtype, **ARCHITECTURES[kind])
    runner, expected = Slotted(fast_runner(model, max_seq_len=400, int8=int8)), exact_logits(model, TOKENS[:length])
    runner.decoder.cache.fill_(torch.nan)  # An earlier request may have left anything there.
    runner.run([Segment(2, 0, [*TOKENS[: length - 5], 9, 9], 0)])
    runner.run([Segment(0, 0, TOKENS[:3], 1), Segment(2, length - 5, TOKENS[length - 5 : length], 2)])
    bound = 0.04 if int8 else 4 * torch.finfo(dtype).eps
    assert bound / 20 < error(runner, expected[[2, length - 2, length - 1]]) < bound


def test_sequences_share_the_pages_of_a_prefix_and_a_batch_may_exceed_the_largest_graph(cuda):
    model, shared = tiny_model(), PAGE + 3
    runner = with_graphs(model)
    (prompt,) = runner.run([Segment(0, 0, TOKENS[: shared + 2], 7)])
    assert [row.token for row in prompt.rows] == exact_logits(model, TOKENS[: shared + 2])[-7:].argmax(1).tolist()
    runner.copy_pages([1], [5])
    runner.run([Segment(1, shared, [7], 1, pages=(0, 5)), Segment(0, shared + 2, [8], 1)])
    contexts = [*TOKENS[:shared], 7], [*TOKENS[: shared + 2], 8]
    assert error(runner, torch.stack([exact_logits(model, each)[-1] for each in contexts])) < 0.004
    runner.run([Segment(0, shared + 1, [5], 1, pages=(0, 5))])  # A slot goes on with the pages of another.
    assert error(runner, exact_logits(model, [*contexts[0], 5])[-1:]) < 0.004
    with pytest.raises(ValueError, match="beyond max_seq_len"):
        runner.run([Segment(0, 128, [1], 1)])


def test_the_text_is_the_same_at_any_draft_length_and_load(cuda):
    """The reference is the same loop on transformers' logits, with the host's sampler and no speculation."""
    model, count = tiny_model(), 40 if ON_GPU else 7
    sampled = {"temperature": 0.9, "top_p": 0.9, "top_k": 30, "repetition_penalty": 1.3, "seed": 5}
    requests = [request(TOKENS[:3], max_tokens=count), request([*TOKENS[:2], 4, 4], max_tokens=count, **sampled)]
    reference = Stack(ScriptedRunner(lambda context: exact_logits(model, context)[-1].numpy(), VOCAB))
    # The third would end at once, but for `min_tokens`.
    end = reference.run(request(TOKENS[:2], max_tokens=1))[0]
    requests.append(request(TOKENS[:2], end_ids=end, max_tokens=count, min_tokens=4))
    expected = reference.run_together(requests)

    stack = Stack(with_graphs(model), with_graphs(tiny_model(noise=0.05), int8=True))

    def at(length, asked):
        return dataclasses.replace(asked, options=dataclasses.replace(asked.options, draft_tokens=length))

    async def served(lengths):
        return await asyncio.gather(*(stack.served(at(*pair)) for pair in zip(lengths, requests, strict=True)))

    for lengths in [(2, 4, 3), (0, None, None), *([(8, 1, 5), (None,) * 3] if ON_GPU else [])]:
        assert asyncio.run(served(lengths)) == expected
    tokens, _, chunks = stack.run(at(3, requests[0]))
    assert tokens == expected[0]
    assert sum(chunk.round.accepted for chunk in chunks if chunk.round) >= count // 3
    assert not stack.fallbacks


def test_the_penalties_count_the_tokens_of_a_cached_prefix():
    """The bias makes token 5 the best unless it is penalized, and another request has used the slot in between."""
    stack, options = Stack(fast_runner(tiny_model())), {"logit_bias": '{"5": 30}', "repetition_penalty": 100}
    cold, other, warm = (stack.run(request([first, 6, 7], max_tokens=1, **options)) for first in (5, 9, 5))
    assert (warm[0], warm[2][0].cached_tokens) == (cold[0], 2)
    assert other[0] == [5] != cold[0]


@pytest.mark.skipif(ON_GPU, reason="The stand-in counts the calls.")
def test_a_round_waits_once_and_replays_a_graph_for_each_step(cuda):
    stack = Stack(with_graphs(tiny_model()), with_graphs(tiny_model()))
    cuda.calls.clear()
    _, _, chunks = stack.run(request([1], max_tokens=9, draft_tokens=3))
    assert [(chunk.round.drafted, chunk.round.accepted) for chunk in chunks[1:]] == [(3, 3), (3, 3)]
    assert cuda.calls == {"wait": 1 + 2, "replay": 1 + 2 * (3 + 1)}
    assert stack.draft.cost.measured


def test_a_draft_with_other_ids_or_no_finite_logits_cannot_change_the_text():
    model, larger = tiny_model(), tiny_model(seed=1, vocab_size=VOCAB + 64)
    larger.lm_head.weight[:VOCAB] = 0  # It drafts only ids that the target lacks.
    stack, expected = Stack(fast_runner(model), fast_runner(larger), prompt_lookup=False), [1, 2]
    for _ in range(3):
        expected.append(int(exact_logits(model, expected)[-1].argmax()))
    assert stack.run(request([1, 2], max_tokens=3, draft_tokens=1))[0] == expected[2:]
    assert not stack.fallbacks
    stack.draft.runner.decoder._final_gain.fill_(torch.nan)
    assert stack.run(request([1, 2], max_tokens=3, draft_tokens=2))[0] == expected[2:]
    assert stack.fallbacks == [1]
    assert stack.draft.runner.run([Segment(0, 0, [1], 1)])[0].rows[0].token == NOT_FINITE


def test_the_memory_plan_knows_what_the_runner_allocates():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4000}
    runner = fast_runner(tiny_model(**sizes), max_seq_len=1024, kv_tokens=2048)
    assert runner.decoder.cache.nbytes == 2048 * runner.kv_bytes_per_token == 2048 * 2 * 2 * 64 * 2
    owners = runner.decoder, runner.decoder._attention, runner.sampler
    held = [*runner.decoder._buffers, *(each for owner in owners for each in vars(owner).values())]
    buffers = [each for each in held if torch.is_tensor(each) and len(each) in (256, 1024) and each.ndim > 1]
    assert 0.85 < sum(each.nbytes for each in buffers) / workspace_bytes(256, 1024, 4, 64, 4000) <= 1
