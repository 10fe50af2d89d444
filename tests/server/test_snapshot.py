"""A folder that is being served can be built again, and the running model does not change."""

import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from specbuild import LocalClient
from specserve import Client
from specserve.launch import snapshot
from specserve.launch.cleanup import scratch_folder
from specserve.launch.endpoints import Endpoints, LaunchError
from specserve.launch.server import Server
from specserve.runtime.api.manifest import RepositoryError
from specserve.runtime.backends import loading
from support.checkpoints import write_checkpoint
from support.commands import build_repository, serving
from support.leftovers import Footprint, is_running
from support.metrics import eventually

FREE = Endpoints(grpc_port=0, http_port=0, metrics_port=0)


@pytest.fixture(scope="module")
def other_target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "other", seed=1)


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The temporary folder, for this process and its children."""
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / "temp"


def answers(client):
    """The first grammar imports modules, and starts a program that is a file of the repository."""
    bound = client.generate("Hi", regex="[a-z]{12}", max_tokens=20).text
    assert re.fullmatch("[a-z]{12}", bound)
    chat = client.generate([{"role": "user", "content": "Hello"}], max_tokens=20, end_id=-1).token_ids
    return bound, chat, client.generate("Once", max_tokens=20, end_id=-1, temperature=0.8, seed=1).token_ids


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_server_keeps_its_model_when_the_folder_is_rebuilt_or_removed(
    tmp_path, tiny_target, other_target, temp, monkeypatch
):
    repository = build_repository(tmp_path, tiny_target)
    with LocalClient(repository) as local:
        expected = answers(local)
    weights, before = Path("tiny/1/target/weights.bin"), listing(repository)
    rest = sum(path.stat().st_size for path in repository.rglob("[!.]*") if path.is_file() and path.suffix != ".so")
    monkeypatch.setattr(snapshot, "COPIED_BYTES", rest - 1)  # As with a real model, the weights do not fit.

    with Server(repository, FREE) as server, Client(server.endpoints.url("grpc"), retries=0) as client:
        server.wait_until_ready()
        assert Path(f"/proc/{server.process.pid}/cwd", weights).is_symlink()
        assert listing(repository) == before
        build_repository(tmp_path, other_target, name="other")
        assert answers(client) == expected
        with LocalClient(repository) as rebuilt:
            assert answers(rebuilt) != expected
        shutil.rmtree(repository)
        client.check_health()
        assert answers(client) == expected
        assert server.wait_until_ready()
    assert list(temp.glob("specserve-*")) == []


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_local_client_keeps_its_model_when_the_folder_is_rebuilt(tmp_path, tiny_target, other_target, backend):
    repository = build_repository(tmp_path, tiny_target, backend=backend)
    with LocalClient(repository) as used, LocalClient(repository) as unused:
        expected = answers(used)
        build_repository(tmp_path, other_target, backend=backend)
        with LocalClient(repository) as rebuilt:
            assert answers(unused) == expected != answers(rebuilt)


def test_a_server_whose_folder_is_rebuilt_as_it_loads_does_not_start(tmp_path, tiny_target, other_target):
    with Server(build_repository(tmp_path, tiny_target), FREE) as server:
        build_repository(tmp_path, other_target)
        with pytest.raises(RepositoryError, match="was replaced while it was being loaded"):
            server.wait_until_ready()


@pytest.mark.parametrize("name", ["tiny", "renamed"])
def test_nor_does_a_local_client(tmp_path, tiny_target, other_target, monkeypatch, name):
    """With the same name the load succeeds, with a mix of two models. With another it fails on a missing file."""
    repository, load_runner = build_repository(tmp_path, tiny_target), loading.load_runner

    def load_after_a_rebuild(*arguments):
        build_repository(tmp_path, other_target, name=name)
        return load_runner(*arguments)

    monkeypatch.setattr(loading, "load_runner", load_after_a_rebuild)
    with pytest.raises(RepositoryError, match="was replaced while it was being loaded"):
        LocalClient(repository)


def test_what_a_server_left_when_its_watcher_was_killed_too_is_removed_by_the_next(tiny_repository, temp):
    with serving(tiny_repository) as server:
        (folder,), footprint = temp.glob("specserve-*"), Footprint(server)
        with scratch_folder():  # A running server's folder is left alone.
            assert (folder / "repository/manifest.json").exists()
        for process in [*footprint.watchers, server.process]:
            process.kill()
    eventually(lambda: not any(map(is_running, footprint.processes)))
    assert folder in footprint.left()
    with scratch_folder() as own:
        assert list(temp.glob("specserve-*")) == [own]
    assert footprint.left() == []
    assert list(tiny_repository.rglob("kernels.so"))  # A link is removed, and not what it leads to.


def test_small_files_are_copied_up_to_a_total_and_a_read_only_folder_gives_a_removable_copy(tmp_path, monkeypatch):
    root, sizes = tmp_path / "root", {"config": 1, "kernels.so": 1, "tokenizer": 40, "shard-1": 50, "shard-2": 51}
    (root / "model").mkdir(parents=True)
    for name, size in sizes.items():
        (root / "model" / name).write_bytes(bytes(size))
    (root / "model").chmod(0o555)
    monkeypatch.setattr(snapshot, "COPIED_BYTES", 100)
    snapshot.take_snapshot(root, tmp_path / "copy")
    (root / "model").chmod(0o755)

    model = tmp_path / "copy/model"
    assert {path.name: path.stat().st_size for path in model.iterdir()} == sizes
    assert {path.name for path in model.iterdir() if path.is_symlink()} == {"kernels.so", "shard-2"}
    assert model.stat().st_mode & 0o200


def test_a_full_temporary_folder_is_explained(tiny_repository, temp, monkeypatch):
    def copy(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shutil, "copy", copy)
    with pytest.raises(LaunchError, match=r"No space left.*Set TMPDIR"), Server(tiny_repository, FREE):
        pass
    assert list(temp.glob("specserve-*")) == []
