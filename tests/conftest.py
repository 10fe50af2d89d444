import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.checkpoints import write_checkpoint

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # At the default, much of the time goes on walking the objects of torch and transformers.

# Many tests build with an empty cache of their own. With the compiler's cache shared, only the first waits for it.
for name in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"):
    os.environ.setdefault(name, str(Path(__file__).parents[1] / ".pytest_cache/zig"))

# Tests start programs from a process that has gRPC's threads. By default gRPC starts those again in the forked child,
# where now and then one finds its files closed, and aborts the child before it has run the program.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Without a GPU, OpenAI's Triton runs kernels in its interpreter. It reads this as it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if Path("/dev/nvidiactl").exists() else "1")


def pytest_collection_modifyitems(items):
    """Slow files start first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow") or item.get_closest_marker("full")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECSERVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def machine(tmp_path, cache_folder):
    """Stand-ins for GPUs and TensorRT-LLM."""
    from support.machines import GpuMachine

    with GpuMachine(tmp_path / "machine").active() as machine:
        yield machine


@pytest.fixture(scope="session")
def public_folder(tmp_path_factory):
    """pytest closes its folders to other users, which would make a checkpoint in one private."""
    (folder := tmp_path_factory.mktemp("models")).chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def tiny_target(public_folder):
    return write_checkpoint(public_folder / "tiny-target")


@pytest.fixture(scope="session")
def tiny_draft(public_folder):
    return write_checkpoint(public_folder / "tiny-draft", noise=0.15)


@pytest.fixture(scope="session")
def tiny_repository(tmp_path_factory, tiny_target, tiny_draft):
    from support.commands import build_repository  # tests/runtime also runs where the package is not installed

    limits = {"max_seq_len": 32768, "max_batch_size": 4}
    return build_repository(tmp_path_factory.mktemp("tiny"), tiny_target, tiny_draft, limits=limits)
