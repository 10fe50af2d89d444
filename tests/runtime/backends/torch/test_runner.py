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
from support.checkpoints import byte_tokenizer
from support.commands import cli, write_recipe
from support.transformers_models import KINDS, LLAMA_LIKE, load, write_model

pytestmark = pytest.mark.slow

PROMPTS = ["a", "Once upon a time", "one two one two one two " * 3]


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


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_output_is_transformers_alone_and_batched(tmp_path, kind):
    reference = write_model(tmp_path / "target", kind, **KINDS[kind])
    write_model(tmp_path / "draft", kind, seed=1, **KINDS[kind])
    expected, options = [greedy(reference, prompt) for prompt in PROMPTS], {"max_tokens": 20, "min_tokens": 20}
    with LocalClient(recipe(tmp_path / "target", tmp_path / "draft")) as client:
        for concurrency, length in ((1, 0), (1, 3), (3, 3), (3, None)):
            replies = client.generate_many(PROMPTS, concurrency=concurrency, draft_tokens=length, **options)
            assert [reply.token_ids for reply in replies] == expected


def test_16_bits_and_pickled_weights_load(tmp_path):
    reference = write_model(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    with LocalClient(recipe(tmp_path, dtype="bfloat16")) as client:
        assert client.generate(PROMPTS[1], max_tokens=1).token_ids == greedy(reference, PROMPTS[1], 1)


def test_a_cache_that_cannot_be_rolled_back_is_refused_by_name(tmp_path):
    write_model(tmp_path, "rwkv")
    with pytest.raises(SpecserveError, match=r"RwkvForCausalLM, which keeps a recurrent state"):
        LocalClient(recipe(tmp_path))
    with pytest.raises(SpecserveError, match=r"RwkvForCausalLM.*cannot be rolled back"):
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
