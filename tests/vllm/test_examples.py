"""The example recipes for the current families."""

from pathlib import Path

import pytest
import yaml

import specbuild
from support.commands import cli
from support.current_models import CURRENT, write_assistant, write_current

EXAMPLES = [yaml.safe_load(path.read_text()) for path in (Path(specbuild.__file__).parent / "recipes").glob("*.yaml")]
# Enough heads for the examples' ranks.
WIDER = {
    "nemotron-3": {"num_attention_heads": 8, "n_groups": 8},
    "glm-5": {"num_attention_heads": 16, "num_key_value_heads": 16},
}


@pytest.mark.parametrize("family", CURRENT)
def test_each_family_has_one_that_passes_check_with_a_tiny_checkpoint(tmp_path, family):
    record = CURRENT[family]
    on_vllm = (each for each in EXAMPLES if each.get("backend") == "vllm")
    (recipe,) = (each for each in on_vllm if each["target"]["model"].startswith(record.published))
    write_current(tmp_path / "model", family, max_position_embeddings=8192, **WIDER.get(family, {}))
    tiny = recipe | {"target": recipe["target"] | {"model": str(tmp_path / "model")}}
    if record.drafter == "assistant":
        write_assistant(tmp_path / "assistant")
        tiny["draft"] = recipe["draft"] | {"model": str(tmp_path / "assistant")}
    elif record.drafter:
        assert recipe["draft"] == {"method": "mtp"}
    else:
        tiny.pop("draft", None)  # A head from elsewhere has no tiny counterpart.
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tiny))
    cli("check", tmp_path / "recipe.yaml")
