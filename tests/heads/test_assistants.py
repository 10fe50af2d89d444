"""How `check` reads the heads for Gemma 4. transformers writes the target and its assistant."""

import json
import re
import shutil

import pytest

from heads import layouts
from heads.loading import TARGET, changed, check, plan_for
from specbuild.models.heads.sizes import own_parameters
from specserve.runtime.api.manifest import Manifest
from support.commands import build_repository

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    from support.current_models import write_assistant, write_current

    folder = tmp_path_factory.mktemp("gemma")
    write_current(folder / "target", "gemma-4")
    return folder / "target", folder / "assistant", write_assistant(folder / "assistant")


def with_text(head, folder, **keys):
    return changed(head, folder, text_config=json.loads((head / "config.json").read_text())["text_config"] | keys)


@pytest.mark.parametrize("method", ["auto", "mtp"])
def test_an_assistant_is_an_mtp_head_with_files_of_its_own(tmp_path, pair, method):
    target, assistant, model = pair
    draft = {"model": str(assistant), "method": method}
    head = plan_for(None, "vllm", target={"model": str(target)}, draft=draft).head
    assert (own_parameters(head, False), head.family.kv_heads) == (
        sum(tensor.numel() for name, tensor in model.state_dict().items() if name != "lm_head.weight"),
        0,
    )
    manifest = Manifest.read(build_repository(tmp_path, target, draft, backend="vllm"))
    assert (manifest.head.method, manifest.draft, manifest.max_draft_tokens) == ("mtp", None, 3)
    assert f"{manifest.head.path}/model.safetensors" in manifest.files


def test_the_layout_that_transformers_saves_is_read_too_with_its_clusters(tmp_path, pair):
    config = transformers.AutoConfig.from_pretrained(
        pair[1], use_ordered_embeddings=True, num_centroids=8, centroid_intermediate_top_k=2
    )
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(head := tmp_path / "head")
    assert "per_layer_config" in (head / "config.json").read_text()
    assert "reads the target's KV cache" in check(tmp_path, head, 0, target=pair[0], backend="vllm")
    unordered = changed(head, tmp_path / "unordered", use_ordered_embeddings=False)
    assert "the tensor 'masked_embedding.centroids.weight'" in check(tmp_path, unordered, 1, pair[0], backend="vllm")


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"backbone_hidden_size": 96}, 1, "reads hidden states of width 96"),
        ({"vocab_size": 300}, 1, "a vocabulary of 300 tokens"),
        ({"num_global_key_value_heads": 2}, 1, "a KV cache of 2 heads of size 128 with full .* has 1 heads"),
        ({"sliding_window": 16}, 1, "a window of 16, but .* a window of 8"),
        ({"intermediate_size": 96}, 1, "mlp.gate_proj.weight in the shape"),
        ({"layer_types": ["full_attention"]}, 2, "for each of its 2 layers"),
        ({"per_layer_config": []}, 1, "a KV cache of"),
        ({"head_dim": "64"}, 2, "head_dim is '64'"),
    ],
)
def test_an_assistant_must_fit_its_target_and_its_own_tensors(tmp_path, pair, keys, status, words):
    head = with_text(pair[1], tmp_path / "head", **keys)
    assert re.search(words, check(tmp_path, head, status, pair[0], backend="vllm"))


def test_on_vllm_a_dspark_head_of_gemma_layers_needs_the_multimodal_target(tmp_path, pair):
    head = layouts.gemma_dspark(pair[0], tmp_path / "head")
    assert "3 tokens in a pass" in check(tmp_path, head, 0, pair[0], backend="vllm")
    text_only = changed(pair[0], tmp_path / "text-only", vision_config=None)
    assert "Name the multimodal target" in check(tmp_path, head, 1, text_only, backend="vllm")


def test_an_assistant_is_refused_wherever_it_cannot_draft(tmp_path, pair):
    target, assistant, _ = pair
    assert "reads the KV cache of a Gemma 4" in check(tmp_path, assistant, target=TARGET, backend="vllm")
    assert re.search("MTP that runs in process. .*`backend: vllm`", check(tmp_path, assistant, target=target))
    assert "set it to mtp" in check(tmp_path, {"model": str(assistant), "method": "model"}, 2, target)
    assert "cannot answer on its own" in check(tmp_path, None, 2, shutil.copytree(assistant, tmp_path / "alone"))
