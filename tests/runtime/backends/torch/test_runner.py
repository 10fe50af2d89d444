"""The torch backend against transformers' own `generate`, on tiny models of many kinds. On a GPU if there is one."""

import json
import re

import pytest
import torch
import transformers

from specbuild import LocalClient
from specbuild.models.sizes import sizes_of
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from specserve import SpecserveError
from specserve.runtime.api.manifest import EngineEntry
from specserve.runtime.backends.torch.linear import WeightsFirstLinear
from specserve.runtime.backends.torch.runner import TorchRunner
from specserve.runtime.engine.runner import Segment
from support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer
from support.commands import cli, write_recipe

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2}
KINDS = {
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},  # ALiBi, and no position_ids
    "gpt_neox": {"intermediate_size": 48},
    "mistral": {**LLAMA_LIKE, "sliding_window": 6},
    "gemma2": {**LLAMA_LIKE, "sliding_window": 6, "head_dim": 8},
    "mixtral": {**LLAMA_LIKE, "num_local_experts": 3},
    "phi3": LLAMA_LIKE,
}
PROMPTS = ["a", "Once upon a time", "one two one two one two " * 3]


def write_model(folder, kind, seed=0, **config):
    torch.manual_seed(seed)
    ends = {"eos_token_id": 257, "bos_token_id": 256, "pad_token_id": 258}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | ends | config)
    )
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model.eval()


def recipe(target, draft=None, **keys):
    models = {
        role: {"model": str(folder), "dtype": "float32", **keys}
        for role, folder in (("target", target), ("draft", draft))
        if folder
    }
    return {"backend": "torch", "limits": {"max_seq_len": 128, "max_batch_size": 3}, **models}


def greedy(model, prompt, count=20):
    ids = torch.tensor([byte_tokenizer().encode(prompt).ids])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        eos_token_id=[257],
    )
    return output[0, ids.shape[1] :].tolist()


def load(folder, slots=3, **settings):
    defaults = {"dtype": "float32", "device": "auto", "gpus": None, "compile": False, "trust_remote_code": False}
    return TorchRunner(folder, EngineEntry("tiny", None, ".", "none", 264, 128, settings=defaults | settings), slots)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_output_is_transformers_alone_and_batched(tmp_path, kind):
    reference = write_model(tmp_path / "target", kind, **KINDS[kind])
    write_model(tmp_path / "draft", kind, seed=1, **KINDS[kind])
    expected, options = [greedy(reference, prompt) for prompt in PROMPTS], {"max_tokens": 20, "min_tokens": 20}
    with LocalClient(recipe(tmp_path / "target", tmp_path / "draft")) as client:
        for concurrency, length in ((1, 0), (1, 3), (3, 3), (3, None)):
            replies = client.generate_many(PROMPTS, concurrency=concurrency, draft_tokens=length, **options)
            assert [reply.token_ids for reply in replies] == expected
    assert load(tmp_path / "target").batches == (kind != "bloom")


def test_a_mixed_pass_returns_transformers_tokens_and_the_hidden_states_that_are_asked_for(tmp_path):
    model, tokens = write_model(tmp_path, "mistral", **KINDS["mistral"]), list(range(40))
    expected, runner = model(torch.tensor([tokens]), output_hidden_states=True), load(tmp_path)
    runner.run([Segment(0, 0, tokens[:30], 0), Segment(2, 0, tokens[:5], 0)])
    decode, prefill, tapped = runner.run(
        [
            Segment(0, 30, tokens[30:31], 1),
            Segment(1, 0, tokens, 1),
            Segment(2, 5, tokens[5:9], 2, hidden_layers=[0, 1]),
        ]
    )
    chosen = [row.token for output in (decode, prefill, tapped) for row in output.rows]
    assert chosen == expected.logits[0, [30, 39, 7, 8]].argmax(-1).tolist()
    assert decode.hidden_states == prefill.hidden_states == []
    states = torch.stack(expected.hidden_states[:2], dim=2)[0, 5:9]
    torch.testing.assert_close(torch.stack(tapped.hidden_states).cpu(), states, atol=1e-4, rtol=0)


