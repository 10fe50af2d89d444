"""How many threads an engine on the CPU should use."""

import os
from pathlib import Path


def thread_count() -> int:
    """SPECSERVE_THREADS, or the physical cores that this process may use within its CPU quota."""
    if asked := os.environ.get("SPECSERVE_THREADS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise ValueError(f"SPECSERVE_THREADS is {asked!r}; set it to a whole number from 1, or unset it.")
        return int(asked)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = {_read(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in cpus}
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    allowed = int(quota) // int(period) if quota.isdecimal() else len(cores)
    return max(1, min(len(cores), allowed))


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
