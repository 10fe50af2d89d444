"""A file that is too deep or too large gets a message with its name."""

import shutil

import click
import pytest

from specbuild.errors import RecipeError
from specbuild.recipe import load_recipe
from specserve.bench.prompts import PromptFileError, read_prompts
from specserve.cli.commands.generate import request_options
from specserve.runtime.api.manifest import FILE_NAME
from support.commands import cli, write_recipe

RECIPE = "backend: cpu\ntarget:\n  model: org/big\n"


@pytest.fixture(params=[600, 100_000], ids=["parsed but too deep to copy", "too deep to parse"])
def deep(request):
    return '{"a": ' + "[" * request.param + "]" * request.param + "}"


def refusal(*arguments, status=2):
    message = cli(*arguments, status=status).stderr
    assert "RecursionError" not in message
    return " ".join(message.split())


@pytest.mark.parametrize("name", ["p.jsonl", "p.txt", "p.csv"])
def test_prompts(tmp_path, deep, name):
    cell = deep.replace('"', '""')
    (tmp_path / name).write_text(f'id,messages\n1,"{cell}"' if name == "p.csv" else f'{{"prompt": "a"}}\n{deep}')
    with pytest.raises(PromptFileError, match=f"{name}:2: .*nested more than"):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("flag", ["--json-schema", "--tools", "--chat-template-kwargs"])
def test_a_requests_files(tmp_path, deep, flag):
    (tmp_path / "deep.json").write_text(deep)
    command = click.command()(request_options()(lambda **_: None))
    with pytest.raises(click.BadParameter, match=r"deep\.json: it is nested"):
        command.make_context("generate", [flag, str(tmp_path / "deep.json")])


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
)
def test_a_checkpoints_files(tmp_path, tiny_target, deep, name):
    model = shutil.copytree(tiny_target, tmp_path / "model")
    (model / name).write_text(deep)
    message = refusal("check", write_recipe(tmp_path, model))
    assert name in message
    assert str(model) in message


def test_a_template_in_json(tmp_path, deep):
    (tmp_path / "t.json").write_text(deep)
    message = refusal("check", write_recipe(tmp_path, "org/big", chat={"template": "t.json"}))
    assert "'t.json' cannot be read" in message
    assert "nested more than" in message


def test_a_manifest(tmp_path, tiny_target, deep):
    (out := tmp_path / "repo").mkdir()
    (out / FILE_NAME).write_text(deep)
    assert f"{out / FILE_NAME} is damaged" in refusal("serve", out, "--dry-run", status=1)
    assert f"holds {FILE_NAME}" in refusal("build", write_recipe(tmp_path, tiny_target), "--out", out)


def bomb(level):
    """Eight levels of aliases, each of which names the one before forty times."""
    return "x0: &x0 {a: b}\n" + "".join(f"x{n + 1}: &x{n + 1} {level(f'*x{n}')}\n" for n in range(8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: " + "[" * 100_000, "too deeply nested"),
        ("- " * 100_000, "too deeply nested"),
        (bomb(lambda alias: "[" + f"{alias}, " * 40 + "]"), "too large"),
        (bomb(lambda alias: "{" + f"<<: {alias}, " * 40 + "}"), "too large"),
        (bomb(lambda alias: "{" + f"same: {alias}, " * 40 + "}"), "too large"),
        ("? " + "\n  ".join(bomb(lambda alias: "[" + f"{alias}, " * 40 + "]").splitlines()) + "\n: v", "a key is a"),
        ("a: &a " + "x" * 10_000 + "\nb: [" + "*a, " * 500 + "]", "too large"),
        ("#" * 2**21 + "\n", "more than 2097152 bytes"),
    ],
    ids=["flow", "block", "lists", "merges", "one key", "as a key", "long text", "huge"],
)
@pytest.mark.timeout(60)
def test_recipes(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(RecipeError, match=rf"r\.yaml.*{message}"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize("blanks", ["\t", " \xa0", "\t "])
@pytest.mark.timeout(60)
def test_a_long_run_of_blanks_in_a_recipes_comment_is_no_work(tmp_path, blanks):
    """A search that went back over the run from each of its characters would not end."""
    (tmp_path / "r.yaml").write_text(f"{RECIPE}# a{blanks * 100_000}b\n", encoding="utf-8")
    assert load_recipe(tmp_path / "r.yaml").target.model == "org/big"
