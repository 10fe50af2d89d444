"""A key that a backend would drop is an error, and so is a checkpoint's code that would be passed over."""

import json

import pytest

from specbuild.errors import RecipeError
from specbuild.pipeline import Build
from specbuild.recipe import parse_recipe
from support.checkpoints import write_checkpoint
from support.llmapi_heads import write_head, write_target

FP8_CACHE = {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}


@pytest.fixture
def errors(tmp_path):
    def find(backend, target=None, draft=None, head=None, config=None, **keys):
        (tmp_path / "texts.txt").write_text("Some text")
        write_target(tmp_path / "target", weights=False, **config or {})
        keys["target"] = {"model": "target", **(target or {})}
        if draft is not None:
            keys["draft"] = {"model": str(write_checkpoint(tmp_path / "draft", weights=False)), **draft}
        if head is not None:
            keys["draft"] = {"model": str(write_head(tmp_path / "head", "eagle3")), **head}
        try:
            findings = Build(parse_recipe({"backend": backend, **keys}, tmp_path)).findings()
        except RecipeError as error:
            return str(error)
        return " ".join(f"{each.message} {each.fix}" for each in findings if each.level == "error")

    return find


@pytest.mark.parametrize(
    ("backend", "keys", "words"),
    [
        ("llmapi", {"target": {"build_flags": "--fast_build"}}, "target.build_flags"),
        ("llmapi", {"draft": {"calibration": "texts.txt"}}, "draft.calibration"),
        ("llmapi", {"draft": {"gpus": [1]}}, "draft.gpus is [1]"),
        ("llmapi", {"target": {"gpus": [1]}, "draft": {"gpus": [0]}}, "draft.gpus is [0]"),
        ("llmapi", {"target": {"tensor_parallel": 2}, "draft": {"tensor_parallel": 1}}, "draft.tensor_parallel is 1"),
        ("llmapi", {"draft": {"expert_parallel": 2}}, "draft.expert_parallel is 2"),
        ("llmapi", {"draft": {"kv_cache_quantization": "fp8"}}, "draft.kv_cache_quantization is fp8"),
        (
            "llmapi",
            {"target": {"kv_cache_quantization": "fp8"}, "draft": {"kv_cache_quantization": "none"}},
            "draft.kv_cache_quantization is none",
        ),
        ("llmapi", {"target": {"tensor_parallel": 2}, "head": {"tensor_parallel": 1}}, "draft.tensor_parallel is 1"),
        *(
            (backend, *case)
            for backend in ("llmapi", "tensorrt")
            for case in (
                ({"target": {"tensor_parallel": 1, "gpus": [0, 1]}}, "target.tensor_parallel is 1"),
                ({"target": {"kv_cache_quantization": "none"}, "config": FP8_CACHE}, "kv_cache_quantization is none"),
            )
        ),
        ("tensorrt", {"limits": {"max_seq_len": 64, "max_num_tokens": 64}}, "Set it to 72"),
        ("torch", {"target": {"compile": True}, "head": {"compile": True}}, "draft.compile is True"),
        ("torch", {"target": {"quantization": "int8"}, "head": {"quantization": "int8"}}, "draft.quantization is int8"),
        ("torch", {"target": {"device": "cpu"}, "gpu_memory_gib": 20}, "gpu_memory_gib is 20"),
        ("cpu", {"gpu_memory_gib": 20}, "gpu_memory_gib: 20"),
    ],
    ids=lambda value: value if isinstance(value, str) else json.dumps(value)[:40],
)
def test_a_key_that_would_be_dropped_is_an_error_with_a_step(errors, backend, keys, words):
    said = errors(backend, **keys)
    assert words in said
    assert "Remove" in said or "leave it out" in said


@pytest.mark.parametrize("kind", ["draft", "head"])
def test_a_draft_inside_its_target_may_repeat_the_targets_keys(errors, kind):
    shared = {"gpus": [2, 3], "tensor_parallel": 2, "kv_cache_quantization": "fp8"}
    assert not errors("llmapi", shared, **{kind: shared})


def test_torch_runs_transformers_own_class_for_a_checkpoint_with_code_only_if_the_recipe_says_so(errors):
    assert "may compute another model than transformers' own llama" in errors("torch", config=OWN_CODE)
    assert not errors("torch", {"trust_remote_code": False}, config=OWN_CODE)
    assert not errors("torch", {"trust_remote_code": True}, config=OWN_CODE)
    unknown = OWN_CODE | {"model_type": "mine"}
    assert "transformers has no mine" in errors("torch", {"trust_remote_code": False}, config=unknown)
