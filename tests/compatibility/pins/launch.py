"""The command that `serve --dry-run` prints."""

import re
import shlex
from pathlib import Path

from support.commands import cli

_OF_THE_MACHINE = ("PATH=", "LD_LIBRARY_PATH=", "PYTHONPATH=", "GLIBC_TUNABLES=", "--backend-directory=")


def launch_words(repository):
    """Its words, less those that depend on the machine or are random."""
    cd, folder, _, *words = shlex.split(cli("serve", repository, "--dry-run").stdout)
    assert (cd, Path(folder)) == ("cd", repository)
    kept = (Path(word).name if word.startswith("/") else word for word in words if not word.startswith(_OF_THE_MACHINE))
    return [re.sub(r"[0-9a-f]{32}", "RANDOM", word) for word in kept]
