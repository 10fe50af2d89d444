"""Bytes become the right text, or there is a message."""

import io
import json
import random
import socket
from types import SimpleNamespace

import click
import pytest
import yaml

from specbuild.backends.tensorrt.conversion import calibration_samples
from specbuild.deploy.building import recipe_files
from specbuild.errors import RecipeError
from specbuild.recipe import load_recipe
from specserve.bench.prompts import PromptFileError, read_prompts
from specserve.cli.commands.chat import questions
from specserve.cli.commands.generate import request_options
from specserve.cli.commands.options import read_secret
from specserve.cli.text_files import NotText, read_text, text_of
from support.commands import cli

RUSSIAN = "Напиши короткое стихотворение про осень.\nПочему небо голубое?\n"
JAPANESE = "秋についての短い詩を書いてください。\n空はなぜ青いのですか？\n"
RECIPE = "backend: cpu\ntarget:\n  model: {}\n"


def saved(tmp_path, data, name="p.txt"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "a", "Café 👩‍💻\n" + RUSSIAN + JAPANESE])
def test_unicode_with_a_mark_is_read_without_a_word(tmp_path, capsys, encoding, text):
    assert read_text(saved(tmp_path, ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding))) == text
    assert capsys.readouterr().err == ""


def test_valid_utf8_is_never_taken_for_anything_else(capsys):
    pieces = [*"aZ \n\t\x1b\x7f\x85\xa0é€“→✓😀\u200b\ue000\ufffdЖ語", "{[(*&^%$#@!", "+/v8", "\x1b$B", "~{"]
    pieces += ["# coding: cp1251\n", '<meta charset="shift_jis">']
    draw = random.Random(0)
    texts = ["", *pieces, *("".join(draw.choices(pieces, k=draw.choice([2, 5, 40]))) for _ in range(150))]
    assert [text for text in texts if text_of(text.encode(), "p.txt") != text] == []
    assert capsys.readouterr().err == ""


def option(flag, path):
    command = click.command()(request_options()(lambda **_: None))
    return command.make_context("generate", [flag, str(path)]).params[flag[2:].replace("-", "_")]


def typed_to_chat(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape"))
    return list(questions([], None))


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ("One\r\nTwo\r\nIt’s São João".encode("cp1252"), 3),
        ("Türkiye'nin başkenti".encode("cp1254"), 1),
        ("One\rThe café".encode("mac_roman"), 2),
        (RUSSIAN.encode("cp1251"), 1),
        (JAPANESE.encode("cp932"), 1),
        ("Un café\n".encode("utf-8-sig") + b"It\x92s late\n", 2),
        (b"One\n" + "Two\n".encode("utf-16"), 2),
        ("上\nUn café\n".encode("utf-16")[:-1], 2),
        *(("A cafe\n".encode(encoding), 1) for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
        ("Привет\n".encode("utf-16-le")[:-2] + b" \0", 1),
    ],
)
def test_anything_else_is_refused_with_its_line_by_every_reader(tmp_path, monkeypatch, data, line):
    path, message = saved(tmp_path, data), f"line {line} .*is not UTF-8 text. Save it as UTF-8"
    with_template = saved(tmp_path, (RECIPE.format("org/big") + "chat: {template: p.txt}").encode(), "r.yaml")
    for error, read in [
        (PromptFileError, lambda: read_prompts(path)),
        (RecipeError, lambda: load_recipe(path)),
        (RecipeError, lambda: load_recipe(with_template)),
        (NotText, lambda: read_secret(path, None)),
        (NotText, lambda: typed_to_chat(monkeypatch, data)),
        *((click.BadParameter, lambda f=flag: option(f, path)) for flag in ("--json-schema", "--tools", "--grammar")),
    ]:
        with pytest.raises(error, match=message):
            read()


def test_the_refusal_of_standard_input_is_a_usage_error():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refusal = cli("generate", "-", "--url", f"127.0.0.1:{unused.getsockname()[1]}", stdin=b"One\nIt\x92s", status=2)
    assert "standard input: line 2 is not UTF-8 text. Save it as UTF-8." in refusal.stderr


