"""What the build cache holds, and removing some of it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache, read_json

UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Stored:
    key: str
    kind: str
    label: str
    size: int
    last_used: float


def stored_entries(cache: Cache) -> list[Stored]:
    """Least recently used first."""
    found = []
    for home in cache.entries.glob("*"):
        if re.fullmatch("[0-9a-f]{24}", home.name):
            with suppress(FileNotFoundError):  # a build or another prune has just removed it
                found.append(_stored(home))
    return sorted(found, key=lambda entry: entry.last_used)


def prune_entries(cache: Cache, used_before: float | None, max_bytes: float | None) -> list[Stored]:
    entries = stored_entries(cache)
    total = sum(entry.size for entry in entries if entry.kind != UNFINISHED)
    removed = []
    for entry in entries:
        finished = entry.kind != UNFINISHED
        stale = used_before is not None and entry.last_used < used_before
        if (not finished or stale or (max_bytes is not None and total > max_bytes)) and cache.remove(
            entry.key, finished
        ):
            removed.append(entry)
            total -= entry.size if finished else 0
    return removed


def _stored(home: Path) -> Stored:
    if record := read_json(home / "entry.json"):
        size = sum(file["size"] for file in record["files"].values())
        return Stored(home.name, record["inputs"]["kind"], record["label"], size, (home / "entry.json").stat().st_mtime)
    size = sum(path.lstat().st_size for path in home.rglob("*") if not path.is_dir())
    return Stored(home.name, UNFINISHED, "in use, or left by a killed build", size, home.stat().st_mtime)
