"""Loads a model of the torch backend."""

from pathlib import Path

from ...api.manifest import EngineEntry
from .runner import TorchRunner


def load_runner(folder: Path, entry: EngineEntry, slots: int, exact: bool) -> TorchRunner:
    return TorchRunner(folder, entry, slots)
