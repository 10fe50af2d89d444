"""`specserve deploy URL`."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import kubernetes_validate
import pytest

from specbuild.deploy.cluster import Cluster
from specbuild.deploy.needs import needs_of_manifest
from specbuild.deploy.resolution import resolve
from specbuild.deploy.serving import pushed_objects, to_yaml
from specbuild.migrations.manifest import with_footprint
from specbuild.models.plan import make_plan
from specbuild.models.sizes import sizes_of
from specbuild.recipe import load_recipe
from specbuild.store.cache import Cache
from specbuild.store.transfer import push
from specserve import Client
from specserve.runtime.api.manifest import Manifest, TensorRtEngine
from support.commands import FREE_PORTS, cli, serving, write_recipe
from support.machines import write_script
from support.manifests import by_kind, expanded, moved, pod_of

GIB = 2**30


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def reference(store, tiny_repository):
    return push(tiny_repository, f"file://{store}/tiny").reference


def test_pods_serve_the_pinned_repository_with_no_job_claim_or_hub(store, reference, tmp_path):
    objects = by_kind(cli("deploy", f"file://{store}/tiny", "--mount", f"store={store}", "--allow-anonymous").stdout)
    kinds = "NetworkPolicy Deployment Service PodDisruptionBudget HorizontalPodAutoscaler"
    assert {kind for kind, _ in objects} == set(kinds.split())
    for each in objects.values():
        kubernetes_validate.validate(each, "1.32", strict=True)
    pod = pod_of(objects)
    (server,) = pod["containers"]
    assert "initContainers" not in pod
    assert server["command"][:3] == ["specserve", "serve", reference]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in server["volumeMounts"]}
    assert mounts["/data"]["emptyDir"] == {}
    assert mounts[str(store)]["persistentVolumeClaim"]["claimName"] == "store"
    assert server["resources"]["requests"]["ephemeral-storage"] == "3Gi"
    variables = {each["name"]: each["value"].replace("/data", f"{tmp_path}/data") for each in server["env"]}
    environment = {**os.environ, **variables, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [part.replace("0.0.0.0", "127.0.0.1") for part in moved(server, tmp_path)]
    with serving(command=command, verb=FREE_PORTS, env=environment) as running, Client(running.url) as client:
        assert client.generate("Hello", max_tokens=3, end_id=-1).usage.completion_tokens == 3
        assert list((tmp_path / "data").rglob("weights.bin"))


def test_the_stores_credentials_are_named_and_never_copied(store, reference, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    options = ["--store-secret", "s3", "--service-account", "llm", "--secret", "llm"]
    done = cli("deploy", reference, "--mount", f"store={store}", *options)
    pod = pod_of(by_kind(done.stdout))
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "s3"}}]
    assert pod["serviceAccountName"] == "llm"
    assert "hunter2" not in done.output


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("file:///models/tiny", "", "which pods will not have"),
        ("file:///models-2/tiny", "--mount m=/models", "which pods will not have"),
        ("file:///models/tiny", "--mount m=/models", "--allow-anonymous"),
        ("file:///models/../tiny", "--mount m=/models", "a dot part"),
        ("file:///models/tiny", "--mount m=/models --backend cpu", "--backend is for a recipe"),
        ("file:///models/tiny", "--mount m=/models --storage-class fast", "--storage-class is for a recipe"),
    ],
)
def test_a_folder_that_pods_lack_and_the_options_of_a_build_are_refused(url, options, message):
    assert message in cli("deploy", url, *options.split(), status=2).stderr


def server_of(url, manifest):
    return pod_of(by_kind(to_yaml(pushed_objects(url, manifest, Cluster()))))["containers"][0]


@pytest.mark.parametrize("backend", ["cpu", "llmapi"])
@pytest.mark.parametrize("text", ["$(SPECSERVE_SECRET)", "a$$b", "$$(SPECSERVE_SECRET)$$$", "$a `b` 'c' \"d\"; * #é$"])
def test_a_url_reaches_serve_as_it_was_written(tiny_repository, tmp_path, backend, text):
    server = server_of(f"s3://b/{text}", like(tiny_repository, backend, 1))
    command = [expanded(word, {"SPECSERVE_SECRET": "leaked"}) for word in server["command"] + server.get("args", [])]
    write_script(tmp_path / "specserve", 'printf %s "$2"')
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{tmp_path}:{os.defpath}"})
    assert done.stdout == f"s3://b/{text}"


def like(repository, backend, gib, **target):
    """A manifest as releases 0.1 and 0.2 wrote it, with no footprint."""
    manifest = Manifest.read(repository)
    files = {f"{manifest.target.path}/weights": {"size": gib * GIB, "sha256": ""}}
    entry = replace(manifest.target, max_seq_len=4096, **target)
    return replace(manifest, backend=backend, target=entry, draft=None, files=files, footprint=[])


@pytest.mark.parametrize(
    ("backend", "target", "gpus", "least", "most"),
    [
        ("tensorrt", {"tensorrt": TensorRtEngine("t", "1.2.1", "H100", [2, 3], 0, "float32", 0)}, 4, 70, 95),
        ("llmapi", {"settings": {"kv_cache_tokens": 1, "gpus": [0, 1]}}, 2, 70, 85),
        ("torch", {"settings": {"device": "auto", "gpus": None}}, 1, 70, 80),
        ("torch", {"settings": {"device": "cpu", "dtype": "auto"}}, 0, 150, 170),
        ("cpu", {}, 0, 75, 85),
    ],
)
def test_gpus_memory_and_disk_follow_an_older_manifest(tiny_repository, backend, target, gpus, least, most):
    manifest = like(tiny_repository, backend, 70, **target)
    server = server_of("s3://b/p", manifest)
    assert server["resources"]["limits"].get("nvidia.com/gpu", 0) == gpus
    assert least < int(server["resources"]["requests"]["memory"].removesuffix("Gi")) < most
    assert server["resources"]["requests"]["cpu"] == (6 if backend == "tensorrt" else 4)
    assert 70 < needs_of_manifest(manifest).disk / GIB < 80
    assert server["startupProbe"]["failureThreshold"] * server["startupProbe"]["periodSeconds"] > 2 * 3600


def test_an_older_draft_without_settings_is_on_the_targets_gpus(tiny_repository):
    manifest = like(tiny_repository, "llmapi", 1, settings={"gpus": [2, 3]})
    assert with_footprint(replace(manifest, draft=replace(manifest.target, settings={}))).gpus == [2, 3]


@pytest.mark.parametrize(
    ("backend", "target", "gpus"),
    [("cpu", {}, 0), ("torch", {"device": "cpu"}, 0), ("torch", {}, 1), ("llmapi", {"gpus": [1, 2]}, 3)],
)
def test_a_recipe_and_its_pushed_build_get_the_same_server(tmp_path, tiny_target, backend, target, gpus):
    limits = {"max_batch_size": 1024, "max_seq_len": 512}
    recipe = write_recipe(tmp_path, {"model": str(tiny_target), **target}, backend=backend, limits=limits)
    cli("build", recipe, "--out", tmp_path / "repo")
    manifest = Manifest.read(tmp_path / "repo")
    server = needs_of_manifest(manifest).server
    assert server == resolve(load_recipe(recipe), {}).needs.server
    assert server.gpus == gpus
    if not gpus:
        cache = 1024 * 512 * sizes_of(make_plan(load_recipe(recipe), Cache()).target.checkpoint).kv_bytes_per_token(2)
        without_cache = needs_of_manifest(replace(manifest, max_batch_size=0)).server
        assert server.memory - without_cache.memory >= cache > 0
