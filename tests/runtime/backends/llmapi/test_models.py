"""Hybrid and multimodal models on each release: what `check` says, and what then reaches the stand-in."""

import json
import shutil

import pytest
import transformers
from safetensors.numpy import load_file

from specserve.runtime.api.manifest import Manifest, RepositoryError
from support.commands import build_repository, cli, write_recipe
from support.current_models import CURRENT, write_assistant, write_current
from support.families import VISION, family_config, write_family
from support.llmapi_heads import HYBRID, QWEN2, write_head, write_target

OLD, NEW = "1.2.1", "1.4.0rc1"
MTP = {"method": "mtp"}
OLDER_MISTRAL = {"model_type": "mistral", "rope_parameters": {"rope_theta": 1e6}, "sliding_window": None}
# The first release that serves each family, and the first that also runs the family's own drafter.
FIRST = {
    "qwen3.5": (NEW, NEW),
    "qwen3.5-moe": (NEW, NEW),
    "nemotron-3": (OLD, NEW),
    "lfm2": (None, None),
    "glm-5": (NEW, NEW),
    "deepseek-v4": (NEW, NEW),
    "gemma-4": (NEW, NEW),
    "gpt-oss": (OLD, None),
    "llama-4": (OLD, None),
    "mistral-3": (NEW, None),
}
CASES = [(family, False) for family in CURRENT] + [(family, True) for family in CURRENT if CURRENT[family].drafter]


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    """A function that gives the folder of a family's checkpoint, or of "assistant"."""
    root = tmp_path_factory.mktemp("current")

    def folder(name):
        if not (root / name).exists():
            write_assistant(root / name) if name == "assistant" else write_current(root / name, name)
        return root / name

    return folder


