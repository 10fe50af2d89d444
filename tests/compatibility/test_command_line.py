"""Every command, flag, argument, default and variable of the release is kept."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import specbuild
import specserve
from compatibility.pins.command_line import describe_commands, differences
from compatibility.release import COMMITS, recorded
from support.commands import SPECSERVE, main


@pytest.mark.parametrize("version", COMMITS)
def test_commands_flags_and_defaults_are_kept(version):
    # Without a secret that port is still 8000, and CHANGELOG.md says what to do with one.
    changed = ["specserve serve --http-port has the default None, not 8000"]
    assert list(differences(recorded("commands", version), describe_commands())) == changed


def test_every_variable_is_still_named_in_the_source():
    """Click knows only two of them. The tests of the cache and of the servers set most of the others."""
    sources = [path for package in (specserve, specbuild) for path in Path(package.__file__).parent.rglob("*.py")]
    named = {name for path in sources for name in re.findall(r'"(_?SPECSERVE_[A-Z_]+)"', path.read_text("utf-8"))}
    assert set(recorded("variables")) <= named


def test_the_thread_count_is_still_read_from_its_variable(stored):
    command = [*SPECSERVE, "generate", "--recipe", stored / "repositories/cpu", "Hello"]
    done = subprocess.run(command, env={**os.environ, "SPECSERVE_THREADS": "many"}, capture_output=True, text=True)
    assert done.returncode
    assert "SPECSERVE_THREADS" in done.stderr


def test_a_completion_script_that_was_saved_still_gets_answers(monkeypatch):
    for name, value in {
        "_SPECSERVE_COMPLETE": "bash_complete",
        "COMP_WORDS": "specserve gat",
        "COMP_CWORD": "1",
    }.items():
        monkeypatch.setenv(name, value)
    assert "plain,gateway" in CliRunner().invoke(main, prog_name="specserve").stdout
