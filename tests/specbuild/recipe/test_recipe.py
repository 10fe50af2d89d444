from pathlib import Path

import pytest

import specbuild
from specbuild.errors import RecipeError
from specbuild.recipe import load_recipe
from support.commands import cli

CLEAN = """\
name: chat
backend: cpu
target:
  model: org/big  # the café model
  revision: 0123456
draft:
  model: org/small
limits:
  max_seq_len: 2048
"""


def load(tmp_path, content, **keywords):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(path, **keywords)


def test_only_the_backend_and_the_target_are_needed(tmp_path):
    recipe = load(tmp_path, "backend: cpu\ntarget:\n  model: Org/My-Model_1.7B\ndraft:\nlimits:\n  # max_seq_len: 9\n")
    assert (recipe.model_name, recipe.draft) == ("my-model_1.7b", None)
    assert (recipe.speculation.max_draft_tokens, recipe.limits.max_batch_size) == (8, 8)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n  ", "\n\t"),
        CLEAN.replace("\n  ", "\n\t", 1),
        CLEAN.replace("\n  ", "\n    ").replace("    revision", "\trevision"),
        CLEAN.replace("\n  ", "\n\xa0\xa0"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN.replace(": ", ":\xa0").replace("\n", "\xa0\n"),
        CLEAN.replace("  #", "\t#").replace(": ", ": \t"),
        CLEAN.replace("cpu", "CPU"),
        f"```yaml\n{CLEAN}```\n",
        CLEAN.replace("2048", '"2048"'),
        CLEAN.replace("2048", "2_048"),
        f"---\n{CLEAN}\n\n---\n",
        CLEAN.replace("target:", "target: &big").replace("org/small", "org/small\n  <<: *big\n  revision: ~"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


def test_text_that_looks_like_something_else_stays_text(tmp_path):
    recipe = load(tmp_path, CLEAN.replace("chat", "no"))
    assert (recipe.name, recipe.target.revision) == ("no", "0123456")


def test_folders_are_relative_to_the_recipe_or_home(tmp_path, monkeypatch):
    for folder in ("mödels/big", "home/small"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    recipe = load(tmp_path, "backend: cpu\ntarget: {model: mödels/big}\ndraft: {model: ~/small}")
    assert (recipe.target.model, recipe.draft.model) == (str(tmp_path / "mödels/big"), str(tmp_path / "home/small"))


def test_all_errors_come_at_once_with_file_line_and_nearest_key(tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text(
        "name: ../up\nbackend: cpu\ntarget:\n  modle: org/big\n  quantization: fp8\n  tensor_parallel: 2\n"
        "draft: org/small\nmax_seq_len: 9\nlimits:\n  max_batch_size: 0\n  max_batch_size: many\n"
    )
    lines = cli("build", path, "--out", tmp_path / "out", status=2).stderr.splitlines()
    expected = [
        (1, "name: '../up' cannot name a folder"),
        (3, "target.model is missing"),
        (4, "target.modle is not a recipe key. Did you mean model?"),
        (5, "target.quantization: 'fp8' is not one of the cpu backend's: none, int8"),
        (6, "target.tensor_parallel: '2' does not apply to the cpu backend"),
        (7, "draft is 'org/small', but must be a section"),
        (8, "max_seq_len is not a recipe key. It belongs under"),
        (11, "limits.max_batch_size is 'many', but must be a valid integer"),
        (11, "max_batch_size is already set on line 10"),
    ]
    assert len(lines) == 1 + len(expected)
    for line, (number, text) in zip(lines[1:], expected, strict=True):
        assert line.startswith(f"  {path}:{number}: {text}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "backend is missing"),
        ("- a list", "a set of keys"),
        ("backend: cpu\ntarget: [", r"recipe.yaml:2: cannot read this YAML"),
        (
            "backend: gpu\ntarget: {model: a/b}",
            "backend is 'gpu', but must be 'tensorrt', 'llmapi', .* or 'cpu'",
        ),
        ("backend: cpu\ntarget: {model: ./gone}", "neither a hub id.*nor a folder"),
        ("backend: cpu\ntarget: {model: recipe.yaml}", "is a file"),
        ("backend: cpu\ntarget: {model: ., revision: v1}", "only to a hub model"),
        ("backend: cpu\ntarget: {model: a/b, token: hf_secret}", r"set HF_TOKEN(?!.*hf_secret)"),
        ("version: 2\nbackend: cpu\ntarget: {model: a/b}", "upgrade specserve"),
        ("backend: cpu\n---\nbackend: cpu", "second document"),
        ("a: &a [*a]", "too deeply nested"),
        (b"\x00\x01\x02", "line 1 has a zero byte, so it is not UTF-8 text"),
    ],
)
def test_bad_recipes_are_explained(tmp_path, content, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, content)


def test_the_backend_can_be_given_from_outside(tmp_path):
    assert load(tmp_path, "backend: other\ntarget: {model: a/b}", backend="cpu").backend == "cpu"


def test_the_example_recipes_are_valid():
    examples = list((Path(specbuild.__file__).parent / "recipes").glob("*.yaml"))
    assert examples
    for recipe in map(load_recipe, examples):  # Each one speculates, and says how.
        assert recipe.draft or "prompt_lookup" in recipe.speculation.model_fields_set


def test_the_values_of_engine_args_keep_their_types(tmp_path):
    arguments = "{enforce_eager: true, block_size: 32, share: 0.5, tag: '32', nested: {sizes: [1, 2]}}"
    (tmp_path / "recipe.yaml").write_text(f"backend: vllm\ntarget: {{model: org/model}}\nengine_args: {arguments}\n")
    expected = {"enforce_eager": True, "block_size": 32, "share": 0.5, "tag": "32", "nested": {"sizes": [1, 2]}}
    assert load_recipe(tmp_path / "recipe.yaml").engine_args == expected
