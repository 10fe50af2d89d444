"""Push, pull, serve and the remote cache, against a real S3 server."""

import hashlib
import json
import os
import random
import re
import resource
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import yaml

from specbuild.store.pieces import PIECE_BYTES
from specserve import Client
from specserve.launch.integrity import record_files
from specserve.launch.snapshot import check_servable
from specserve.runtime.api.manifest import Manifest
from support.checkpoints import write_checkpoint
from support.commands import SPECSERVE, build_repository, cli, serving, write_recipe
from support.hub import running_hub
from support.s3 import BUCKET, KEY, SECRET, environment, free_ports, running_s3, stalling

pytestmark = pytest.mark.full

PADDING = random.Random(0).randbytes(2**20 + 1)  # Its odd length makes every piece of its repetitions differ.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in environment(server.endpoint).items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def url(s3, prefix):
    return f"s3://{BUCKET}/{prefix}"


@pytest.fixture(scope="module")
def large(tmp_path_factory, tiny_repository):
    """The tiny repository, with a file of more pieces than travel at once."""
    folder = shutil.copytree(tiny_repository, tmp_path_factory.mktemp("large") / "repo")
    (folder / "tiny/1/large.bin").write_bytes(PADDING * 100)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["tiny/1/large.bin"] = record_files(folder)["tiny/1/large.bin"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def contents(folder):
    files = record_files(folder)
    return {name: file for name, file in files.items() if not name.startswith(".specserve-") and ".pyc" not in name}


def report(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def assert_servable_copy(folder, original):
    assert contents(folder) == contents(original)
    check_servable(folder, Manifest.read(folder))


def kill_midway(s3, *arguments):
    with stalling(s3, 11 * PIECE_BYTES) as relay:
        command = [*SPECSERVE, *map(str, arguments)]
        with subprocess.Popen(command, env=os.environ | environment(relay.endpoint)) as process:
            stalled = relay.stalled.wait(120)
            process.kill()
    assert stalled


def test_a_pull_is_the_pushed_build_and_nothing_moves_twice(url, tiny_repository, tmp_path):
    digest = hashlib.sha256((tiny_repository / "manifest.json").read_bytes()).hexdigest()
    pushed = cli("push", tiny_repository, url)
    assert pushed.stdout == f"{url}@sha256:{digest}\n"
    assert f"Sending to {url}\n  " in pushed.stderr
    assert report("pull", url, "--out", tmp_path / "out")["bytes_moved"] > 0
    assert_servable_copy(tmp_path / "out", tiny_repository)
    assert not list((tmp_path / "out").glob(".specserve-part-*"))
    assert report("push", tmp_path / "out", url) | {"bytes": 0} == {
        "version": 1,
        "reference": pushed.stdout.strip(),
        "bytes": 0,
        "bytes_moved": 0,
    }
    assert report("pull", url, "--out", tmp_path / "out")["bytes_moved"] == 0


def test_a_reference_outlives_a_push_of_another_model_which_needs_force(url, tiny_repository, tiny_draft, tmp_path):
    first = cli("push", tiny_repository, url).stdout.strip()
    other = build_repository(tmp_path, tiny_draft)
    said = "holds 'tiny' (target 'tiny-target'), and this is a different model: 'tiny' (target 'tiny-draft')"
    assert said in cli("push", other, url, status=2).stderr
    cli("push", other, url, "--force")
    cli("pull", first, "--out", tmp_path / "out")
    assert said in cli("pull", url, "--out", tmp_path / "out", status=2).stderr
    assert_servable_copy(tmp_path / "out", tiny_repository)
    cli("pull", url, "--out", tmp_path / "out", "--force")
    assert_servable_copy(tmp_path / "out", other)


def test_killed_transfers_leave_the_previous_copy_and_then_resume(s3, url, tiny_repository, large, tmp_path):
    out = tmp_path / "out"
    first = cli("push", tiny_repository, url).stdout
    kill_midway(s3, "push", large, url)
    assert cli("pull", url, "--out", out).stdout == first
    assert 0 < report("push", large, url)["bytes_moved"] <= len(PADDING) * 100 - PIECE_BYTES

    kill_midway(s3, "pull", url, "--out", out)
    assert_servable_copy(out, tiny_repository)
    assert 0 < report("pull", url, "--out", out)["bytes_moved"] <= len(PADDING) * 100 - PIECE_BYTES
    assert_servable_copy(out, large)


def test_a_first_push_that_was_killed_never_looks_finished(s3, url, large, tmp_path):
    kill_midway(s3, "push", large, url)
    assert f"No push to {url} has finished" in cli("pull", url, "--out", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["files", "manifests", "latest"])
def test_a_flipped_bit_is_found_harms_nothing_and_can_be_mended(
    kind, s3, url, prefix, tiny_repository, tiny_draft, tmp_path
):
    out = build_repository(tmp_path, tiny_draft, name="previous")
    before = contents(out)
    cli("push", tiny_repository, url)
    weights = json.loads((tiny_repository / "manifest.json").read_text())["files"]["tiny/1/target/weights.bin"]
    (key,) = [k for k in s3.sizes(prefix) if f"/{kind}" in k and (kind != "files" or weights["sha256"] in k)]
    s3.flip_a_bit(key)
    error = cli("pull", url, "--out", out, "--force", status=1).stderr
    assert f"{'tiny/1/target/weights.bin' if kind == 'files' else 'The manifest'} in {url} is damaged" in error
    assert "--overwrite" in error
    assert contents(out) == before
    cli("push", tiny_repository, url, "--overwrite")
    cli("pull", url, "--out", out, "--force")
    assert_servable_copy(out, tiny_repository)


@pytest.fixture
def small_disk(tmp_path):
    """A folder with room for 64 MiB, and what a command needs to meet that limit."""
    (folder := tmp_path / "disk").mkdir()
    if (
        shutil.which("mount")
        and not subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]).returncode
    ):
        yield folder, {}
        subprocess.run(["umount", folder], check=True)
    else:  # Without the right to mount, the kernel's limit on a file's size refuses the same write.
        yield folder, {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26))}


