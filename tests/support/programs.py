"""Programs that tests run for real, and that pip cannot install."""

import os
import shutil
from pathlib import Path

import pytest

_INSTALLED = Path(__file__).parents[2] / ".venv-programs" / "bin"  # where scripts/test --full puts them


def program(name):
    """The program's path. Without it the test is skipped, unless scripts/test --full has installed it."""
    if path := shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}"):
        return path
    assert not (_INSTALLED.parent / "stamp").exists(), f"{name} is missing from {_INSTALLED}"
    pytest.skip(f"{name} is not installed. With micromamba, mamba or conda on PATH, scripts/test --full installs it.")
