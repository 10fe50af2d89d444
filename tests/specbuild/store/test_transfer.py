"""What push and pull do with odd input, through a folder as the store."""

import hashlib
import json
import shutil

import pytest

from heads.loading import RANDOM, TARGET
from specbuild.models.checkpoint import CheckpointFiles
from specbuild.store import transfer
from specbuild.store.bucket import _without_secrets
from specbuild.store.references import Reference
from specserve.launch.integrity import check_files, record_files
from specserve.runtime.api.manifest import Manifest, RepositoryError
from support.commands import build_repository, cli, write_recipe

WEIGHTS = "tiny/1/target/weights.bin"


@pytest.fixture
def repository(tiny_repository, tmp_path):
    return shutil.copytree(tiny_repository, tmp_path / "repo")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "a store, 100% é"


@pytest.fixture
def url(store):
    return f"file://{store}"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        *("../escaped", "{tmp}/escaped", "tiny/../../escaped", "..\\escaped", "C:escaped", "a//b", "a\0", ""),
        *("tiny", "manifest.json", "manifest.json/x", ".specserve-lock", ".specserve-staging/new.json"),
    ],
)
def test_a_manifests_paths_cannot_leave_the_folder_or_take_anothers_place(name, repository, store, url, tmp_path):
    manifest = json.loads((repository / "manifest.json").read_text())
    manifest["files"][name.format(tmp=tmp_path)] = manifest["files"][WEIGHTS]
    content = json.dumps(manifest).encode()
    digest = hashlib.sha256(content).hexdigest()
    (store / "v1/manifests").mkdir(parents=True)
    for path in (store / f"v1/manifests/{digest}.json", repository / "manifest.json"):
        path.write_bytes(content)
    before = set(tmp_path.rglob("*"))
    assert " lists " in cli("pull", f"{url}@sha256:{digest}", "--out", tmp_path / "out", status=1).stderr
    assert " lists " in cli("push", repository, url, status=1).stderr
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("s3://key:hunter2@bucket/path", "may hold a credential"),
        ("s3://key:hun/hunter2@bucket/path", "may hold a credential"),
        ("az://container/path?sig=hunter2", "may hold a credential"),
        ("https://example.com/repo", "is not the URL of a store"),
        ("models/chat", "is not the URL of a store"),
        ("file://relative/folder", "file:///FOLDER"),
        ("s3://", "is not the URL of a store"),
        ("s3://bucket/a/../b", "dot part"),
        ("s3://bucket/a@sha256:abc", "64 hex digits"),
    ],
)
def test_a_bad_url_is_refused_and_a_credential_in_it_is_not_repeated(given, reason, repository, tmp_path):
    for command in (("push", repository, given), ("pull", given, "--out", tmp_path / "out")):
        error = cli(*command, status=2).stderr
        assert reason in error
        assert "hunter2" not in error


@pytest.mark.parametrize("given", ["s3://bucket", "gs://my_bucket/a/b@c", f"az://container/a b@sha256:{'0' * 64}"])
def test_a_reference_prints_as_it_was_written(given):
    assert str(Reference.parse(given)) == given


def test_a_stores_complaint_loses_signatures_and_quoted_headers():
    said = "GET https://me:pw@host/c/x?sv=1&sig=S in 2ms - 403: <Error><Code>Denied</Code><Request>token:T</Request>"
    assert _without_secrets(said) == "GET https://host/c/x in 2ms - 403 (Denied)"


def test_a_damaged_local_file_is_not_pushed(repository, store, url):
    flip_a_bit(repository / WEIGHTS)
    assert f"{repository / WEIGHTS} is damaged" in cli("push", repository, url, status=1).stderr
    assert not list(store.rglob("*"))


def test_a_link_out_of_the_folder_is_not_pushed(repository, url, tmp_path):
    (tmp_path / "private").write_text("private")
    (repository / "tiny/config.pbtxt").unlink()
    (repository / "tiny/config.pbtxt").symlink_to(tmp_path / "private")
    assert "a link that leaves the folder" in cli("push", repository, url, status=1).stderr


