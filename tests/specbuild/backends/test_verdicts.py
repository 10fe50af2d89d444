"""What `check` says of each current family on torch, cpu and tensorrt is what building and loading then do."""

import json
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import transformers
from click.testing import CliRunner

from specbuild import LocalClient
from specserve.cli.root import main
from specserve.runtime.backends.torch.checkpoint import ModelError
from specserve.runtime.engine.runner import Segment
from standins.engines import open_engine
from support.checkpoints import byte_tokenizer
from support.commands import cli, write_recipe
from support.current_models import CURRENT, write_assistant, write_current
from support.families import VISION, family_config, greedy_tokens, write_family
from support.fitted_heads import write_head_for
from support.transformers_models import LLAMA_LIKE, load, write_model

pytestmark = pytest.mark.slow

PROMPT = "It is longer than any window or chunk, and it repeats itself so that lookup drafts. " * 2
TOKENS, COUNT = byte_tokenizer().encode(PROMPT).ids, 6
LIMITS = {"max_seq_len": 200, "max_batch_size": 2}
# Qwen3 is there so that every backend has a model that it serves.
SERVED = {
    "torch": {"qwen3.5", "qwen3.5-moe", "nemotron-3", "lfm2", "gemma-4", "gpt-oss", "llama-4", "mistral-3", "qwen3"},
    "cpu": {"qwen3.5", "lfm2", "gemma-4", "qwen3"},
    "tensorrt": {"qwen3"},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp("models") / family
        if family == "assistant":
            return folder, write_assistant(folder)
        if family in CURRENT:
            return folder, write_current(folder, family)
        return folder, write_family(folder, family_config(family, max_position_embeddings=256))

    return write


def errors(recipe):
    """What `check` objects to. A recipe that it refuses does not build."""
    result = CliRunner().invoke(main, ["check", str(recipe)])
    if not result.exit_code:
        return ""
    first = re.search(r"^Error: (.*)", result.output, re.MULTILINE)[1]
    assert first in cli("build", recipe, "--out", recipe.parent / "out", status=2).stderr
    assert not (recipe.parent / "out").exists()
    return result.output


def built_answer(recipe, backend):
    cli("build", recipe, "--out", out := recipe.parent / "out")
    if backend == "tensorrt":
        engine, tokens = open_engine(out / "tiny_target/1", recipe.parent / "unpacked", 1), list(TOKENS)
        for _ in range(COUNT):
            tokens.append(int(np.argmax(engine.forward([Segment(0, 0, tokens, 1)])[0])))
        return tokens[-COUNT:]
    with LocalClient(out) as client:
        reply = client.generate(PROMPT, max_tokens=COUNT, end_id=-1, draft_tokens=3)
    assert reply.speculation.drafted
    return reply.token_ids


@pytest.mark.parametrize("backend", SERVED)
@pytest.mark.parametrize("family", [*CURRENT, "qwen3"])
def test_a_pass_answers_as_transformers_does_and_a_refusal_does_not_build(request, tmp_path, written, family, backend):
    if backend == "tensorrt":
        request.getfixturevalue("machine")
    folder, model = written(family)
    recipe = write_recipe(tmp_path, folder, folder, backend=backend, limits=LIMITS)
    said = errors(recipe)
    assert (not said) == (family in SERVED[backend]), said
    if not said:
        assert built_answer(recipe, backend) == greedy_tokens(model, TOKENS, COUNT)
        return
    assert CURRENT[family].architecture in said
    assert ("`backend: torch`" in said) == (family in SERVED["torch"])
    assert "`backend: vllm`" in said
    if backend == "torch":  # The refusal is not overcautious.
        with pytest.raises(ModelError):
            load(folder)


@pytest.mark.parametrize("backend", SERVED)
@pytest.mark.parametrize("family", [name for name, record in CURRENT.items() if record.drafter])
def test_a_familys_own_drafter_is_refused_with_a_backend_that_runs_it(tmp_path, written, family, backend):
    draft = {"method": "mtp"} if CURRENT[family].drafter == "mtp" else written("assistant")[0]
    said = errors(write_recipe(tmp_path, written(family)[0], draft, backend=backend, limits=LIMITS))
    if family == "qwen3.5" and backend != "tensorrt":
        assert not said
        return
    reason = "of a kind that the tensorrt backend does not run" if backend == "tensorrt" else "MTP that runs in process"
    (line,) = (line for line in said.splitlines() if reason in line)
    assert "`backend: vllm`" in line
    assert ("`backend: torch`" in line) == (family == "qwen3.5")


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("family", sorted(SERVED["torch"] & CURRENT.keys()))
def test_a_head_that_passes_on_torch_loads_and_changes_no_token(tmp_path, written, family, method):
    folder, model = written(family)
    head = write_head_for(folder, tmp_path / "head", method)
    recipe = write_recipe(tmp_path, folder, head, backend="torch", limits=LIMITS, speculation={"prompt_lookup": False})
    assert built_answer(recipe, "torch") == greedy_tokens(model, TOKENS, COUNT)


def test_an_assistant_is_no_model_of_its_own(tmp_path, written):
    target, assistant = written("gemma-4")[0], written("assistant")[0]
    assert errors(write_recipe(tmp_path, assistant, backend="torch"))
    assert errors(write_recipe(tmp_path, target, {"model": str(assistant), "method": "model"}, backend="torch"))


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("openai-gpt", {}, "keeps no KV cache"),
        ("xlnet", {"d_head": 8, "d_inner": 32}, "keeps no KV cache"),
        ("cpmant", {"dim_ff": 32, "dim_head": 8}, "attends to later tokens"),
        ("minimax", {**LLAMA_LIKE, "num_local_experts": 2}, "(linear_attention)"),
        ("zamba", {**LLAMA_LIKE, "num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1}, "(mamba_d_"),
        ("gpt_neox_japanese", {}, None),
    ],
)
def test_the_verdict_on_an_odd_cache_is_the_runners(tmp_path, kind, config, cause):
    write_model(folder := tmp_path / "model", kind, **config)
    saved = json.loads((folder / "config.json").read_text())
    saved.pop("layer_types", None)  # transformers derives them, and published configs often leave them out.
    (folder / "config.json").write_text(json.dumps(saved))
    said = errors(write_recipe(tmp_path, folder, backend="torch"))
    if cause:
        assert cause in said
        with pytest.raises(ModelError, match="cannot be rolled back"):
            load(folder)
    else:
        assert not said
        assert load(folder).slots


@pytest.mark.full
@pytest.mark.parametrize(("family", "is_served"), [("gpt-oss", True), ("glm-5", False)])
def test_an_install_without_torch_gives_the_same_advice(tmp_path, written, family, is_served):
    code = "import sys; sys.modules['torch'] = None; from specserve.cli.root import main; main()"
    command = [sys.executable, "-c", code, "check", write_recipe(tmp_path, written(family)[0])]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert "which the cpu backend does not implement" in said
    assert ("`backend: torch`" in said) == is_served


def test_the_text_of_llama_vision_is_served_without_its_cross_attention(tmp_path):
    text = family_config("llama", num_hidden_layers=3).to_dict() | {"cross_attention_layers": [1]}
    vision = VISION | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    del text["model_type"], vision["num_attention_heads"]
    config = transformers.MllamaConfig(text_config=text, vision_config=vision | {"vision_output_dim": 64})
    model = write_family(folder := tmp_path / "model", config, transformers.AutoModelForImageTextToText)
    recipe = write_recipe(tmp_path, folder, folder, backend="torch", limits=LIMITS)
    assert built_answer(recipe, "torch") == greedy_tokens(model, TOKENS, COUNT)
