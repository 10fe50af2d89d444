"""How many threads an engine on the CPU should use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CONTROLLER = "cpu"  # the one that has quotas, in version 1 of cgroups


def thread_count(root: Path = Path("/")) -> int:
    """SPECSERVE_THREADS, or the physical cores that this process may use within its CPU quota."""
    if asked := os.environ.get("SPECSERVE_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"SPECSERVE_THREADS is {asked!r}; set it to a whole number from 1, or unset it.")
        return int(asked)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(root / f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in cpus}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs, for this process's cgroup and each one above it. A container sees its own group as the top."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            quota = period = ""
            if not controllers:  # version 2
                quota, _, period = _read(root / f"sys/fs/cgroup/{group}/cpu.max").partition(" ")
            elif _CONTROLLER in controllers.split(","):
                quota, period = (_read(root / f"sys/fs/cgroup/cpu/{group}/cpu.cfs_{n}_us") for n in ("quota", "period"))
            if quota.isdecimal() and period.isdecimal():  # Without a quota it is `max`, or -1.
                yield int(quota) // int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