def test_a_tuned_config_is_shipped_and_a_stray_file_is_not(repository, url, tmp_path):
    with (repository / "tiny/config.pbtxt").open("a") as config:
        config.write("# tuned\n")
    (repository / "notes.txt").write_text("mine")
    said = cli("push", repository, url).stderr
    assert "config.pbtxt was edited after the build" in said
    assert "notes.txt is not part of the build" in said
    cli("pull", url, "--out", tmp_path / "out")
    assert (tmp_path / "out/tiny/config.pbtxt").read_text().endswith("# tuned\n")
    assert not (tmp_path / "out/notes.txt").exists()


def test_a_pull_leaves_a_folder_of_other_files_alone(repository, url, tmp_path):
    cli("push", repository, url)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    assert "specserve did not write" in cli("pull", url, "--out", tmp_path / "mine", status=2).stderr
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_a_pull_mends_a_damaged_copy_and_a_damaged_part(repository, url):
    cli("push", repository, url)
    record = record_files(repository)[WEIGHTS]
    flip_a_bit(repository / WEIGHTS)
    shutil.copy(repository / WEIGHTS, repository / f".specserve-part-{record['sha256']}")
    assert (
        json.loads(cli("pull", url, "--out", repository, "--json", "--force").stdout)["bytes_moved"] == record["size"]
    )
    assert record_files(repository)[WEIGHTS] == record


def test_a_missing_piece_and_an_unknown_digest_are_named(repository, store, url, tmp_path):
    reference = cli("push", repository, url).stdout.strip()
    assert "which cannot change" in cli("push", repository, reference, status=2).stderr
    assert "has no manifest" in cli("pull", f"{url}@sha256:{'0' * 64}", "--out", tmp_path / "out", status=1).stderr
    (store / f"v1/files/{record_files(repository)[WEIGHTS]['sha256']}.0").unlink()
    assert "a piece of it is missing" in cli("pull", url, "--out", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("backend", ["torch", "llmapi", "tensorrt"])
def test_a_remote_hit_reads_no_weights_on_any_backend(
    backend, url, machine, tiny_target, tiny_draft, tmp_path, monkeypatch
):
    models = (tiny_target, tiny_draft) if backend == "tensorrt" else (TARGET, RANDOM["eagle3-plain"])
    recipe = write_recipe(tmp_path, *models, backend=backend)
    cli("build", recipe, "--out", tmp_path / "first", "--remote-cache", url)
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "fresh"))
    monkeypatch.setattr(CheckpointFiles, "fetch_weights", lambda _: pytest.fail("The weights were fetched."))
    report = json.loads(cli("build", recipe, "--out", tmp_path / "second", "--remote-cache", url, "--json").stdout)
    assert [engine["cache_hit"] for engine in report["engines"].values()] == [True, True]
    cli("pull", cli("push", tmp_path / "second", url).stdout.strip(), "--out", tmp_path / "pulled")
    first, pulled = (
        {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("[!.]*")}
        for folder in (tmp_path / "first", tmp_path / "pulled")
    )
    assert first == pulled


def test_a_pull_finishes_after_a_swap_that_was_killed(repository, url, tiny_repository):
    cli("push", repository, url)
    (repository / ".specserve-staging").mkdir()
    (repository / "manifest.json").rename(repository / ".specserve-staging/old.json")
    cli("pull", url, "--out", repository)
    assert record_files(repository)[WEIGHTS] == record_files(tiny_repository)[WEIGHTS]


def test_a_pull_does_not_reuse_files_that_a_build_replaced_meanwhile(
    tiny_target, tiny_draft, url, tmp_path, monkeypatch
):
    out = build_repository(tmp_path, tiny_target)
    cli("push", out, url)
    download = transfer.download

    def overtaken(*arguments):
        found = download(*arguments)
        build_repository(tmp_path, tiny_draft)
        return found

    monkeypatch.setattr(transfer, "download", overtaken)
    with pytest.raises(RepositoryError, match="was replaced"):
        transfer.pull(url, out, force=True)
    assert Manifest.read(out).target.model == "tiny-draft"
    check_files(out, Manifest.read(out), checksums=True)
