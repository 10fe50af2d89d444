"""Control characters from users and models stay text on a terminal, and a pipe gets an answer as it was written."""

import ast
import io
import json
import logging
import subprocess
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specserve import Chunk, ServerError, Speculation, ToolCall, Usage
from specserve.cli import progress
from specserve.cli import tables as figures
from specserve.cli.terminal import LineEnds, prepare_streams, visible
from specserve.client import BlockingClient
from specserve.launch.triton import ServerLog
from support.commands import SPECSERVE, cli, write_recipe
from support.terminals import HOSTILE, HOSTILE_AS_TEXT, on_a_terminal, terminal, unstyled

ROOT = Path(__file__).parents[2]
ORDINARY = "tab\there\n👩\u200d👩\u200d👧 ❤\ufe0f שלום\u200f می\u200cخواهم\u061c\u200e C:\\new"
AWKWARD = st.text(st.sampled_from(f"{HOSTILE}\r\n\ud83d") | st.characters())


class Reciter(BlockingClient):
    """A model that says what a test chooses, one character at a time."""

    timeout = 1

    def __init__(self, text="", reasoning="", calls=(), error=None):
        self.chunks = [*(Chunk("", [0], reasoning=c) for c in reasoning), *(Chunk(c, [0]) for c in text)]
        self.chunks.append(Chunk("", [], "stop", Usage(1, 1), Speculation(), seed=0, tool_calls=list(calls)))
        self.error = error

    def describe(self):
        return SimpleNamespace(name=HOSTILE, chat=True)

    def wait_until_ready(self, timeout=60):
        pass

    def close(self):
        pass

    def _start(self, prompt, options, stream):
        if self.error:
            raise self.error
        yield from self.chunks


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    return lambda **script: monkeypatch.setattr("specserve.client.Client", lambda **_: Reciter(**script))


def controls(text):
    reordering = ("LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI")
    found = {c for c in text if unicodedata.category(c) in ("Cc", "Cs") or unicodedata.bidirectional(c) in reordering}
    return found - {"\n", "\t"}


def assert_is_text(shown, times=1):
    assert not controls(unstyled(shown))
    assert unstyled(shown).count(HOSTILE_AS_TEXT) == times, shown


def test_exactly_the_controls_are_escaped():
    characters = [chr(code) for code in range(0x10000)]
    assert {c for c in characters if visible(c) != c} == controls(characters)
    assert (visible(HOSTILE), visible(ORDINARY)) == (HOSTILE_AS_TEXT, ORDINARY)


@given(st.lists(AWKWARD))
def test_a_stream_is_shown_as_its_whole_text_would_be(pieces):
    ends = LineEnds()
    assert "".join([*(visible(ends.joined(piece)) for piece in pieces), visible(ends.rest())]) == visible(
        "".join(pieces)
    )


@pytest.mark.parametrize("command", [["generate", "Hello"], ["chat"], ["chat", "--colour"]])
def test_an_answer_and_its_reasoning_stay_text(model, command):
    model(text=f"{HOSTILE}\r\n{ORDINARY}\r", reasoning=f"{HOSTILE}\r\nso")
    shown = unstyled(on_a_terminal(*command))
    assert f"{HOSTILE_AS_TEXT}\nso\n{HOSTILE_AS_TEXT}\n{ORDINARY}\\r\n" in shown
    assert not controls(shown)


@pytest.mark.parametrize("command", [["generate", "Hello"], ["chat"]])
def test_a_pipe_gets_the_answer_byte_for_byte(model, command):
    text = f"\x1b[31m{HOSTILE}\r\n{ORDINARY}\r"
    model(text=["\x1b[31m", *text.removeprefix("\x1b[31m")])  # Click would remove a colour that comes in one piece.
    assert cli(*command, stdin="Hello\n").stdout_bytes == f"{text}\n".encode()


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_json_keeps_its_value_on_any_terminal_and_in_a_pipe(model, encoding):
    text = f"{HOSTILE}{ORDINARY}\ud83d"
    model(calls=[ToolCall("1", text, text)])
    for arguments, find in ((["--json"], lambda got: got["tool_calls"][0]), ([], lambda got: got["function"])):
        shown = on_a_terminal("generate", "Hello", *arguments, encoding=encoding).partition("\n")[0]
        piped = cli("generate", "Hello", *arguments).stdout
        assert not controls(shown)
        assert find(json.loads(shown))["name"] == find(json.loads(piped))["name"] == text
        assert "\u202e" in piped


