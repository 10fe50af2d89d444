"""How `check` reads a head that is inside its target's checkpoint."""

import json

import numpy as np
import pytest

from heads import layouts
from heads.loading import TARGET, changed, check, plan_for

_DSPARK = {"dspark_block_size": 5, "dspark_target_layer_ids": [5, 6, 7], "dspark_markov_rank": 256}
_LACKING = "describes MTP layers, but its weights lack them"


def target_with(folder, names, sharded, **keys):
    changed(TARGET, folder, **keys)
    tensors = layouts.read_tensors(folder) | dict.fromkeys(names, np.ones(32, np.float32))
    layouts.write_head(folder, layouts.read_config(folder), tensors)
    if sharded:  # The index must be enough, since a model on the hub may have hundreds of shards.
        (folder / "model.safetensors").unlink()
        (folder / "shard.safetensors").write_text("These weights must not be read.")
        index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("names", "layers", "is_whole"),
    [
        (["model.layers.8.enorm.weight"], 1, True),  # DeepSeek V3 and GLM
        (["mtp.fc.weight"], 1, True),  # Qwen3.5, Nemotron 3 and DeepSeek V4
        (["model.mtp_layers.0.input_proj.weight"], 1, True),  # MiMo
        ([], 1, False),
        (["model.layers.8.enorm.weight"], 2, False),
        (["model.vision_tower.encoder.layers.8.norm.weight"], 1, False),
    ],
)
def test_the_weights_must_hold_the_layers_that_the_config_counts(tmp_path, names, layers, is_whole, sharded):
    target = target_with(tmp_path / "target", names, sharded, num_nextn_predict_layers=layers)
    assert (_LACKING in check(tmp_path, {"method": "mtp"}, target=target)) != is_whole


@pytest.mark.parametrize(
    ("keys", "layers", "drafted"),
    [
        (_DSPARK | {"num_nextn_predict_layers": 1}, 3, 5),
        ({"mtp_config": {"n_layers": 2, "depth": 4, "dspark": {"markov_rank": 8}}}, 2, 4),
        ({"mtp_config": {"num_hidden_layers": 4, "block_size": 8, "target_layer_ids": [2, 8]}}, 4, 7),
    ],
)
def test_a_targets_own_head_may_be_dspark(tmp_path, keys, layers, drafted):
    target = target_with(tmp_path / "target", ["mtp.0.main_norm.weight"], False, **keys)
    plan = plan_for(None, "vllm", target={"model": str(target)}, draft={"method": "mtp"})
    assert (plan.head.method, plan.head.layers, plan.head.has_files) == ("dspark", layers, False)
    assert plan.recipe.speculation.max_draft_tokens == drafted
    assert plan_for(None, "vllm", target={"model": str(target)}, draft={"method": "dspark"}).head.layers == layers


def test_dspark_without_a_model_needs_stages_inside_the_target(tmp_path):
    assert "has no such head inside it" in check(tmp_path, {"method": "dspark"}, status=2, backend="vllm")
