"""What the first release left in the folder 0.1.0, which `recording` writes, and a way to run its code."""

import json
import os
import tarfile
from pathlib import Path

COMMIT, VERSION = "4bf2a4c", "0.1.0"
FOLDER = Path(__file__).parent / VERSION
ARCHIVE = FOLDER / "stored.tar.xz"
RECORDED_IN = "/recorded"  # It stands in the fixtures for the folder in which they were written.


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def unpack(folder):
    """The archive holds models, recipes, repositories, engines, a cache, and the release's source."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def environment_of(source, *more):
    """For a process in which the packages under `source` hide the installed ones."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [source / "build", source / "serve", *more]))}
