"""Real checkpoints in float32, against transformers' greedy output."""

import pytest
import torch
import transformers

from specbuild import LocalClient

pytestmark = pytest.mark.full

PAIRS = [
    ("openai-community/gpt2", "distilbert/distilgpt2"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
]
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    "]


@pytest.mark.parametrize(("target", "draft"), PAIRS)
def test_greedy_output_equals_transformers(target, draft):
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(target), []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append([token for token in output.tolist() if token != tokenizer.eos_token_id])
    del model
    models = {role: {"model": name, "dtype": "float32"} for role, name in (("target", target), ("draft", draft))}
    with LocalClient({"backend": "torch", **models}) as client:
        for concurrency, length in ((1, 3), (2, None)):
            replies = client.generate_many(PROMPTS, concurrency=concurrency, max_tokens=10, draft_tokens=length)
            assert [reply.token_ids for reply in replies] == expected
            assert length is None or all(reply.speculation.accepted for reply in replies)
