"""The threads and the memory that an engine on the CPU may use, within its cgroup's and its process's limits."""

import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import DTypeLike

HEADROOM_BYTES = 2**29  # beside the weights and the KV caches, for the buffers of a pass and for requests

# The files of a cgroup with its memory limit, in versions 2 and 1, and the fields of `memory.stat` that count against
# it. The rest of its usage is cached files, which the kernel drops when it needs the room.
_MEMORY_FILES = {
    "memory.max": ("anon", "shmem", "file_mapped"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem", "total_mapped_file"),
}


def thread_count(root: Path = Path("/")) -> int:
    """SPECSERVE_THREADS, or the physical cores that this process may use within its CPU quota."""
    if asked := os.environ.get("SPECSERVE_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"SPECSERVE_THREADS is {asked!r}; set it to a whole number from 1, or unset it.")
        return int(asked)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in _cpus()}
    return min(len(cores), cpu_count(root))


def cpu_count(root: Path = Path("/")) -> int:
    """The logical CPUs that this process may use within its CPU quota."""
    counts = [len(_cpus())]
    for group in _cgroups(root, "cpu"):
        limit = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(number.isdecimal() for number in limit):  # Without a quota, the first is `max` or -1.
            counts.append(int(limit[0]) // int(limit[1]))
    return max(1, min(counts))


def _cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def memory_limit(root: Path = Path("/")) -> int:
    """The most bytes that this process could have: the least of the machine's, its cgroups' and `ulimit -v`."""
    return min([_address_limit(root), *(limit for limit, _ in _memory_limits(root))])


def cache_memory(root: Path = Path("/")) -> int:
    """How many bytes the KV caches may fill, now that the weights are loaded."""
    return _less_headroom(min((limit - used for limit, used in _memory_limits(root)), default=sys.maxsize))


def cache_address_space(root: Path = Path("/")) -> int:
    """How many bytes one KV cache may reserve under `ulimit -v`. Half is left for a model that loads after it."""
    return _less_headroom(_address_limit(root) - 1024 * _fields(root / "proc/self/status").get("VmSize", 0)) // 2


def _less_headroom(available: int) -> int:
    return max(available - HEADROOM_BYTES, available // 2, 0)


def _address_limit(root: Path) -> int:
    found = re.search(r"Max address space +(\d+)", _read(root / "proc/self/limits"))
    return int(found[1]) if found else sys.maxsize


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The machine's memory and each cgroup's limit, with how much of it is in use. Only Linux reports them."""
    if "MemAvailable" in (machine := _fields(root / "proc/meminfo")):
        yield 1024 * machine["MemTotal"], 1024 * (machine["MemTotal"] - machine["MemAvailable"])
    for group in _cgroups(root, "memory"):
        for name, counted in _MEMORY_FILES.items():
            if (limit := _read(group / name)).isdecimal():
                usage = _fields(group / "memory.stat")
                yield int(limit), sum(usage.get(field, 0) for field in counted)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's cgroup, and of each one above it. A container sees its own group as the top."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names no controllers.
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                yield root / f"sys/fs/cgroup/{controller if controllers else ''}/{group}"


def _fields(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


class LazyArray:
    """Zeros that take memory only where they are written."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
        size = np.dtype(dtype).itemsize * math.prod(shape)
        self._map = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE") and Path("/sys/kernel/mm/transparent_hugepage").exists():
            self._map.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would also commit the unused end of each head.
        self.array = np.frombuffer(self._map, dtype).reshape(shape)

    def discard(self, start: int, size: int) -> None:
        """Give back the memory of these bytes, as far as they fill whole pages of the system's."""
        start, end = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if hasattr(mmap, "MADV_DONTNEED") and end > start:
            self._map.madvise(mmap.MADV_DONTNEED, start, end - start)