def test_the_refusal_shows_nothing_of_a_secret(tmp_path):
    with pytest.raises(NotText) as refusal:
        read_secret(saved(tmp_path, b"hunter2\xe9hunter2"), None)
    assert "hunter2" not in str(refusal.value)
    assert refusal.value.__suppress_context__


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_chat_reads_a_pipe_however_it_was_saved(monkeypatch, encoding, end):
    data = "上 one\\\ntwo\n\ncafé\n".replace("\n", end).encode(encoding)
    assert typed_to_chat(monkeypatch, data) == ["上 one\ntwo", "", "café"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "\r\n{}\r\n\r\n", "```JSON \r\n{}\r\n```\r\n"])
def test_a_schema_reads_the_same_however_it_was_saved(tmp_path, encoding, form):
    schema = {"enum": ["café"]}
    path = saved(tmp_path, form.format(json.dumps(schema, ensure_ascii=False)).encode(encoding))
    assert json.loads(option("--json-schema", path)) == schema


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('A person\n{"type": "object"}', ":1: not valid JSON.*'A person'.*no title"),
        ("\n", "it is empty"),
        ("{\n“type”: “object”}", ":2: not valid JSON.*“type”.*straight double quotes"),
        ('{"type": "object",\n}', "not valid JSON.*comma before a closing bracket"),
    ],
)
def test_a_schema_that_is_not_json_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(click.BadParameter, match=message):
        option("--json-schema", saved(tmp_path, content.encode()))


def test_a_title_in_a_recipe_is_refused_with_the_cure(tmp_path):
    with pytest.raises(RecipeError, match="begin a title or a remark with #"):
        load_recipe(saved(tmp_path, b"My recipe\n" + RECIPE.format("org/big").encode()))


def test_blanks_that_reach_a_prompt_are_kept_or_the_recipe_is_refused(tmp_path):
    recipe = RECIPE.format("org/big") + "chat:\n  template_kwargs: {greeting: 'Note:\xa0oui'}\n"
    assert load_recipe(saved(tmp_path, recipe.encode())).chat.template_kwargs == {"greeting": "Note:\xa0oui"}
    tabbed = RECIPE.format("org/big").replace("  ", "\t") + "chat:\n\ttemplate: |\n\t\tUser: {{ messages }}\n"
    assert load_recipe(saved(tmp_path, tabbed.encode())).chat.template == "User: {{ messages }}\n"
    with pytest.raises(RecipeError, match=r":5: chat\.template has tabs.*Indent the recipe with spaces"):
        load_recipe(saved(tmp_path, tabbed.replace("User: ", "User:\t").encode()))


@pytest.mark.parametrize("name", ["p.txt", "p.CSV", "p"])
def test_a_deployments_copy_of_calibration_data_holds_the_same_prompts(tmp_path, name):
    path = saved(tmp_path, f"Title\nprompt\n{RUSSIAN}".replace("\n", "\r\n").encode("utf-16"), name)
    recipe = f"backend: tensorrt\ngpu: H100\ntarget: {{model: org/big, quantization: fp8, calibration: {name}}}\n"
    files = recipe_files(load_recipe(saved(tmp_path, recipe.encode(), "r.yaml")), mounted=())
    copy = yaml.safe_load(files["recipe.yaml"])["target"]["calibration"]
    for each in (path, saved(tmp_path, files[copy].encode(), copy)):
        assert [prompt.text for prompt in read_prompts(each)] == RUSSIAN.splitlines()


def test_a_deployment_refuses_calibration_data_that_its_build_would(tmp_path):
    saved(tmp_path, b"prompt,category\nHello\n", "p.csv")
    recipe = b"backend: tensorrt\ntarget: {model: org/big, quantization: fp8, calibration: p.csv}\n"
    with pytest.raises(PromptFileError, match=r"p\.csv:2: only 1 of"):
        recipe_files(load_recipe(saved(tmp_path, recipe, "r.yaml")), mounted=())


def test_calibration_uses_a_records_system_message_and_every_turn(tmp_path):
    path = saved(tmp_path, b'{"system": "Be brief.", "turns": ["One", "Two"]}')
    model = SimpleNamespace(spec=SimpleNamespace(calibration=path), quantization="fp8")
    assert calibration_samples(model) == ["Be brief.\n\nOne\n\nTwo"]


def test_a_code_fence_is_no_part_of_a_template(tmp_path):
    saved(tmp_path, b"```jinja\r\n{{ messages }}\r\n```\r\n", "t.jinja")
    recipe = saved(tmp_path, (RECIPE.format("org/big") + "chat: {template: t.jinja}").encode(), "r.yaml")
    assert load_recipe(recipe).chat.template == "{{ messages }}\n"
