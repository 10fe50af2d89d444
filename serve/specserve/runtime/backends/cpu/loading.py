"""Loads a cpu engine."""

from collections.abc import Sequence
from pathlib import Path

from ...api.heads import HeadEntry
from ...api.manifest import EngineEntry
from .head import CpuHeadRunner
from .runner import CpuRunner


def load_runner(folder: Path, entry: EngineEntry, slots: int, taps: Sequence[int] = ()) -> CpuRunner:
    return CpuRunner(folder, entry.max_seq_len, slots, taps=taps)


def load_head(folder: Path, entry: HeadEntry, target: CpuRunner) -> CpuHeadRunner:
    return CpuHeadRunner(folder, entry, target)
