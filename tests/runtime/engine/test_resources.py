"""Threads and memory, on file systems laid out as the kernel's cgroup documentation describes."""

import os

import pytest

from specserve.runtime.engine.resources import cache_address_space, cache_memory, memory_limit, thread_count

V1 = "12:cpuset:/\n4:cpu,cpuacct:/pods/a\n0::/pods/a\n"


def lay_out(root, groups, in_cgroups, others):
    files = {"proc/self/cgroup": groups, **others, **{f"sys/fs/cgroup/{k}": v for k, v in in_cgroups.items()}}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def v1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 8),
        ("0::/\n", {"cpu.max": "350000 100000"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b\n", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "200000 100000"}, 2),
        (V1, v1("pods/a", -1), 8),
        (V1, v1("pods/a", 400_000), 4),
        (V1, v1("pods/a", -1) | v1("pods", 500_000), 5),
        (V1, v1(".", 200_000), 2),  # A container has its own group mounted at the top, under the host's name for it.
        ("", {}, 8),
    ],
)
def test_it_is_the_physical_cores_within_the_tightest_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.delenv("SPECSERVE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
    }
    lay_out(tmp_path, groups, files, siblings)
    assert thread_count(tmp_path) == expected


GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal:       {64 * 2**20} kB\nMemFree:  5 kB\nMemAvailable:   {40 * 2**20} kB\n"}
USED_V2 = f"anon {2 * GIB}\nfile {5 * GIB}\nshmem 0\nfile_mapped {GIB}\n"
USED_V1 = f"cache {5 * GIB}\nrss 1\ntotal_cache {5 * GIB}\ntotal_rss {3 * GIB}\n"


@pytest.mark.parametrize(
    ("groups", "files", "limit", "for_caches"),
    [
        ("0::/\n", {"memory.max": "max", "memory.stat": USED_V2}, 64, 39.5),
        ("0::/\n", {"memory.max": 8 * GIB, "memory.stat": USED_V2}, 8, 4.5),
        ("0::/a/b\n", {"a/b/memory.max": 32 * GIB, "a/memory.max": 6 * GIB, "a/memory.stat": USED_V2}, 6, 2.5),
        ("0::/\n", {"memory.max": 7 * GIB // 2, "memory.stat": USED_V2}, 3.5, 0.25),
        ("0::/\n", {"memory.max": 2 * GIB, "memory.stat": USED_V2}, 2, 0),
        ("9:memory:/a\n", {"memory/a/memory.limit_in_bytes": 9223372036854771712}, 64, 39.5),
        ("9:memory:/a\n", {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": USED_V1}, 8, 4.5),
    ],
)
def test_the_caches_get_what_the_tightest_memory_limit_leaves(tmp_path, groups, files, limit, for_caches):
    lay_out(tmp_path, groups, files, MACHINE)
    assert (memory_limit(tmp_path) / GIB, cache_memory(tmp_path) / GIB) == (limit, for_caches)


def test_a_limit_on_address_space_counts_what_is_mapped_already(tmp_path):
    limits = f"Max locked memory  8388608  8388608  bytes\nMax address space         {8 * GIB}   unlimited   bytes\n"
    lay_out(tmp_path, "", {}, MACHINE | {"proc/self/limits": limits, "proc/self/status": f"VmSize:\t {3 * 2**20} kB"})
    assert (memory_limit(tmp_path) / GIB, cache_address_space(tmp_path) / GIB) == (8, 2.25)