def test_what_a_terminal_cannot_encode_is_escaped(model):
    model(text="é日\ud83d")
    assert on_a_terminal("generate", "Hello", encoding="latin-1").startswith("é\\u65e5\\ud83d\n")


def test_a_servers_error_and_a_models_name_stay_text(model):
    model(error=ServerError(HOSTILE))
    assert_is_text(on_a_terminal("generate", "Hello", status=1))
    assert_is_text(on_a_terminal("chat"), times=2)


def test_a_recipes_key_a_path_and_a_usage_error_stay_text(tmp_path, tiny_target):
    recipe = write_recipe(tmp_path, tiny_target, **{HOSTILE: 1})
    assert_is_text(on_a_terminal("check", recipe, status=2))
    assert_is_text(on_a_terminal("check", f"{HOSTILE}.yaml", status=2))
    assert_is_text(on_a_terminal("doctor", HOSTILE, status=2))
    assert_is_text(cli("check", recipe, status=2).stderr)


def test_a_traceback_stays_text():
    done = subprocess.run([*SPECSERVE, "check", "--debug", f"{HOSTILE}.yaml"], capture_output=True)
    assert b"Traceback" in done.stderr
    assert_is_text(done.stderr.decode())


def test_a_printed_path_is_text_on_a_terminal_and_exact_in_a_pipe(tmp_path, tiny_target):
    init = ("init", "--target", tiny_target, "--backend", "cpu", "--force", "--out", tmp_path / f"{HOSTILE}\udce9")
    assert_is_text(on_a_terminal(*init), times=2)
    assert cli(*init).stdout_bytes == bytes(init[-1]) + b"\n"


def test_the_cache_listing_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / HOSTILE))
    assert_is_text(on_a_terminal("cache"))


def test_a_table_stays_text_and_keeps_its_columns():
    """Categories and the names of drafts reach the terminal in these tables."""
    with terminal() as shown:
        table = figures.table(HOSTILE, "requests")
        table.add_row(HOSTILE, "123")
        figures.print_all(table, HOSTILE)
    assert_is_text(shown[0], times=3)
    header, _, row = unstyled(shown[0]).splitlines()[1:4]
    assert header.index("requests") == row.index("123")


def test_progress_stays_text():
    with terminal() as shown:
        list(progress.track([1], HOSTILE))
    assert HOSTILE_AS_TEXT in shown[0]
    assert "\x1b[2J" not in shown[0]


def test_tritons_log_and_a_librarys_log_stay_text():
    with terminal() as shown:
        ServerLog(io.BytesIO(f"E0101 00:00:00.0 1 a.cc:1] {HOSTILE}\n".encode()), verbose=True).reason()
        prepare_streams()
        logging.Logger("without a handler").warning(HOSTILE)
    assert_is_text(shown[0], times=2)


def test_no_other_module_prints_for_itself():
    printers = set()
    for path in (path for top in ("serve", "build") for path in (ROOT / top).rglob("*.py")):
        source = "" if "runtime" in path.relative_to(ROOT).parts else path.read_text()  # It has no terminal.
        calls = ast.walk(ast.parse(source)) if "echo(" in source or "print(" in source else ()
        for call in (ast.unparse(node) for node in calls if isinstance(node, ast.Call)):
            if call.startswith(("click.echo(", "click.secho(", "print(")) and not call.startswith("print(visible("):
                printers.add(path.relative_to(ROOT).as_posix())
    assert printers == {"serve/specserve/cli/terminal.py"}