def test_a_full_disk_is_named_and_the_previous_copy_stays(url, tiny_repository, large, small_disk, tmp_path):
    disk, limit = small_disk
    cli("pull", cli("push", tiny_repository, url).stdout.strip(), "--out", disk / "out")
    cli("push", large, url)
    pull = subprocess.run([*SPECSERVE, "pull", url, "--out", disk / "out"], capture_output=True, text=True, **limit)
    assert pull.returncode == 1
    assert f"Cannot write to {disk / 'out'}: {'File too large' if limit else 'No space left on device'}." in pull.stderr
    assert_servable_copy(disk / "out", tiny_repository)


def test_credentials_come_from_a_profile_and_reach_no_message(s3, url, tiny_repository, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"wrong-{SECRET}")
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"token-{SECRET}")
    refused = subprocess.run(
        [*SPECSERVE, "pull", url, "--out", tmp_path / "o", "--debug"], capture_output=True, text=True
    )
    assert f"Cannot read from {url}: " in refused.stderr
    assert SECRET not in refused.stderr
    assert KEY not in refused.stderr

    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.delenv(f"AWS_{name}")
    profile = f"[profile ci]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\nendpoint_url={s3.endpoint}\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert "no AWS credentials were found" in cli("push", tiny_repository, url, status=1).stderr
    monkeypatch.setenv("AWS_PROFILE", "ci")
    assert SECRET not in cli("push", tiny_repository, url).output


def answer(served):
    with Client(served.url) as client:
        return client.generate("Once upon", max_tokens=12, end_id=-1).token_ids


def test_a_server_keeps_its_build_through_a_pull_and_through_a_restart_without_the_store(
    url, tiny_repository, tmp_path, monkeypatch
):
    reference = cli("push", tiny_repository, url).stdout.strip()
    other = build_repository(tmp_path, write_checkpoint(tmp_path / "other", seed=5))
    cli("push", other, f"{url}/other")
    cli("pull", url, "--out", tmp_path / "out")
    with serving(tmp_path / "out") as served:
        assert len(expected := answer(served)) == 12
        cli("pull", f"{url}/other", "--out", tmp_path / "out", "--force")
        assert answer(served) == expected
    assert f"specserve pull {reference} --out repository" in cli("serve", url, "--dry-run").stdout
    with serving(url) as served:
        assert answer(served) == expected
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "revoked")
    with serving(reference) as served:
        assert answer(served) == expected
    assert url in cli("cache", "list", "--json").stdout