def changed(source, folder, **decoder):
    config = json.loads((shutil.copytree(source, folder) / "config.json").read_text())
    config.get("text_config", config).update(decoder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def check(tmp_path, target, draft=None, status=0, gpu="B200", **keys):
    recipe = write_recipe(tmp_path, target, draft, backend="llmapi", gpu=gpu, **keys)
    return " ".join(cli("check", recipe, status=status).stdout.split())


def own_drafter(current, family):
    return MTP | ({"model": str(current("assistant"))} if CURRENT[family].drafter == "assistant" else {})


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize(("family", "drafts"), CASES)
def test_what_check_passes_loads_and_upstream_refuses_the_rest(
    machine, standin, load, current, tmp_path, family, drafts, version
):
    target, draft = current(family), own_drafter(current, family) if drafts else None
    machine.fit(version)
    if FIRST[family][drafts] in (OLD, version):
        assert "lacks" not in check(tmp_path, target, draft)
        _, given = load(version, draft, target, gpu="B200")
        assert (given["kind"] == "MTP") == drafts
        assert given["arguments"].get("disable_mm_encoder", False) == (CURRENT[family].multimodal and version == NEW)
        assert given["kv"].get("enable_block_reuse") is (False if CURRENT[family].recurrent else None)
    else:
        assert f"TensorRT-LLM {version}" in check(tmp_path, target, draft, status=1)
        upstream = standin(version)
        cache = upstream.KvCacheConfig(max_tokens=64, dtype="auto", enable_block_reuse=False)
        speculation = upstream.MTPDecodingConfig(max_draft_len=1) if drafts else None
        with pytest.raises((ValueError, AssertionError), match=r"Unknown architecture|KeyError|recurrent state"):
            upstream.LLM(
                model=str(target),
                tensor_parallel_size=1,
                max_seq_len=64,
                kv_cache_config=cache,
                speculative_config=speculation,
            )


@pytest.mark.parametrize(("family", "drafts"), CASES)
def test_without_a_release_whatever_the_default_image_lacks_is_named(machine, current, tmp_path, family, drafts):
    machine.fit(None)
    first = FIRST[family][drafts]
    said = check(tmp_path, current(family), own_drafter(current, family) if drafts else None, status=int(not first))
    assert (f"TensorRT-LLM {OLD}, the release in the default image, lacks" in said) == (first == NEW)
    assert (f"lacks in TensorRT-LLM {NEW}" in said) == (first is None)


def test_a_refusal_names_a_release_that_has_the_model_only_if_one_is_known(current, machine, tmp_path):
    assert f"TensorRT-LLM {NEW} has it" in check(tmp_path, current("glm-5"), status=1)
    assert "If a later release has it" in check(tmp_path, current("lfm2"), status=1)


@pytest.mark.parametrize(
    ("family", "draft", "need"),
    [("gemma-4", None, "The target needs Gemma4For"), ("nemotron-3", MTP, "MTP layers of the model_type nemotron_h")],
)
def test_a_repository_for_a_later_release_says_so_as_it_loads(load, current, family, draft, need):
    with pytest.raises(RepositoryError, match=rf"{need}.*which TensorRT-LLM 1\.2\.1 lacks"):
        load(OLD, draft, current(family), built_on=NEW)


@pytest.mark.parametrize(("version", "kind"), [(OLD, None), (NEW, "SA")])
def test_lookup_drafts_for_a_recurrent_model_only_where_its_state_is_rolled_back(
    machine, load, tmp_path, version, kind
):
    assert load(version, target=HYBRID)[1]["kind"] == kind
    assert ("Prompt lookup is off" in check(tmp_path, tmp_path / "target")) == (kind is None)
    assert "lookup is off" not in check(tmp_path, tmp_path / "target", speculation={"prompt_lookup": False})


def test_other_drafters_need_their_own_rollback(machine, load, tmp_path, tiny_draft):
    target, head = write_target(tmp_path / "hybrid", **HYBRID), write_head(tmp_path / "head", "eagle3")
    assert "out of the target's recurrent state, which TensorRT-LLM 1.2.1" in check(tmp_path, target, head, status=1)
    assert load(NEW, head, target)[1]["kind"] == "Eagle3"
    assert "A draft model needs a way to take its rejected tokens" in check(tmp_path, target, tiny_draft, status=1)
    assert "only as a target" in check(tmp_path, write_target(tmp_path / "plain"), target, status=1)


def test_a_later_release_runs_a_draft_model_only_inside_some_targets(machine, load, tmp_path, tiny_draft):
    assert load(OLD, tiny_draft, QWEN2)[1]["kind"] == "DraftTarget"
    with pytest.raises(RepositoryError, match="support for draft models in Qwen2ForCausalLM"):
        load(NEW, tiny_draft, QWEN2, built_on=OLD)
    assert "support for draft models in Qwen2ForCausalLM" in check(tmp_path, tmp_path / "target", tiny_draft, status=1)
    machine.fit(None)
    assert "lacks" not in check(tmp_path, tmp_path / "target", tiny_draft)


def test_an_assistant_drafts_at_one_length_and_without_lookup(load, current):
    _, given = load(NEW, own_drafter(current, "gemma-4"), current("gemma-4"), limits={"max_batch_size": 128})
    assert "full_attention" in given["head"]["assistant"]
    assert given["speculation"]["max_draft_len"] == 3
    assert not {"draft_len_schedule", "sa_config"} & given["speculation"].keys()


def test_the_dspark_stages_of_a_target_are_read_from_its_own_folder(load, current, tmp_path):
    stages = {"dspark_block_size": 5, "dspark_target_layer_ids": [1, 2], "n_mtp_layers": 1}
    target = changed(current("deepseek-v4"), tmp_path / "target", **stages)
    _, given = load(NEW, MTP, target, gpu="B200")
    assert (given["kind"], given["speculation"]["block_size"], given["head"]) == ("DSpark", 5, {"taps": [1, 2]})
    assert given["speculation"]["speculative_model"] == given["arguments"]["model"]
    assert "only on Blackwell, and" in check(tmp_path, target, status=1, gpu="H100")


def test_the_text_of_gemma_3_is_served(load, tmp_path):
    text = family_config("gemma3_text").to_dict()
    config = transformers.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    write_family(target := tmp_path / "gemma", config)
    assert "has no processor_config.json or preprocessor_config.json" in check(tmp_path, target, status=1)
    (target / "preprocessor_config.json").write_text('{"auto_map": {"AutoProcessor": "org/other--code.Processor"}}')
    assert "may need or run" in check(tmp_path, target, status=1)
    (target / "preprocessor_config.json").write_text("{}")
    assert load(OLD, target=target)[1]["kind"] == "NGram"


def test_the_memory_plan_counts_a_tower_wherever_upstream_loads_it(machine, current, tmp_path):
    target = changed(current("mistral-3"), tmp_path / "target", **OLDER_MISTRAL)
    tensors = load_file(target / "model.safetensors")
    tower = sum(tensor.size for name, tensor in tensors.items() if "language_model" not in name)

    def planned(version):
        machine.fit(version)
        return Manifest.read(build_repository(tmp_path, target, backend="llmapi")).footprint[0].weights

    text = sum(tensor.size for tensor in tensors.values()) - tower
    assert planned(OLD) / planned(NEW) == pytest.approx(1 + tower / text, rel=0.01)
    assert tower > 0.1 * text


def test_a_mistral_is_served_only_where_upstream_computes_its_decoder(machine, load, current, tmp_path):
    assert load(OLD, target=changed(current("mistral-3"), tmp_path / "small", **OLDER_MISTRAL))[1]["kind"] == "NGram"
    machine.fit(NEW)
    sparse = changed(current("mistral-3"), tmp_path / "sparse", model_type="mistral4")
    assert "a decoder of the model_type mistral4, which the LLM API lacks" in check(tmp_path, sparse, status=1)
    said = check(tmp_path, current("mistral-3"), status=1, limits={"max_seq_len": 16385})
    assert "needs llama_4_scaling_beta, which TensorRT-LLM 1.4.0rc1 lacks. Set limits.max_seq_len to 16384" in said
