"""Loads a cpu engine."""

from pathlib import Path

from ...api.manifest import EngineEntry
from .runner import OnnxRunner


def load_runner(folder: Path, entry: EngineEntry, slots: int, exact: bool) -> OnnxRunner:
    return OnnxRunner(folder, entry.max_seq_len, slots, exact)
