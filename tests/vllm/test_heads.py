"""Each kind of head on the real vLLM, through real Triton and the client. The heads are overfitted on the answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from heads import layouts
from heads.loading import ANSWERS, FIXTURES, OVERFIT, TARGET, TARGET_LAYERS
from specserve import Client
from support.vllm import build_for_vllm, needs_vllm, serving_vllm

pytestmark = needs_vllm

GEMMA = FIXTURES / "gemma"
NEW_TOKENS = 21  # one from the prompt's pass, and then whole rounds of either four or five


def head_of(kind, folder):
    """The head's target, its folder, and the texts that it knows."""
    if kind == "assistant":
        return GEMMA / "target", GEMMA / "assistant", json.loads((GEMMA / "answers.json").read_text())
    if kind == "eagle3":  # It is a pickle in its authors' layout, as the first published heads are.
        return TARGET, layouts.original_eagle3(OVERFIT / "eagle3-plain", folder, TARGET_LAYERS, pickle=True), ANSWERS
    return TARGET, OVERFIT / kind, ANSWERS


@pytest.mark.parametrize(
    ("kind", "length", "stages"),
    [("eagle3", 3, 1), ("dflash", 3, 1), ("dspark", 4, 1), ("assistant", 3, 1), ("dspark", 4, 2)],
)
def test_a_heads_drafts_are_accepted_and_the_tokens_are_those_of_transformers(tmp_path, kind, length, stages):
    target, head, texts = head_of(kind, tmp_path / "head")
    # The head has never seen the last prompt, so there it must be overruled.
    prompts = [*(text["prompt"] for text in texts), texts[0]["prompt"][:3:-1]]
    counts = [NEW_TOKENS] * len(texts) + [6]
    # A batch of this size brings the schedule that shortens drafts under load.
    spec = {"model": str(target), "pipeline_parallel": stages}
    repository = build_for_vllm(tmp_path, spec, head, limits={"max_batch_size": 96})
    with serving_vllm(repository) as server, Client(server.url) as client, ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(
            pool.map(lambda ids, count: client.generate("", input_ids=ids, max_tokens=count), prompts, counts)
        )

    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for prompt, count, reply in zip(prompts, counts, replies, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :]
        assert reply.token_ids == expected.tolist()
    *known, unseen = (reply.speculation for reply in replies)
    total = sum(known[1:], known[0])
    assert total.drafted == length * total.rounds
    assert total.acceptance_rate > 0.9
    assert unseen.acceptance_rate < 0.5
