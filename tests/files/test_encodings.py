"""Bytes become the right text, or there is a message."""

import random

import pytest
import yaml

from specbuild.errors import RecipeError
from specbuild.recipe import load_recipe
from specserve import InvalidRequest
from specserve.access import read_secret
from specserve.bench.prompts import PromptFileError, read_prompts
from specserve.textfile import read_text, text_of
from support.commands import cli

RUSSIAN = "Напиши короткое стихотворение про осень.\nПочему небо голубое?\n"
JAPANESE = "秋についての短い詩を書いてください。\n空はなぜ青いのですか？\n"
CHINESE = "请写一首关于秋天的短诗。\n天空为什么是蓝色的？\n"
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
    pieces = [*"aZ \n\t\0\x1b\x7f\x85\xa0é€“→✓😀\u200b\ue000\ufffdЖ語", "{[(*&^%$#@!", "+/v8", "\x1b$B", "~{"]
    pieces += ["# coding: cp1251\n", '<meta charset="shift_jis">']
    draw = random.Random(0)
    texts = ["", *pieces, *("".join(draw.choices(pieces, k=draw.choice([2, 5, 40]))) for _ in range(150))]
    assert [text for text in texts if text_of(text.encode(), "p.txt") != text] == []
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(("cp1252", text) for text in ("It’s", "What’s “new”? It costs 5 €…", "¿Qué año es?", "Größe", "São João")),
        *(
            ("cp1252", text)
            for text in ("Hyvää päivää", "«\xa0Où\xa0?\xa0»", "ÉTÉ À NÎMES", "modèle", "# coding: gbk é")
        ),
        ("cp1251", RUSSIAN),
        ("cp932", JAPANESE),
        ("gb18030", CHINESE),
    ],
)
def test_a_windows_code_page_is_read_and_named_once(tmp_path, capsys, encoding, text):
    path = saved(tmp_path, text.encode(encoding))
    assert [read_text(path), read_text(path)] == [text, text]
    (note,) = capsys.readouterr().err.splitlines()
    assert f"{path} is not valid Unicode, so it was read as {encoding}," in note
    assert "Save it as UTF-8" in note


def test_utf8_with_a_stray_byte_shows_what_was_made_of_it(tmp_path, capsys):
    read_prompts(saved(tmp_path, "Describe a café.\n".encode() + b"It\x92s late.\n"))
    note = capsys.readouterr().err
    assert "'Ã© ’'" in note
    assert "stray byte" in note


@pytest.mark.parametrize("folder", ["modèles", "größe", "señal"])
def test_a_windows_1252_recipe_finds_a_folder_with_one_accent(tmp_path, folder):
    (tmp_path / folder).mkdir()
    recipe = load_recipe(saved(tmp_path, RECIPE.format(folder).encode("cp1252"), "r.yaml"))
    assert recipe.target.model == str(tmp_path / folder)


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", RUSSIAN), ("cp932", JAPANESE), ("gbk", CHINESE)])
def test_a_recipe_opens_with_comments_in_any_code_page(tmp_path, encoding, text):
    content = "".join(f"# {line}\n" for line in text.splitlines()) + RECIPE.format("org/big")
    assert load_recipe(saved(tmp_path, content.encode(encoding), "r.yaml")).target.model == "org/big"


@pytest.mark.parametrize(
    "data", ["Un café\n".encode("utf-16")[:-1], "Un café\n".encode("utf-16-le"), "A cafe\n".encode("utf-16-le")]
)
def test_damaged_text_is_refused_with_its_name(tmp_path, data):
    path = saved(tmp_path, data)
    with pytest.raises(PromptFileError, match=r"p\.txt.* not a text file.*Save it as UTF-8"):
        read_prompts(path)
    with pytest.raises(RecipeError, match=r"p\.txt.* text file"):
        load_recipe(path)


def test_the_note_shows_nothing_of_a_secret(tmp_path, capsys):
    with pytest.raises(InvalidRequest, match="printable ASCII"):
        read_secret(saved(tmp_path, b"hunter2\xe9hunter2"), None)
    note = capsys.readouterr().err
    assert "cp1252" in note
    assert "hunter2" not in note


def test_calibration_data_reaches_a_deployment_as_it_was_written(tmp_path):
    saved(tmp_path, RUSSIAN.encode("cp1251"))
    recipe = "backend: tensorrt\ngpu: H100\ntarget: {model: org/big, quantization: fp8, calibration: p.txt}\n"
    result = cli("deploy", saved(tmp_path, recipe.encode(), "r.yaml"), "--no-plan")
    maps = [each["data"] for each in yaml.safe_load_all(result.stdout) if each["kind"] == "ConfigMap"]
    assert maps[0]["target-calibration.txt"] == RUSSIAN
    assert result.stderr.count("read as cp1251") == 1
