"""`specserve deploy RECIPE` pins what it finds on the hub, and sizes the pods from the plan."""

import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from huggingface_hub import constants, hf_api

import specbuild
from support.adapters import write_adapter
from support.checkpoints import LLAMA_70B, write_checkpoint
from support.commands import cli, write_recipe
from support.hub import running_hub
from support.manifests import by_kind, moved, pod_of

LLAMA_70B_RECIPE = Path(specbuild.__file__).parent / "recipes/llama-3.3-70b-fp8.yaml"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}


@pytest.fixture(scope="module")
def _hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def hub(_hub, tmp_path, monkeypatch):
    """The hub's client reads its variables as it is imported, so its settings are changed in their place."""
    settings = {
        "ENDPOINT": _hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": _hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", _hub.url)
    for record in (_hub.folders, _hub.tokens, _hub.downloads):
        record.clear()
    return _hub


@pytest.fixture
def llamas(hub, tmp_path):
    for name, shape in (("3.3-70B", LLAMA_70B), ("3.2-1B", LLAMA_1B)):
        config = {"num_key_value_heads": 8, **shape, "vocab_size": 128256, "torch_dtype": "bfloat16"}
        hub.publish(f"meta-llama/Llama-{name}-Instruct", write_checkpoint(tmp_path / name, weights=False, **config))


def deploy(recipe, *options):
    done = cli("deploy", recipe, "--secret", "s", *options)
    return by_kind(done.stdout), done.stderr


def revisions(objects):
    recipe = yaml.safe_load(objects["ConfigMap", False]["data"]["recipe.yaml"])
    return [recipe[role].get("revision") for role in ("target", "draft") if role in recipe]


def commit(repo, revision="main"):
    return hf_api.model_info(repo, revision=revision).sha


def requested(container):
    """Its GPUs and its GiB of memory."""
    resources = container["resources"]
    return resources["limits"].get("nvidia.com/gpu", 0), int(resources["requests"]["memory"].removesuffix("Gi"))


def volume(objects):
    return objects["PersistentVolumeClaim", False]["spec"]["resources"]["requests"]["storage"]


def test_revisions_are_pinned_and_a_new_commit_gets_a_new_repository(hub, tmp_path, tiny_target, tiny_draft):
    hub.publish("org/big", tiny_target)
    hub.publish("org/small", tiny_target)
    hub.publish("org/small", tiny_draft, "v2")
    recipe = write_recipe(tmp_path, "org/big", {"model": "org/small", "revision": "v2"})
    objects, said = deploy(recipe)
    assert revisions(objects) == [commit("org/big"), commit("org/small", "v2")]
    assert f"The target org/big is pinned to {commit('org/big')}" in said
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert volume(objects) == "200Gi"
    assert deploy(recipe)[0] == objects
    hub.publish("org/big", tiny_draft)
    assert pod_of(deploy(recipe)[0])["containers"][0]["command"] != pod_of(objects)["containers"][0]["command"]


def test_a_head_is_pinned_and_takes_no_gpu_from_a_target_on_the_cpu(hub, tmp_path):
    fixtures = Path(__file__).parents[2] / "heads/fixtures"
    hub.publish("org/big", fixtures / "target")
    hub.publish("org/head", fixtures / "random/eagle3-plain")
    objects, _ = deploy(write_recipe(tmp_path, {"model": "org/big", "device": "cpu"}, "org/head", backend="torch"))
    assert revisions(objects) == [commit("org/big"), commit("org/head")]
    assert requested(pod_of(objects)["containers"][0]) == (0, 3)


