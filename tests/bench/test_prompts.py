"""Prompt files, as people save them."""

import json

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
