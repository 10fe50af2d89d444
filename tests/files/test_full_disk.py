"""A command that runs out of room names the folder, and leaves what was there."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import pytest
from huggingface_hub import constants

from specbuild.backends.tensorrt.toolchain import run_child
from specbuild.errors import BuildError
from specbuild.models.checkpoint.hub import ask_hub
from specbuild.store.cache import Cache
from specserve.launch.endpoints import LaunchError
from specserve.launch.triton import embedded_triton
from specserve.runtime.api.files import DiskFull, users_file
from specserve.runtime.backends.cpu.compiler import write_kernels
from support.commands import SPECSERVE, cli, write_recipe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs tmpfs and /dev/full")


class Disk:
    """A small file system. Without the right to mount, the kernel's limit on a file's size refuses the same writes."""

    def __init__(self, folder):
        self.folder = folder
        command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder]
        self.mounted = bool(shutil.which("mount")) and not subprocess.run(command, capture_output=True).returncode

    @contextmanager
    def full(self, room=0):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if self.mounted:
            with suppress(OSError):
                (self.folder / "filler").write_bytes(bytes(shutil.disk_usage(self.folder).free - room))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            (self.folder / "filler").unlink(missing_ok=True)

    def complaint(self, folder):
        return f"Cannot write to {folder}: {'No space left on device' if self.mounted else 'File too large'}."


@pytest.fixture
def disk(tmp_path):
    (tmp_path / "disk").mkdir()
    yield (made := Disk(tmp_path / "disk"))
    if made.mounted:
        subprocess.run(["umount", "--lazy", made.folder], check=True)


@pytest.fixture
def only_disk(disk):
    if not disk.mounted:
        pytest.skip("needs the right to mount, since only one folder may be full")
    return disk


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size}


def test_a_build_names_the_cache_and_leaves_no_part_of_an_entry(disk, tmp_path, tiny_target, monkeypatch):
    monkeypatch.setenv("SPECSERVE_CACHE", str(cache := disk.folder / "cache"))
    build = ["build", write_recipe(tmp_path, tiny_target), "--out", tmp_path / "out"]
    with disk.full(room=8192):
        message = cli(*build, status=1).stderr
    assert f"{disk.complaint(cache)} Make room there, or set SPECSERVE_CACHE" in message
    assert list(cache.glob("*/*/files")) == []
    assert not (tmp_path / "out").exists()


def test_a_build_names_out_and_keeps_the_repository_there(disk, tmp_path, tiny_target):
    build = ["build", write_recipe(tmp_path, tiny_target), "--out", out := disk.folder / "out"]
    cli(*build)
    before = contents(out)
    with disk.full(room=8192):
        assert disk.complaint(out) in cli(*build, status=1).stderr
    assert contents(out) == before


def test_push_and_pull_name_where_they_write(disk, tmp_path, tiny_repository):
    cli("push", tiny_repository, url := (tmp_path / "store").as_uri())
    with disk.full(room=8192):
        pull = cli("pull", url, "--out", disk.folder / "out", status=1)
        push = cli("push", tiny_repository, (disk.folder / "store").as_uri(), status=1)
    assert disk.complaint(disk.folder / "out") in pull.stderr
    assert f"Cannot write to {(disk.folder / 'store').as_uri()}" in push.stderr


def test_init_keeps_the_recipe_that_it_would_replace(disk):
    init = ["init", "--backend", "cpu", "--out", disk.folder / "recipe.yaml", "--force", "--target"]
    cli(*init, "org/old")
    before = contents(disk.folder)
    with disk.full(room=4096):
        assert disk.complaint(disk.folder) in cli(*init, "org/new", status=1).stderr
    assert contents(disk.folder) == before


def test_a_plot_keeps_the_one_that_it_would_replace(disk):
    import matplotlib.font_manager  # noqa: F401  It may write its own cache.

    (plot := disk.folder / "plot.svg").write_text("old")
    with disk.full():
        result = cli("tune", "--acceptance", "0.8", "--cost-ratio", "0.1", "--plot", plot, status=1)
    assert disk.complaint(disk.folder) in result.stderr
    assert contents(disk.folder) == {plot: b"old"}


def test_a_file_that_is_replaced_keeps_its_link_and_its_permissions(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o600)
    (tmp_path / "link").symlink_to(file)
    with users_file(tmp_path / "link") as partial:
        partial.write_text("new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)


def test_redirected_output_names_its_folder(disk):
    with (disk.folder / "schema.json").open("w") as file, disk.full():
        done = subprocess.run([*SPECSERVE, "schema"], stdout=file, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        f"Error: {disk.complaint(disk.folder)} Make room there, and run this again.\n",
    )


def test_a_download_within_a_build_names_the_hubs_cache(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(disk.folder))

    def build(_):
        ask_hub("org/big", None, lambda: (disk.folder / "blob").write_bytes(bytes(2**16)))

    with pytest.raises(BuildError) as raised, disk.full():
        Cache(tmp_path / "cache").get_or_build("target", {}, build)
    assert f"{disk.complaint(disk.folder)} Make room there, or set HF_HUB_CACHE" in str(raised.value)


def test_a_server_names_the_temporary_folder(disk):
    with pytest.raises(DiskFull) as raised, disk.full():
        embedded_triton(disk.folder / "scratch")
    assert f"{disk.complaint(disk.folder)} Make room there, or set TMPDIR" in str(raised.value)


def test_the_compiler_names_the_temporary_folder_and_not_the_cache(only_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(only_disk.folder))
    for name in ("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(DiskFull, match=f"{only_disk.complaint(only_disk.folder)}.*TMPDIR"), only_disk.full():
        Cache(tmp_path / "cache").get_or_build("kernels", {}, write_kernels)


def test_a_converter_that_had_no_room_to_log_its_failure_names_the_cache(only_disk):
    cache = Cache(only_disk.folder)

    def build(folder):
        run_child("Converting", ["sh", "-c", "cat /dev/zero > weights"], folder, cache.log_path({}), os.environ)

    with pytest.raises(DiskFull, match=f"{only_disk.complaint(only_disk.folder)}.*SPECSERVE_CACHE"):
        cache.get_or_build("engine", {}, build)
    assert list(only_disk.folder.rglob("weights")) == []


def test_a_server_whose_shared_memory_is_full_does_not_blame_the_cache(tmp_path):
    failure = LaunchError("Triton exited: Unable to initialize shared memory. Error: No space left on device")
    with pytest.raises(LaunchError) as raised, Cache(tmp_path).scratch():
        raise failure
    assert raised.value is failure
