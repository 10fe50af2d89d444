"""`specserve chat`."""

import json
import signal
import subprocess

import click
import pytest

from specserve import Chunk, Client, DraftNode, Round
from specserve.cli.commands.chat import by_source
from specserve.cli.terminal import visible
from support.commands import SPECSERVE, cli, serving, write_recipe
from support.metrics import eventually, metric
from support.terminals import HOSTILE, HOSTILE_AS_TEXT, on_a_terminal, typing_to, unstyled


@pytest.fixture(scope="module")
def server(tiny_repository):
    with serving(tiny_repository) as server:
        yield server


def turn(role, content):
    return {"role": role, "content": content}


def test_it_keeps_the_history_until_it_is_cleared(server):
    result = cli(
        "chat",
        "--url",
        server.url,
        "--max-tokens",
        12,
        "--system",
        "Be brief",
        stdin="One\\\nmore\n\nTwo\n/clear\nTwo\n/exit\nUnread\n",
    )
    with Client(server.url) as client:
        opening = [turn("system", "Be brief"), turn("user", "One\nmore")]
        first = client.generate(opening, max_tokens=12).text
        second = client.generate([*opening, turn("assistant", first), turn("user", "Two")], max_tokens=12).text
        third = client.generate([opening[0], turn("user", "Two")], max_tokens=12).text
    assert result.stdout_bytes == f"{first}\n{second}\n{third}\n".encode()
    assert result.stderr.count("tokens/s") == 3


def test_colours_mark_the_text_of_accepted_tokens(server):
    shown = cli("chat", "--url", server.url, "--max-tokens", 30, "--draft-tokens", 3, "--colour", stdin="Hello\n")
    with Client(server.url) as client:
        chunks = list(client.stream([turn("user", "Hello")], max_tokens=30, draft_tokens=3))
    assert click.unstyle(shown.stdout) == visible("".join(chunk.text for chunk in chunks)) + "\n"
    rounds = [chunk for chunk in chunks if chunk.round]
    assert all(chunk.round.accepted_characters == 0 for chunk in rounds if not chunk.round.accepted)
    plain = [chunk for chunk in rounds if chunk.text.isascii() and len(chunk.text) == len(chunk.token_ids) > 1]
    assert plain
    for chunk in plain:
        assert click.style(visible(chunk.text[: chunk.round.accepted]), fg="green") in shown.stdout
    assert "drafted tokens accepted" in shown.stderr


def test_ctrl_c_stops_the_answer_and_not_the_chat(server):
    command = [*SPECSERVE, "chat", "--url", server.url, "--max-tokens", "30000", "--min-tokens", "30000"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as chat:
        chat.stdin.write(b"Hello\n")
        chat.stdin.flush()
        chat.stdout.read(1)
        chat.send_signal(signal.SIGINT)
        eventually(lambda: metric(server, "running_requests") == 0)
        notes = chat.communicate(b"/help\n", timeout=60)[1].decode()
    assert chat.returncode == 0
    assert "/clear forgets" in notes.partition("Stopped.")[2]


def test_on_a_terminal_a_paste_is_one_prompt_ctrl_c_stops_an_answer_and_ctrl_d_leaves(server, tmp_path):
    ready = "\x1b[?2004h"
    with Client(server.url) as client:
        opening = client.generate([turn("user", "one\ntwo\nthree")], max_tokens=24, min_tokens=24).text
    command = [*SPECSERVE, "chat", "--url", server.url, "--max-tokens", 30000, "--min-tokens", 30000]
    with typing_to(command, HOME=str(tmp_path)) as typist:
        typist.until(ready)
        typist.type("\x1b[200~one\rtwo\rthree\x1b[201~\r")
        typist.until(visible(opening.rstrip("\ufffd\r")).replace("\n", "\r\n"))
        typist.type("\x03")
        typist.until("Stopped.")
        typist.until(ready)
        eventually(lambda: metric(server, "running_requests") == 0)
        typist.type("\x04")
        assert typist.process.wait(60) == 0
    assert list(tmp_path.iterdir()) == []


def test_controls_in_a_real_answer_and_in_a_category_stay_text(server, tmp_path):
    forced = ("generate", "Hello", "--url", server.url, "--choice", HOSTILE)
    assert on_a_terminal(*forced).startswith(f"{HOSTILE_AS_TEXT}\n")
    assert cli(*forced).stdout_bytes == f"{HOSTILE}\n".encode()
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Hello", "category": HOSTILE}))
    bench = ("bench", "--url", server.url, "--prompts", tmp_path / "prompts.jsonl", "--concurrency", 1)
    assert HOSTILE_AS_TEXT in unstyled(on_a_terminal(*bench, "--max-tokens", 4))


def test_target_and_draft_run_without_a_server_and_answer_as_it_does(server, tiny_target, tiny_draft):
    options = ("--max-tokens", 12, "--draft-tokens", 3)
    served = cli("generate", "Hello", "--url", server.url, *options).stdout_bytes
    here = cli("chat", "--target", tiny_target, "--draft", tiny_draft, *options, stdin="Hello\n")
    assert here.stdout_bytes == served
    assert "drafted tokens accepted" in here.stderr
    assert cli("generate", "Hello", "--target", tiny_target, "--max-tokens", 12).stdout_bytes == served


def test_a_full_context_forgets_the_oldest_turns_and_no_server_is_needed(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, limits={"max_seq_len": 120})
    notes = cli("chat", "--recipe", recipe, "--max-tokens", 8, stdin="Hello\n" * 4 + "x" * 200 + "\nHello\n").stderr
    assert "oldest 2 messages are forgotten" in notes
    assert notes.count("Error: messages has") == 1
    assert notes.count(" tokens (") == 5


def test_each_accepted_token_of_a_tree_has_the_colour_of_its_own_source():
    nodes = [(-1, "lookup", True), (-1, "model", False), (0, "lookup", True), (2, "model", True)]
    checked = Round("model", 4, 3, tree=tuple(DraftNode(*node) for node in nodes)).with_text([3, 7, 13, 18])
    parts = by_source(Chunk("one two three four", round=checked))
    assert parts == [("one two", "lookup"), (" three", "model"), (" four", "target")]
