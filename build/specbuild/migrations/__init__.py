"""Brings what earlier releases stored into the form that this one runs. The originals are only ever read."""

from pathlib import Path

GRAPH_FILE = "model.onnx"


def is_format_1(folder: Path) -> bool:
    """Whether this is a cpu engine for `cpu_engine` to convert. That module is slow to import."""
    return (folder / GRAPH_FILE).exists()