def test_adapters_and_bases_are_pinned_or_mounted_like_any_model(hub, tmp_path, tiny_target):
    write_adapter(tuned := tmp_path / "tuned", tiny_target, base_name="org/big")
    hub.publish("org/big", tiny_target)
    hub.publish("org/tuned", tuned)

    def pods_recipe(target, *options, **keys):
        objects, said = deploy(write_recipe(tmp_path, target, backend="vllm", **keys), *options)
        return yaml.safe_load(objects["ConfigMap", False]["data"]["recipe.yaml"]), said

    for token in (None, "only the cluster has this"):
        hub.tokens.update({"org/big": token} if token else {})
        shutil.rmtree(tmp_path / "hf", ignore_errors=True)
        recipe, said = pods_recipe("org/big", adapters={"sql": "org/tuned"})
        assert recipe["adapters"]["sql"]["revision"] == commit("org/tuned")
        assert ("cannot be checked" in said) == bool(token)
        assert pods_recipe("org/tuned")[0]["target"]["base"] == {"model": "org/big", "revision": commit("org/big")}

    assert pods_recipe("org/big", "--mount", f"a={tuned}", adapters={"sql": str(tuned)})[0]["adapters"]
    refusal = cli("deploy", tmp_path / "recipe.yaml", "--secret", "s", status=2).stderr
    assert f"adapters.sql.model is {tuned}, which pods will not have" in refusal
    recipe = write_recipe(tmp_path, "org/big", backend="vllm", adapters={"sql": "org/private"})
    assert "set adapters.sql.revision to a full commit" in cli("deploy", recipe, "--secret", "s", status=2).stderr


def test_what_cannot_be_read_here_is_still_pinned_but_not_sized(hub, tmp_path, tiny_draft):
    hub.publish("org/gated", tiny_draft)
    hub.tokens["org/gated"] = "only the cluster has this"
    objects, said = deploy(write_recipe(tmp_path, {"model": "org/private", "revision": "a" * 40}, "org/gated"))
    assert revisions(objects) == ["a" * 40, commit("org/gated")]
    assert "Pass --memory and --storage" in said
    objects, said = deploy(write_recipe(tmp_path, "/models/big", "org/gated"), "--mount", "models=/models")
    assert revisions(objects) == [None, commit("org/gated")]
    assert "target.model is /models/big, which only the pods have" in said


@pytest.mark.parametrize(
    ("target", "draft", "role"),
    [
        ("org/private", None, "target"),
        ("org/big", "org/private", "draft"),
        ({"model": "org/big", "revision": "no-such-branch"}, None, "target"),
    ],
)
def test_a_commit_that_cannot_be_pinned_is_an_error_unless_no_plan(hub, tmp_path, tiny_target, target, draft, role):
    hub.publish("org/big", tiny_target)
    recipe = write_recipe(tmp_path, target, draft)
    refusal = cli("deploy", recipe, "--secret", "s", status=2)
    assert f"set {role}.revision to a full commit hash, or pass --no-plan" in refusal.stderr
    assert not refusal.stdout
    assert ("Deployment", False) in deploy(recipe, "--no-plan")[0]


def test_without_the_build_extra_only_a_recipe_that_names_its_commit_is_deployed(tmp_path, monkeypatch):
    monkeypatch.setattr("specserve.machine.packages.find_spec", lambda _: None)
    said = cli("deploy", write_recipe(tmp_path, "org/big"), "--secret", "s", status=2).stderr
    assert "needs the [build] extra" in said
    assert "cannot be pinned" in said
    assert revisions(deploy(write_recipe(tmp_path, {"model": "org/big", "revision": "a" * 40}))[0]) == ["a" * 40]


def test_the_70b_recipe_is_sized_from_its_plan(llamas):
    objects, said = deploy(LLAMA_70B_RECIPE)
    download, engines = 131.4, 66  # GiB of 70.6 billion weights in 16 bits, and in 8
    assert 2 * (download + 2 * engines) < int(volume(objects).removesuffix("Gi")) < 700
    gpus, memory = requested(pod_of(objects)["containers"][0])
    assert (gpus, engines < memory < download) == (2, True)
    for builder in (pod_of(objects, "Job")["containers"][0], pod_of(objects)["initContainers"][0]):
        gpus, memory = requested(builder)
        assert (gpus, download < memory < 160) == (2, True)
    assert "sized for GPUs of 79 GiB" in said
    objects, said = deploy(LLAMA_70B_RECIPE, "--storage", "200Gi", "--memory", "64Gi")
    assert (volume(objects), requested(pod_of(objects)["containers"][0])) == ("200Gi", (2, 64))
    assert "--storage is 200Gi, below the estimate" in said
    assert "--memory is 64Gi, below the estimate" in said


