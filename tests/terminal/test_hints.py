"""A mistyped command line works, or gets a hint that names something that exists."""

import re
import shlex
import sys
from pathlib import Path

import click
import pytest

from specbuild.recipe.starter import recipe_schema
from specserve import __version__
from specserve.cli.root import main
from support.commands import cli, write_recipe

CASES = {
    "biuld": "'build'",
    "help sevre": "'serve'",
    "cache lst": "'list'",
    "serve --secret x": "'--secret-file'",
    "chat --taget x": "'--target'",
    "chat --max_tokens 1": "'--max-tokens'",
    "serve --port 80": "`specserve serve --openai-port`",
    "serve --model org/model": "--target, or `target.model` in the recipe",
    "serve --tensor-parallel-size 2": "`target.tensor_parallel` in the recipe",
    "serve --max_model_len 9": "`limits.max_seq_len` in the recipe",
    "serve --dtype float16": "`target.dtype` in the recipe",
    "deploy recipe.yaml --gpu 2": "`target.tensor_parallel` says how many",
    "deploy repo": "`specserve push`",
    "serve org/model": "`specserve serve --target org/model`",
    "serve checkpoint": "`specserve serve --target checkpoint`",
    "serve llama3:8b": "`specserve serve --target ORG/MODEL`",
    "chat org/model": "a model with --target",
    "chat --recipe org/model": "`specserve chat --target org/model`",
    "chat repo": "a recipe with --recipe",
    "pull org/model": "`specserve chat --target org/model`",
    "generate recipe.yaml Hello": "a recipe with --recipe",
    "generate Hello there": "in quotes",
    **{f"{name} org/model": "`specserve init --target org/model`" for name in ("build", "check", "tune", "deploy")},
    **{f"{name} --draft org/model": "--draft needs --target" for name in ("serve", "chat", "generate Hello")},
    "chat --target ./checkpoint --recipe recipe.yaml": "Drop one",
    "chat --target ./checkpoint --url 127.0.0.1:1": "--target runs the models here",
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recipe(tmp_path, "./checkpoint")
    for name in ("checkpoint/config.json", "repo/manifest.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()


def error_of(line):
    return cli(*shlex.split(line), status=2).stderr.partition("Error: ")[2].strip()


def flags_of(command):
    return {flag for option in command.params for flag in option.opts if isinstance(option, click.Option)}


def exists(line):
    command = main
    for word in line.split():
        if word.startswith("-"):
            if word not in flags_of(command):
                return False
        elif isinstance(command, click.Group) and not (command := command.get_command(None, word)):
            return False
    return True


def is_a_key(key):
    schema = section = recipe_schema()
    for name in key.split("."):
        if not (section := section.get("properties", {}).get(name)):
            return False
        if reference := re.search(r"#/\$defs/(\w+)", str(section)):
            section = schema["$defs"][reference[1]]
    return True


@pytest.mark.parametrize(("line", "hint"), CASES.items(), ids=list(CASES))
def test_a_mistake_gets_the_right_hint(line, hint):
    message = error_of(line)
    assert hint in message
    assert all(exists(suggested) for suggested in re.findall(r"`specserve ([^`]+)`", message))


def test_each_flag_of_vllm_in_the_docs_is_answered_with_something_that_exists():
    table = (Path(__file__).parents[2] / "docs/migrating.md").read_text().partition("| Flag of `vllm serve`")[2]
    flags = {flag for cell in re.findall(r"(?m)^\| (.*?) \|", table) for flag in re.findall(r"`(--[\w-]+)`", cell)}
    assert len(flags) > 10
    for flag in flags:
        named = re.findall(r"`([^`]+)`", error_of(f"check {flag} x"))
        assert named, flag
        assert all(exists(name.removeprefix("specserve ")) if " " in name else is_a_key(name) for name in named), flag
    assert not any([exists("serve --port"), exists("cache clean"), is_a_key("target.gpu"), is_a_key("limit")])


@pytest.mark.parametrize(
    ("line", "wrong"),
    [
        ("xyzzy", "Did you mean"),
        ("serve checkpoint/rpeo", "hub id"),
        ("check recipes/mine.yaml", "hub id"),
        ("serve --api-key=hunter2", "hunter2"),
    ],
)
def test_no_hint_is_better_than_a_wrong_one(line, wrong):
    assert wrong not in error_of(line)


def test_help_and_version_work_as_commands():
    assert cli("help").stdout == cli("--help").stdout
    assert cli("help", "cache", "prune").stdout == cli("cache", "prune", "--help").stdout
    assert __version__ in cli("version").stdout


def test_deploy_takes_a_gpu(tmp_path):
    recipe = write_recipe(tmp_path, "org/model", backend="tensorrt")
    assert "gpu: H100" in cli("deploy", recipe, "--gpu", "H100", "--no-plan", "--allow-anonymous").stdout


def test_serve_chat_and_generate_describe_and_refuse_models_alike():
    described = [
        [option.to_info_dict() for option in main.get_command(None, name).params if option.name in ("target", "draft")]
        for name in ("serve", "chat", "generate")
    ]
    assert described[0] == described[1] == described[2] != []
    errors = {error_of(f"{name} --target 'no such thing'") for name in ("serve --dry-run", "chat", "generate Hello")}
    assert len(errors) == 1
    assert "neither a hub id" in errors.pop()


@pytest.mark.parametrize(
    ("line", "module", "extra"),
    [
        ("chat --target ./checkpoint", "tokenizers", "cpu"),
        ("generate Hello --recipe recipe.yaml", "safetensors", "cpu"),
        ("serve --target ./checkpoint --dry-run", "tokenizers", "cpu"),
        ("check recipe.yaml", "tokenizers", "cpu"),
        ("tune recipe.yaml", "tokenizers", "build"),
        ("cache", "filelock", "build"),
        ("gateway", "starlette", "openai"),
        ("push repo file:///store", "obstore", "remote"),
        ("bench --plot a.png", "matplotlib", "plot"),
    ],
)
def test_a_command_whose_extra_is_missing_names_it(monkeypatch, line, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in cli(*line.split(), status=1).stderr


def test_no_commands_summary_is_cut_short():
    assert "...\n" not in cli("--help").stdout.partition("Commands:")[2]
