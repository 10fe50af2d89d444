"""Loads a cpu engine."""

from pathlib import Path

from ...api.manifest import EngineEntry
from .runner import CpuRunner


def load_runner(folder: Path, entry: EngineEntry, slots: int) -> CpuRunner:
    return CpuRunner(folder, entry.max_seq_len, slots)