def test_a_build_on_the_cpu_has_the_memory_to_calibrate_the_unquantized_model(llamas, tmp_path):
    target = {"model": "meta-llama/Llama-3.3-70B-Instruct", "quantization": "int4"}
    objects, _ = deploy(write_recipe(tmp_path, target))
    server, builder = (requested(pod["containers"][0])[1] for pod in (pod_of(objects), pod_of(objects, "Job")))
    assert 35 < server < 60 < 131.4 < builder  # The last is the GiB of its weights in 16 bits.


@pytest.fixture
def on_one_gpu(llamas, tmp_path):
    shutil.copy(LLAMA_70B_RECIPE.with_name("calibration.txt"), tmp_path)
    target = yaml.safe_load(LLAMA_70B_RECIPE.read_text())["target"] | {"tensor_parallel": 1}
    return write_recipe(tmp_path, target, backend="tensorrt")


@pytest.mark.parametrize(
    ("options", "gpus"),
    [("--gpu H100", 2), ("--gpu B200", 1), ("--node-selector nvidia.com/gpu.product=NVIDIA-B200", 1)],
)
def test_the_job_gets_the_gpus_that_calibration_needs_and_servers_keep_only_theirs(on_one_gpu, options, gpus):
    objects, said = deploy(on_one_gpu, *options.split())
    assert requested(pod_of(objects, "Job")["containers"][0])[0] == gpus
    assert max(requested(each)[0] for each in pod_of(objects)["containers"] + pod_of(objects)["initContainers"]) == 1
    assert (f"Calibration needs {gpus} GPUs" in said) == (gpus > 1)


@pytest.mark.parametrize(
    ("config", "draft", "keys", "words"),
    [
        ({"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}, None, {"backend": "tensorrt"}, "GptOss"),
        (LLAMA_70B, None, {"backend": "vllm", "gpu": "H100"}, "Not even one request fits"),
        ({}, {"method": "mtp"}, {"backend": "vllm"}, "It has no MTP layers"),
        ({}, None, {"limits": {"max_seq_len": 10**6}}, "but the context of"),
        ({"rope_scaling": 3}, None, {}, "it must be an object"),  # This one stops `check` before it has a plan.
    ],
)
def test_what_check_refuses_is_not_deployed(hub, tmp_path, config, draft, keys, words):
    hub.publish("org/big", write_checkpoint(tmp_path / "model", weights=False, **config))
    recipe = write_recipe(tmp_path, "org/big", draft, **keys)
    assert words in cli("check", recipe, status=2 if "rope_scaling" in config else 1).output
    refusal = cli("deploy", recipe, "--secret", "s", status=2)
    assert words in refusal.stderr
    assert not refusal.stdout
    assert ("Deployment", False) in deploy(recipe, "--no-plan")[0]


def test_the_fit_is_checked_on_the_gpus_that_the_node_selector_names(on_one_gpu):
    assert "the fit is unchecked" in deploy(on_one_gpu)[1]
    options = ["--secret", "s", "--node-selector", "nvidia.com/gpu.product=NVIDIA-L40S"]
    assert "GiB of 44.0" in cli("deploy", on_one_gpu, *options, status=2).stderr


def test_a_pod_that_cannot_build_waits_for_the_job(on_one_gpu, tmp_path):
    objects, _ = deploy(on_one_gpu)
    kubernetes_validate.validate(objects["Deployment", False], "1.32", strict=True)
    (tmp_path / "data").mkdir()
    command = moved(pod_of(objects)["initContainers"][0], tmp_path)
    repository = Path(moved(pod_of(objects, "Job")["containers"][0], tmp_path)[-1])
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        try:
            assert "needs 2 free GPUs" in waiting.stderr.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                waiting.wait(0.2)
            repository.mkdir()
            (repository / "manifest.json").touch()
            assert waiting.wait(20) == 0
        finally:
            waiting.kill()
