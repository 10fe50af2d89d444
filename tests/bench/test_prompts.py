"""Prompt files, as people save them."""

import csv
import io
import json
import random

import pytest

from specserve.bench.prompts import PromptFileError, read_prompts, spread_evenly

TEXTS = ['Say "hé", twice; please.', "Two\nlines"]
CSV = 'category,prompt\nchat,"Say ""hé"", twice; please."\ncode,"Two\nlines"\n'
ROWS = [{"category": name, "prompt": text} for name, text in zip(("chat", "code"), TEXTS, strict=True)]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", CSV),
        ("p.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("p.csv", CSV.encode("cp1252")),
        (
            "p.csv",
            "sep=;\n"
            + CSV.replace("category,prompt", " Category ; Prompt ;").replace('t,"', 't;"').replace('e,"', 'e;"')
            + ";;\n",
        ),
        ("p.csv", f"```csv\n{CSV}```\n"),
        ("p.csv", "Prompts,\n,\n" + CSV + "\n\n"),
        ("p.tsv", CSV.replace("y,", "y\t").replace('t,"', 't\t"').replace('e,"', 'e\t"').encode("utf-16")),
        ("p.jsonl", "\ufeff" + lines(ROWS).replace("}\n", "}\r\n\r\n")),
        ("p.txt", lines(ROWS)),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.jsonl", lines({"category": r["category"], "turns": [r["prompt"], "Again"]} for r in ROWS)),
        (
            "p.jsonl",
            lines({"category": r["category"], "messages": [{"role": "user", "content": r["prompt"]}]} for r in ROWS),
        ),
    ],
)
def test_every_form_reads_the_same(tmp_path, name, content):
    assert [{"category": p.category, "prompt": p.text} for p in read(tmp_path, name, content)] == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",prompt,category\n0,a,poem\n1,b,question\n2,c,text\n3,d,prompt\n", ["a", "b", "c", "d"]),
        (",text\n0,question\n1,b\n", ["question", "b"]),
        ("prompt\nHello, you\ntext\nA title, text, and more\n", ["Hello, you", "text", "A title, text, and more"]),
        ("prompt\none; text; two\na|b\n", ["one; text; two", "a|b"]),
        ('prompt\n"Fill in:\nid;prompt;category"\n', ["Fill in:\nid;prompt;category"]),
        ("Prompts\n\nprompt\na\n", ["a"]),
        ("Prompts\nid;question\n1;a, b\n", ["a, b"]),
        ("Type,text,\nid,prompt,category\n1,a,b\n", ["a"]),
        ("cost, EUR;prompt\n1,5;a\n", ["a"]),
        ('"long\nname";prompt\n1;a\n', ["a"]),
    ],
)
def test_the_header_is_told_from_titles_and_from_data(tmp_path, content, expected):
    assert [prompt.text for prompt in read(tmp_path, "p.csv", content)] == expected


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("A title\nprompt\na\n", "is on line 2, so the lines above it are skipped"),
        ("prompt\na\nprompt\nb\n", "repeats its header"),
        ("Prompts\ntext\na\n", "If it is a title, remove it"),
    ],
)
def test_a_line_that_could_be_read_another_way_gets_a_note(tmp_path, capsys, content, note):
    read(tmp_path, "p.csv", content)
    assert note in capsys.readouterr().err


def test_tables_read_back_as_they_were_written(tmp_path):
    texts = [*TEXTS, "text", "question", "a;b|c\td", "It's 1,000", "'a','b'", "Fill in:\nid,prompt,category"]
    draw = random.Random(0)
    for _ in range(300):
        names = draw.sample(["prompt", "category", "id", "notes, more", "a;b"], 5)
        names = [""] * draw.randrange(2) + [name for name in names if name in ROWS[0] or draw.random() < 0.4]
        rows = [{name: draw.choice(texts) for name in names} for _ in range(draw.choice([1, 3, 30]))]
        titles = draw.choice([[], [["Prompts"]], [["Report, 2020"], []], [["Exported", "2020"], []]])
        writer = csv.writer(file := io.StringIO(), delimiter=draw.choice(",;\t|"), quoting=draw.randrange(2))
        writer.writerows([*titles, names, *(row.values() for row in rows)])
        found = [(prompt.text, prompt.category) for prompt in read(tmp_path, "p.csv", file.getvalue())]
        assert found == [(row["prompt"], row["category"]) for row in rows], file.getvalue()


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    assert [p.text for p in read(tmp_path, "p.txt", "\ufeffFirst, one\r\n\r\n {second} \r\n")] == [
        "First, one",
        "{second}",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n \n", "holds no prompts"),
        ("p.xlsx", b"PK\x03\x04\x00", "not a text file"),
        ("p.csv", "a,b\n1,2\n", "no column named prompt"),
        ("p.csv", "input,type\nHi,chat\nWhy?,question\nBye,chat\n", "p.csv:3: .*header, or data like line 2"),
        ("p.csv", "prompt,\nWhy?,question\nBye,chat\n", "p.csv:2: .*header, or data like line 1"),
        ("p.csv", "prompt,prompt\na,b\n", "p.csv:1: two columns are named prompt"),
        ("p.csv", 'id,prompt\n1,Hi\n2,"Never closed\n3,Bye\n', "p.csv:3: a quote is never closed"),
        ("p.csv", "prompt\nHello,chat\n", "p.csv:2: 2 cells.*name every column"),
        ("p.csv", "id,prompt\n1,Hello, you\n", r"p.csv:2: 3 cells.*double quotes"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": }\n', "p.jsonl:2: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"input": "b"}\n', "p.jsonl:3: .*has no prompt"),
        ("p.jsonl", '{"messages": [{"content": "a"}]}', "p.jsonl:1: .*role"),
    ],
)
def test_bad_files_name_the_line(tmp_path, name, content, message):
    with pytest.raises(PromptFileError, match=message):
        read(tmp_path, name, content)


def test_a_subset_of_the_built_in_prompts_is_spread_through_them():
    prompts = read_prompts()
    assert spread_evenly(prompts, 4) == prompts[::4]
    assert len({prompt.category for prompt in prompts}) == 6