def runner(tmp_path, name, recipe, url, **variables):
    """A build on a machine with empty caches."""
    home = tmp_path / name
    env = os.environ | {"SPECSERVE_CACHE": str(home / "cache"), "HF_HOME": str(home / "hub"), **variables}
    command = [*SPECSERVE, "build", recipe, "--out", home / "repo", "--remote-cache", url, "--json"]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(process):
    out, error = process.communicate(timeout=240)
    assert process.returncode == 0, error
    return [engine["cache_hit"] for engine in json.loads(out)["engines"].values()], error


def test_runners_may_race_and_a_fresh_one_then_builds_nothing(url, tiny_target, tiny_draft, tmp_path):
    with running_hub() as hub:
        hub.publish("org/target", tiny_target)
        hub.publish("org/draft", tiny_draft)
        recipe = write_recipe(tmp_path, "org/target", "org/draft")
        for process in [runner(tmp_path, name, recipe, url, HF_ENDPOINT=hub.url) for name in "ab"]:
            assert "Warning" not in finished(process)[1]
        assert "org/target/model.safetensors" in hub.downloads
        hub.downloads.clear()
        hits, said = finished(runner(tmp_path, "fresh", recipe, url, HF_ENDPOINT=hub.url))
    assert hits == [True, True]
    assert "Compiling" not in said
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert contents(tmp_path / "fresh/repo") == contents(tmp_path / "a/repo")


@pytest.fixture
def build(url, tiny_target, tmp_path, monkeypatch):
    """Builds an engine on a fresh runner each time, and says whether it was a hit."""

    def build(remote=url):
        home = tmp_path / uuid.uuid4().hex
        monkeypatch.setenv("SPECSERVE_CACHE", str(home / "cache"))
        result = cli(
            "engines", write_recipe(home, tiny_target), "--out", home / "out", "--remote-cache", remote, "--json"
        )
        return json.loads(result.stdout)["engines"]["target"]["cache_hit"], result.stderr, contents(home / "out")

    return build


@pytest.mark.parametrize("kind", ["files", "cache"])
def test_a_damaged_entry_is_built_again_and_mended(kind, build, s3, prefix):
    _, _, built = build()
    sizes = s3.sizes(f"{prefix}/v1/{kind}")
    s3.flip_a_bit(max(sizes, key=sizes.get))
    hit, said, again = build()
    assert (hit, again) == (False, built)
    assert "It will be built again" in said
    assert build()[::2] == (True, built)


def test_an_unreachable_cache_is_one_warning(build, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_ports(1)[0]}")
    hit, said, _ = build()
    assert not hit
    assert said.count("Warning") == 1
    assert "going on without the remote cache" in said


def test_a_runner_that_may_only_read_is_warned_and_still_gets_hits(build, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    assert "nothing more will be added to the remote cache" in build()[1]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    assert not build()[0]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    assert build()[0]


def test_the_documented_workflow_deploys_the_build_that_it_tested(url, tiny_target, tiny_draft, tmp_path):
    page = (Path(__file__).parents[3] / "docs/shipping.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    steps = {step["name"]: step["run"] for job in workflow["jobs"].values() for step in job["steps"] if "name" in step}
    assert list(steps) == ["check", "build", "verify and bench", "push", "deploy"]
    write_recipe(tmp_path, tiny_target, tiny_draft)
    (port,), output = free_ports(1), tmp_path / "output"
    env = (
        os.environ
        | workflow["env"]
        | {"STORE": url, "SPECSERVE_URL": f"127.0.0.1:{port}", "GITHUB_OUTPUT": str(output)}
    )
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    # There is no GPU or cluster here, the ports must be free ones, and a tiny pair's speed means nothing.
    here = {
        "with-cuda ": "",
        "/data/repo &": f"/data/repo --grpc-port {port} --http-port 0 --metrics-port 0 &",
        "/data/repo": "repo",
        "specserve verify": "specserve verify --limit 2 --samples 0",
        "--min-speedup 1.3": "--min-speedup 0.001 --limit 2 --max-tokens 8",
        "kubectl apply -f -": "cat",
    }
    for name, script in steps.items():
        for theirs, ours in here.items():
            script = script.replace(theirs, ours)
        if name == "deploy":
            env["REFERENCE"] = output.read_text().strip().removeprefix("reference=")
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    digest = hashlib.sha256((tmp_path / "repo/manifest.json").read_bytes()).hexdigest()
    assert f"{url}/chat@sha256:{digest}" in done.stdout
