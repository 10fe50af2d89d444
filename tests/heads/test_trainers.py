"""Heads as other trainers save them."""

import json

import pytest
from safetensors.numpy import save_file

from heads import layouts
from heads.loading import RANDOM, TARGET_LAYERS, changed, plan_for
from specbuild.errors import RecipeError
from specbuild.models.heads import check_fetched_head


@pytest.fixture(params=["eagle3", "dflash"])
def head(request, tmp_path):
    rewrite = getattr(layouts, f"original_{request.param}")
    return rewrite(RANDOM[f"{request.param}-plain"], tmp_path / "head", TARGET_LAYERS)


@pytest.mark.parametrize("layers", [TARGET_LAYERS, 80])
def test_a_head_with_its_targets_config_has_the_layers_that_its_tensors_show(tmp_path, head, layers):
    copied = changed(head, tmp_path / "copied", num_hidden_layers=layers, layer_types=["full_attention"] * layers)
    found, expected = plan_for(copied).head, plan_for(head).head
    assert found.shape == expected.shape
    assert len(found.config.layers["layer_types"]) == found.config.layers["num_hidden_layers"] == expected.layers
    assert not list(check_fetched_head(found))


def test_the_config_decides_where_the_tensors_cannot_be_read(head):
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    (head / "config.json").write_text(json.dumps(layouts.read_config(head) | {"num_hidden_layers": 10**9}))
    with pytest.raises(RecipeError, match="at most 64"):
        plan_for(head)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.model."])
def test_a_wrappers_prefix_on_every_name_changes_nothing(head, prefix):
    expected, file = plan_for(head).head.shape, head / "model.safetensors"
    tensors = {prefix + name: layouts.as_array(**entry) for name, entry in layouts.deserialize(file.read_bytes())}
    save_file(tensors, file)
    found = plan_for(head).head
    assert found.shape == expected
    assert not list(check_fetched_head(found))
