"""Prompt files, as people save them."""

import csv
import io
import json
import random

import pytest

from specserve.bench.prompts import PromptFileError, read_prompts, spread_evenly, with_later_turns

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
        ("p.csv", CSV.replace("\n", "\r")),
        ("p.txt", CSV.replace("y,", "y\t").replace('t,"', 't\t"').replace('e,"', 'e\t"').encode("utf-16")),
        ("p", f"My prompts\n\n{CSV}"),
        ("p.csv", CSV.replace("y,", "y, ").replace(',"', ', "')),
        ("p.jsonl", "".join(f"\ufeff{lines([row])}" for row in ROWS)),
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
        ('"Best" prompts, 2020\nid,prompt\n1,a\n', ["a"]),
        ("Prompt, question, and more\nid;prompt\n1;a\n", ["a"]),
        ("Prompts\ntext\na\n", ["a"]),
        ("question,expected answer\nWhy?,text\n", ["Why?"]),
        ("\ufeffprompt,category\nOne,a\n\ufeffprompt,category\nTwo,b\n", ["One", "Two"]),
        ("| prompt | category |\n|:--|---|\n| Name a colour | art |\n", ["Name a colour"]),
        ('prompt\n"    x = 1\n    y = 2"\n', ["    x = 1\n    y = 2"]),
        ('id,prompt\n1,"  x = ""a"" "\n2,  b \n', ['  x = "a" ', "b"]),
        ('prompt\nTranslate, "Hi" to French\nSay, "a\nb"\n', ['Translate, "Hi" to French', 'Say, "a', 'b"']),
        ('prompt,completion\n"Hi", there\nBye," now"\n', ["Hi", "Bye"]),
        ("cost, EUR;prompt\n1,5;a\n", ["a"]),
        ('"long\nname";prompt\n1;a\n', ["a"]),
    ],
)
def test_the_header_is_told_from_titles_and_from_data(tmp_path, capsys, content, expected):
    assert [prompt.text for prompt in read(tmp_path, "p.csv", content)] == expected
    assert capsys.readouterr().err == ""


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
        ("p.xlsx", b"PK\x03\x04\x00", "line 1 has a zero byte"),
        ("p.csv", "a,b\n1,2\n", "no column named prompt"),
        ("p.csv", "input,type\nHi,chat\nWhy?,question\nBye,chat\n", "p.csv:3: .*header, or a row of a table"),
        ("p.csv", "input,type\nHi,chat\nHello,question\nBye,chat\n", "p.csv:3: .*header, or a row of a table"),
        ("p.csv", "question,Why is the sky blue?\nart,Name a colour\n", "p.csv:1: .*header, or a row of a table"),
        ("p.csv", "prompt,\nHello, how are you?\n", "p.csv:2: 2 cells under a header of 1"),
        ("p.csv", "prompt,category\nHello, how are you?\n", "p.csv:2: 'Hello, how are you.' may be one cell or two"),
        ("p.csv", "id,prompt,category\n1,a,b\nHello,chat\n", "p.csv:3: only 2 of the header's 3 cells"),
        ("p.csv", "prompt,category\nOne\nmore line,chat\n", "p.csv:2: only 1 of the header's 2 cells"),
        ("p.csv", "prompt,category\nName one,art\ncategory,prompt\ncode,Sort\n", "p.csv:3: .*a second header"),
        ("p.csv", "text,notes\na,b\nnotes,text\nc,d\n", "p.csv:3: .*a second header"),
        ("p.csv", "prompt,category\na,b\nnotes,prompt\nc,d\n", "p.csv:3: .*a second header"),
        ("p.csv", "Prompt\nid;prompt\n1;a\n", "p.csv:2: .*a second header.*title"),
        ("p.csv", "Type,text,\nid,prompt,category\n1,a,b\n", "p.csv:2: .*a second header"),
        ("p.csv", "prompt,text\n,An answer\nWhy?,question\n", "p.csv:1: the columns prompt and text could each"),
        ("p.csv", "prompt,prompt\na,b\n", "p.csv:1: the columns prompt and prompt could each"),
        ("p.csv", "prompt,system,System\na,b,\n", "p.csv:1: two columns are named 'system'"),
        ("p.csv", "prompt,category\n,chat\n", "p.csv:2: .*has no prompt"),
        ("p.csv", "question,context\nWhy?,\nWho?,Ann did.\n", "p.csv:3: context is 'Ann did.', which would not be"),
        ("p.csv", "id,turns\n1,Hello\n", "p.csv:2: turns must be a JSON list"),
        ("p.jsonl", 'My prompts\n{"prompt": "a"}\n', "p.jsonl:1: not valid JSON.*'My prompts'.*no title"),
        ("p.txt", 'My prompts\n{"prompt": "a"}\n', "p.txt:1: not valid JSON.*'My prompts'.*no title"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "p.jsonl:1: .*'prompt' is given twice"),
        ("p.jsonl", '{"prompt": 42}', "p.jsonl:1: prompt is 42, but must be text"),
        ("p.json", '[\n{"prompt": "a"},\n{"id": 2}\n]', "p.json:1: record 2: .*has no prompt"),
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


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "System Prompt,question,answer\nBe brief.,Why?,So\n"),
        ("p.jsonl", lines([{"system": "Be brief.", "prompt": "Why?", "input": "", "tools": []}])),
        ("p.jsonl", lines([{"system": "Be brief.", "messages": [turn("user", "Why?"), turn("assistant", "So")]}])),
        ("p.jsonl", lines([{"prompt": "Why?", "messages": [turn("system", "Be brief."), turn("user", "Why?")]}])),
    ],
)
def test_a_records_system_message_is_sent(tmp_path, name, content):
    assert [p.messages for p in read(tmp_path, name, content)] == [[turn("system", "Be brief."), turn("user", "Why?")]]


@pytest.mark.parametrize(
    ("field", "record"),
    [
        *((field, {"prompt": "a", field: "b"}) for field in ("input", "context", "instruction", "text", "option_a")),
        ("prompt", {"prompt": "a", "Prompt": "b"}),
        ("prompt", {"prompt": "b", "messages": [turn("user", "a")]}),
        ("turns", {"turns": ["b"], "messages": [turn("user", "a")]}),
        ("tools", {"messages": [turn("user", "a")], "tools": [{"name": "clock"}]}),
        ("system", {"messages": [turn("system", "a"), turn("user", "b")], "system": "c"}),
    ],
)
def test_a_part_of_a_prompt_that_would_be_left_out_is_refused(tmp_path, field, record):
    with pytest.raises(PromptFileError, match=f"p.jsonl:2: {field} is .*would not be sent"):
        read(tmp_path, "p.jsonl", lines([{"prompt": "a"}, record]))


def test_each_later_turn_follows_the_answers_so_far(tmp_path):
    prompts = read(tmp_path, "p.jsonl", lines([{"turns": ["a", "b", "c"], "category": "x"}, {"turns": ["d"]}]))
    every = with_later_turns(prompts, lambda prompt: prompt.messages[-1]["content"].upper())
    assert [("".join(p.text.split()), p.category) for p in every] == [
        ("a", "x"),
        ("aAb", "x"),
        ("aAbBc", "x"),
        ("d", "all"),
    ]
    assert [message["role"] for message in every[1].messages] == ["user", "assistant", "user"]


def test_a_subset_of_the_built_in_prompts_is_spread_through_them():
    prompts = read_prompts()
    assert spread_evenly(prompts, 4) == prompts[::4]
    assert len({prompt.category for prompt in prompts}) == 6
