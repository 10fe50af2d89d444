"""What each release left in the folder of its version, which `recording` writes, and a way to run its code."""

import json
import os
import tarfile
from pathlib import Path

FIRST, SECOND = "0.1.0", "0.2.0"
COMMITS = {FIRST: "4bf2a4c", SECOND: "7a0cf6e"}
RECORDED_IN = "/recorded"  # It stands in the fixtures for the folder in which they were written.


def folder_of(version):
    return Path(__file__).parent / version


def archive_of(version):
    return folder_of(version) / "stored.tar.xz"


def recorded(name, version=FIRST):
    return json.loads((folder_of(version) / f"{name}.json").read_text(encoding="utf-8"))


def unpack(folder, version=FIRST):
    """The archive holds models, recipes, repositories, engines, a cache, and the release's source."""
    with tarfile.open(archive_of(version)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def environment_of(source, *more):
    """For a process in which the packages under `source` hide the installed ones."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [source / "build", source / "serve", *more]))}
