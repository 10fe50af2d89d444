"""Heads on the fast runner, with the device's sampler. On a GPU if there is one, else in the interpreter."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from specserve.runtime.api.heads import HeadEntry, HeadShape
from specserve.runtime.backends.torch.fast import PAGE
from specserve.runtime.backends.torch.heads.runner import HeadRunner
from specserve.runtime.engine.runner import Segment
from support.decoders import ON_GPU, fast_runner, tiny_model
from support.scripted import Stack, request
from support.slotted import Slotted

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[3] / "heads/fixtures"
ANSWER = json.loads((FIXTURES / "overfit/answers.json").read_text())[0]


def test_hidden_states_are_transformers_and_are_shared_with_a_prefix(cuda):
    model, tokens = tiny_model(), list(range(PAGE + 3 if ON_GPU else 5))
    runner = Slotted(fast_runner(model, taps=[0, 1]))
    runner.record_graphs()
    runner.run([Segment(0, 0, tokens, 0)])
    runner.copy_prefix(0, 2, len(tokens) - 1)
    runner.run([Segment(2, len(tokens) - 1, [9], 1)])
    for slot, sequence in ((0, tokens), (2, [*tokens[:-1], 9])):
        ours = runner.hidden_states([(slot, 0, 2), (slot, 2, len(tokens))]).float().cpu()
        ours[:, 1] = model.float().model.norm(ours[:, 1])  # transformers gives the last state only after its norm.
        theirs = torch.stack(model(torch.tensor([sequence]), output_hidden_states=True).hidden_states, dim=2)[0]
        assert (ours - theirs).norm() / theirs.norm() < 0.004
    assert runner.kv_bytes_per_token == 2 * (2 * 2 * 16 + 2 * 64)


def shape_of(folder):
    """A build makes this, but the GPU's tests need only the runtime."""
    config = json.loads((folder / "config.json").read_text())
    layer, method = config["transformer_layer_config"], config["speculators_model_type"]
    size, base = layer["head_dim"], layer["rope_parameters"]["rope_theta"]
    return HeadShape(
        *(method, config.get("aux_hidden_state_layer_ids") or config["eagle_aux_hidden_state_layer_ids"]),
        *(layer["hidden_size"], layer["vocab_size"], config["draft_vocab_size"], layer["hidden_size"]),
        *(layer["intermediate_size"], layer["num_attention_heads"], layer["num_key_value_heads"], size),
        *([None] * layer["num_hidden_layers"], layer["rms_norm_eps"], [base ** (-n / size) for n in range(0, size, 2)]),
        qk_norm=layer["model_type"] == "qwen3",
        **{key: value for key, value in config.items() if key.startswith(("norm_", "block_", "mask_"))},
    )


@pytest.mark.parametrize("case", ["eagle3", "dflash"] if ON_GPU else ["dflash"])
def test_an_overfitted_head_is_accepted_on_the_fast_runner(case):
    folder, count = FIXTURES / "overfit" / case, 37 if ON_GPU else 5
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "target", dtype=torch.float16)
    shape = shape_of(folder)
    target = fast_runner(model.requires_grad_(False), taps=shape.taps, slots=1)
    head = HeadRunner(folder, HeadEntry(case, None, shape.method, ".", shape, target.max_seq_len), target)
    stack = Stack(target, head, prompt_lookup=False)
    tokens, _, chunks = stack.run(request(ANSWER["prompt"], max_tokens=count, draft_tokens=3))
    assert tokens == ANSWER["answer"][:count]
    assert {(chunk.round.drafted, chunk.round.accepted) for chunk in chunks[1:]} == {(3, 3)}


@pytest.mark.parametrize("case", ["eagle3-plain", "dflash-window"])
def test_the_devices_sampler_drafts_what_the_hosts_does(case):
    from support.transformers_models import load

    folder = FIXTURES / "random" / case
    shape = shape_of(folder)
    target = load(FIXTURES / "target", slots=1, taps=shape.taps)
    head = HeadRunner(folder, HeadEntry(case, None, shape.method, ".", shape, target.max_seq_len), target)
    asked, prompt = request([], temperature=0.9, top_k=20, frequency_penalty=0.5, seed=1), ANSWER["prompt"]
    target.run([Segment(0, 0, prompt, 1)])
    segments = [Segment(0, 0, prompt, 1, options=asked.options, seed=1, candidates=1, block=shape.block_tokens or 0)]
    head._sampler = None
    hosts = [row.candidates[0] for row in head.run(segments)[0].rows]
    head.sample_on_device()
    assert head._sampler
    ours = [row.candidates[0] for row in head.run(segments)[0].rows]
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(hosts), atol=1e-3, rtol=0)
