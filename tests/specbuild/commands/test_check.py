"""`specserve init`, `schema` and `check`."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import specbuild
from specbuild.errors import RecipeError
from specbuild.recipe import ModelSpec, Recipe, load_recipe
from support.checkpoints import END, LLAMA_70B, TEMPLATE, write_checkpoint, write_tokenizer
from support.commands import cli, write_recipe


def check(tmp_path, config=None, spec=None, draft=None, status=0, **keys):
    target = write_checkpoint(tmp_path / "target", weights=False, **config or {})
    draft = draft is not None and write_checkpoint(tmp_path / "draft", weights=False, **draft)
    return cli(
        "check", write_recipe(tmp_path, {"model": str(target), **(spec or {})}, draft, **keys), status=status
    ).stdout


@pytest.mark.parametrize("name", ["plain", "a: b #c", "true", "0123", "modèle\xa0x"])
def test_init_writes_a_recipe_that_checks_and_fits_its_schema(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = write_checkpoint(tmp_path / name, weights=False)
    cli("init", "--target", name, "--draft", model, "--out", "deploy/recipe.yaml")
    recipe = load_recipe(tmp_path / "deploy/recipe.yaml")
    assert Path(recipe.target.model).resolve() == Path(recipe.draft.model) == model
    assert "It can be built for the cpu backend" in cli("check", "deploy/recipe.yaml").stdout
    text = (tmp_path / "deploy/recipe.yaml").read_text()
    jsonschema.validate(
        yaml.safe_load(text), json.loads((tmp_path / "deploy" / re.search(r"\$schema=(.+)", text)[1]).read_text())
    )
    assert "was left alone" in cli("init", "--target", name, "--out", "deploy/recipe.yaml", status=2).stderr


def test_the_schema_takes_the_examples_and_refuses_a_misspelling():
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").stdout))
    examples = [yaml.safe_load(path.read_text()) for path in Path(specbuild.__file__).parent.glob("recipes/*.yaml")]
    assert examples
    assert all(map(validator.is_valid, examples))
    assert not validator.is_valid({"backend": "cpu", "target": {"model": "a/b", "quantisation": "int8"}})


@pytest.mark.parametrize("backend", ["tensorrt", "llmapi", "torch"])
def test_a_model_that_does_not_fit_is_refused_with_the_sums(tmp_path, backend):
    output = check(
        tmp_path, LLAMA_70B | {"torch_dtype": "bfloat16"}, draft={}, backend=backend, gpu="A100-80GB", status=1
    )
    assert re.search(
        r"target weights 127\.\d \+ target KV cache 1\.\d \+ draft weights .* \+ headroom 4\.0 = .* of 80\.0", output
    )


@pytest.mark.parametrize(("spec", "gib"), [({"quantization": "int8"}, "63.8"), ({}, "127.5")])
def test_the_cpus_memory_is_summed(tmp_path, spec, gib):
    output = check(tmp_path, LLAMA_70B | {"torch_dtype": "bfloat16"}, spec)
    assert f"target weights {gib} + target KV cache 10.0 + headroom" in output


def test_templates_and_end_tokens_are_compared(tmp_path):
    target, draft = (write_checkpoint(tmp_path / name, weights=False) for name in ("target", "draft"))
    write_tokenizer(target, template=TEMPLATE.replace("<|end|>", "<|eot|>"))
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, 7]}))
    report = json.loads(cli("check", write_recipe(tmp_path, target, draft), "--json").stdout)
    findings = "\n".join(f"{f['level']}: {f['message']} {f['fix']}" for f in report["findings"])
    assert re.search("note: .* has another chat template", findings)
    assert "names the end tokens [7, 257], and the draft names [257, 258]" in findings
    assert re.search(r"note: .*'<\|eot\|>' \(id 258\), so that is an end token too", findings)


@pytest.mark.parametrize(
    ("backend", "arguments", "words"),
    [
        ("cpu", {"config": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}}, "`backend: torch` runs"),
        ("tensorrt", {"spec": {"tensor_parallel": 3}}, "does not split its 4 heads"),
        ("tensorrt", {"spec": {"quantization": "int8"}, "gpu": "B200"}, "B200 is SM 100"),
        (
            "torch",
            {"config": {"architectures": ["RwkvForCausalLM"], "model_type": "rwkv"}},
            "RwkvForCausalLM, which keeps a recurrent",
        ),
        ("torch", {"config": {"layer_types": ["linear_attention", "full_attention"]}}, "(linear_attention)"),
        ("torch", {"config": {"architectures": ["BertModel"]}}, "not a causal language model"),
        ("torch", {"spec": {"gpus": [0, 1], "compile": True}}, "Compile only"),
        (
            "torch",
            {"config": {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 64}},
            "64 or less",
        ),
        ("llmapi", {"spec": {"quantization": "fp8"}}, "does not quantize"),
        ("llmapi", {"spec": {"tensor_parallel": 3}}, "do not split its 4 heads"),
        ("llmapi", {"spec": {"dtype": "float16"}}, "checkpoint's own float32"),
        ("llmapi", {"config": {"vision_config": {}}}, "is multimodal"),
        ("llmapi", {"draft": {"vocab_size": 272}}, "264 and 272"),
        ("llmapi", {"draft": {"max_position_embeddings": 64}}, "cannot go on without it"),
        ("llmapi", {"config": {"auto_map": {"AutoConfig": "a.B"}}}, "may need or run"),
        ("llmapi", {"config": {"quantization_config": {"quant_method": "gptq"}}}, "quantized by gptq"),
        ("llmapi", {"config": {"quantization_config": {"quant_algo": "FP8"}}, "gpu": "A10"}, "A10 is SM 86"),
    ],
)
def test_what_check_refuses_build_refuses(tmp_path, backend, arguments, words):
    assert words in check(tmp_path, backend=backend, status=1, **arguments)
    assert words in cli("build", tmp_path / "recipe.yaml", "--out", tmp_path / "out", status=2).stderr


def test_one_line_moves_a_recipe_from_engines_to_the_llm_api(tmp_path):
    check(tmp_path, spec={"tensor_parallel": 2}, draft={}, backend="tensorrt")
    assert "It can be built for the llmapi" in cli("check", tmp_path / "recipe.yaml", "--backend", "llmapi").stdout


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@given(
    st.sampled_from(["cpu", "torch", "tensorrt", "llmapi"]),
    st.dictionaries(st.sampled_from(sorted(Recipe.model_fields)), VALUES, max_size=1),
    st.dictionaries(st.sampled_from(sorted(ModelSpec.model_fields)), VALUES, max_size=2),
)
def test_any_recipe_is_read_or_refused_with_a_line(tmp_path, backend, top, target):
    path = tmp_path / "recipe.yaml"
    path.write_text(yaml.safe_dump({"backend": backend, "target": {"model": "a/b", **target}, **top}))
    try:
        outcome = load_recipe(path).model_name
    except RecipeError as error:
        outcome = str(error)
    assert re.search(r"recipe\.yaml:\d+: ", outcome) or re.fullmatch(r"[\w.-]+", outcome)