def test_compiled_passes_give_the_same_logits_and_no_request_compiles_again(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    eager, compiled = load(folder), load(folder, compile=True)
    passes = [
        [Segment(0, 0, list(range(70)), 1)],
        [Segment(1, 0, [5], 1)],
        [Segment(0, 70, [1, 2, 3, 4], 4), Segment(1, 1, [6], 1), Segment(2, 0, [7, 8], 1)],
        [Segment(0, 72, [9], 1), Segment(2, 2, [9], 1)],
        [Segment(1, 2, list(range(9)), 9)],
    ]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs
    for bucketing in (False, True):  # a GPU's few shapes, wherever this runs
        compiled.bucketing = bucketing
        for segments in passes:
            for ours, theirs in zip(compiled.forward(segments), eager.forward(segments), strict=True):
                assert ours == pytest.approx(theirs, abs=1e-3)
    if torch.__version__ >= "2.13":  # 2.6 ties its graphs to more of the shape
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_16_bits_and_pickled_weights_load(tmp_path):
    reference = write_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    with LocalClient(recipe(tmp_path, dtype="bfloat16")) as client:
        assert client.generate(PROMPTS[1], max_tokens=1).token_ids == greedy(reference, PROMPTS[1], 1)


def test_a_cache_that_cannot_be_rolled_back_is_refused_by_name(tmp_path):
    write_model(tmp_path, "mamba", state_size=4)
    with pytest.raises(SpecserveError, match=r"MambaForCausalLM.*cannot be rolled back"):
        LocalClient(recipe(tmp_path))
    with pytest.raises(SpecserveError, match=r"MambaForCausalLM.*cannot be rolled back"):
        load(tmp_path)


def test_a_model_that_ignores_its_cache_is_found_out_as_it_loads(tmp_path):
    write_model(tmp_path, "openai-gpt")
    with pytest.raises(SpecserveError, match=r"OpenAIGPTLMHeadModel.*cannot be rolled back"):
        load(tmp_path)


def test_missing_weights_and_missing_gpus_are_errors(tmp_path):
    write_model(tmp_path, "gpt2")
    with pytest.raises(SpecserveError, match="GPU 99"):
        load(tmp_path, gpus=[99])
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 3}))
    with pytest.raises(SpecserveError, match="lacks 12 weights"):
        load(tmp_path)


def test_tune_uses_torch_for_an_architecture_that_cpu_lacks(tmp_path):
    write_model(tmp_path / "model", "gpt2")
    file = write_recipe(tmp_path, tmp_path / "model", tmp_path / "model", backend="tensorrt")
    report = json.loads(cli("tune", file, "--limit", 2, "--max-tokens", 12, "--cost-ratio", 0.1, "--json").stdout)
    assert (report["settings"]["engine"], report["drafts"][0]["acceptance"]) == ("torch", 1)


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_from_a_config_are_close_to_the_real_ones(tmp_path, kind):
    model = write_model(tmp_path, kind, **KINDS[kind])
    sizes = sizes_of(Build(parse_recipe(recipe(tmp_path))).plan.target.checkpoint)
    matrices = [
        p.numel() for name, p in model.named_parameters() if p.ndim > 1 and not re.search("wpe|positions", name)
    ]
    assert sizes.parameters == pytest.approx(sum(matrices), rel=0.02)
    assert sizes.kv_bytes_per_token(4) == load(tmp_path).kv_bytes_per_token


@pytest.mark.parametrize("kind", [*KINDS, "cohere", "starcoder2"])
def test_a_config_that_is_silent_on_tied_embeddings_gets_transformers_default(tmp_path, kind):
    write_model(tmp_path, kind, **KINDS.get(kind, LLAMA_LIKE))
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("tie_word_embeddings", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    tied = transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings
    sizes = sizes_of(Build(parse_recipe(recipe(tmp_path))).plan.target.checkpoint)
    assert sizes.table_parameters == (1 if tied else 2) * 264 * 32


@pytest.mark.parametrize("bias", [False, True])
def test_either_order_of_a_linear_layer_gives_the_same_numbers(bias):
    layer = torch.nn.Linear(8, 5, bias)
    for x in (torch.randn(1, 1, 8), torch.randn(3, 4, 8), torch.randn(8, 2).T, torch.randn(0, 8)):
        torch.testing.assert_close(WeightsFirstLinear.forward(layer, x), layer(x))
