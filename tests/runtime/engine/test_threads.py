"""The number of threads, on file systems laid out as the kernel's cgroup documentation describes."""

import os

import pytest

from specserve.runtime.engine.resources import thread_count

V1 = "12:cpuset:/\n4:cpu,cpuacct:/pods/a\n0::/pods/a\n"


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
    for name, text in {
        "proc/self/cgroup": groups,
        **siblings,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert thread_count(tmp_path) == expected
