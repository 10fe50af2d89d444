"""The editor of `chat`, on a real pseudo-terminal."""

import json
import stat
import sys

import pytest

from support.terminals import typing_to

# It prints each message as JSON. Messages reach a model in tests/server/test_chat.py.
ECHO = """
import json, pathlib, sys
from specserve.cli.commands.chat import questions
for text in questions(["/clear", "/colour", "/exit"], pathlib.Path(sys.argv[1]) if sys.argv[1:] else None):
    print(f"<<{json.dumps(text)}>>", flush=True)
"""
READY = "\x1b[?2004h"  # The editor asks for bracketed paste each time that it starts to read.
UP, LEFT, HOME, ALT_ENTER = "\x1b[A", "\x1b[D", "\x01", "\x1b\r"


def editor(*arguments, **settings):
    return typing_to([sys.executable, "-c", ECHO, *arguments], **settings)


def message(typist):
    typist.until("<<")
    return json.loads(typist.until(">>"))


def sent(typist, keys):
    typist.until(READY)
    typist.type(keys)
    return message(typist)


def recalled(typist):
    typist.until(READY)
    typist.until(">")
    typist.type(f"{UP}\r")
    return message(typist)


@pytest.fixture(scope="module")
def typist():
    with editor() as typist:
        yield typist


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        pytest.param("\x1b[200~one\rtwo\rthree\x1b[201~\r", "one\ntwo\nthree", id="bracketed paste"),
        pytest.param("\x1b[200~one\r\x1b[201~two\r", "one\ntwo", id="typing after a paste"),
        pytest.param("one\rtwo\rthree\r", "one\ntwo\nthree", id="unmarked paste"),
        pytest.param("one\r\n\r\ntwo\r\n", "one\n\ntwo", id="unmarked paste with CRLF"),
        pytest.param("a: \\\n\tb\n/exit\n", "a: \\\n\tb\n/exit", id="unmarked paste of code"),
        pytest.param("abcdefg\r" * 300, "\n".join(["abcdefg"] * 300), id="unmarked paste of several reads"),
        pytest.param(f"one{ALT_ENTER}two\r", "one\ntwo", id="Alt-Enter"),
        pytest.param(f"wrld{LEFT * 3}o{HOME}héllo \r", "héllo world", id="editing, and Enter within the line"),
    ],
)
def test_what_is_typed_or_pasted_is_one_message(typist, keys, text):
    assert sent(typist, keys) == text


def test_the_up_arrow_recalls_a_whole_message(typist):
    sent(typist, f"one{ALT_ENTER}two\r")
    assert recalled(typist) == "one\ntwo"


def test_a_backslash_continues_the_line(typist):
    typist.until(READY)
    typist.type("one\\\r")
    typist.until("\\")
    typist.until("\x1b[K")  # The backslash is rubbed out.
    typist.type("two\r")
    assert message(typist) == "one\ntwo"


def test_tab_completes_a_command(typist):
    assert sent(typist, "/cl\t\r") == "/clear"


def test_ctrl_c_drops_the_line(typist):
    typist.until(READY)
    typist.type("never mind\x03")
    assert sent(typist, "again\r") == "again"


def test_history_is_private_and_lasts_to_the_next_run(tmp_path):
    history = tmp_path / "new/history"
    with editor(history) as typist:
        sent(typist, f"my{ALT_ENTER}secret\r")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    history.chmod(0o644)
    with editor(history) as typist:
        assert recalled(typist) == "my\nsecret"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_a_history_that_cannot_be_written_is_a_warning_and_redirected_answers_hold_no_editor(tmp_path):
    (tmp_path / "file").touch()
    with (tmp_path / "answers").open("w") as answers, editor(tmp_path / "file/history", stdout=answers) as typist:
        assert "Cannot keep the history" in typist.until(READY)
        typist.type("one\rtwo\r")
        typist.until(READY)
        typist.type("\x04")
        assert typist.process.wait(60) == 0
    assert (tmp_path / "answers").read_text() == '<<"one\\ntwo">>\n'


def test_a_paste_into_a_dumb_terminal_is_one_message():
    with editor(TERM="dumb") as typist:
        typist.until("> ")
        typist.type("one\rtwo\r")
        assert message(typist) == "one\ntwo"
