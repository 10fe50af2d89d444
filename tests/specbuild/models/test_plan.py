"""What is refused, and what is allowed, before any weights are read."""

import json

import pytest

from support.checkpoints import byte_tokenizer, write_checkpoint, write_tokenizer
from support.commands import cli, write_recipe


def dry_run(tmp_path, target=None, draft=None, status=0, **keys):
    target = write_checkpoint(tmp_path / "target", weights=False, **target or {})
    draft = draft is not None and write_checkpoint(tmp_path / "draft", weights=False, **draft)
    recipe = write_recipe(tmp_path, target, draft, **keys)
    return cli("build", recipe, "--out", tmp_path / "out", "--dry-run", status=status).stderr


def test_padding_is_not_a_mismatch(tmp_path):
    notes = dry_run(tmp_path, {"vocab_size": 152064}, {"vocab_size": 151936})
    assert "Note: The target's vocabulary has 152064 rows and the draft's 151936" in notes


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["<tool>"], []),
        ([], ["<tool>"]),
        (["<think>"], ["<tool>"]),
        (["<pad>", "<|reserved_1|>"], ["<|reserved_1|>", "<|reserved_2|>"]),
    ],
)
def test_extra_added_tokens_are_not_a_mismatch(tmp_path, ours, theirs):
    notes = dry_run(tmp_path, {"tokenizer": byte_tokenizer(ours)}, {"tokenizer": byte_tokenizer(theirs)})
    assert "added tokens differ, which is harmless" in notes


def test_two_swapped_ids_make_another_tokenizer_and_are_shown_where_that_is_refused(tmp_path):
    message = dry_run(tmp_path, {}, {"tokenizer": byte_tokenizer(swap="ab")}, status=2, backend="llmapi")
    assert "id 64 is 'a' in the target and 'b' in the draft; id 65 is 'b' in the target and 'a'" in message
    ours, theirs = ({"tokenizer": byte_tokenizer(added)} for added in (["<x>", "<y>"], ["<y>", "<x>"]))
    notes = dry_run(tmp_path, ours, theirs)
    assert "Note: The tokenizers differ" in notes
    assert "different token maps, at 2 ids" in notes


def test_a_draft_with_another_tokenizer_needs_a_template_that_compiles_or_none(tmp_path, tiny_target):
    draft = write_checkpoint(tmp_path / "draft", weights=False)
    for template, status, said in (("{% if", 2, "does not compile"), (None, 0, "read the target's prompt as text")):
        write_tokenizer(draft, byte_tokenizer(swap="ab"), template)
        recipe = write_recipe(tmp_path, tiny_target, draft)
        assert said in cli("build", recipe, "--out", tmp_path / "out", "--dry-run", status=status).stderr


def test_an_opt_draft_with_its_older_tokenizer_files_is_read_and_refused_for_its_architecture(tmp_path, tiny_target):
    opt = tmp_path / "opt"
    opt.mkdir()
    vocab = ["<s>", "<pad>", "</s>", "<unk>", ".", "Ġ", "t", "Ġt"]
    (opt / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocab)}))
    (opt / "merges.txt").write_text("#version: 0.2\nĠ t\n")
    (opt / "config.json").write_text(json.dumps({"architectures": ["OPTForCausalLM"], "model_type": "opt"}))
    (opt / "pytorch_model.bin").write_text("")
    message = cli("build", write_recipe(tmp_path, tiny_target, opt), "--out", tmp_path / "out", status=2).stderr
    assert "is a OPTForCausalLM, which the cpu backend does not implement" in message
    assert "pytorch_model.bin" in message


@pytest.mark.parametrize("trusted", [False, True])
def test_a_checkpoints_code_runs_only_if_the_recipe_says_so(tmp_path, trusted, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", weights=False)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text('{"a": 0}')
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    recipe = write_recipe(tmp_path, {"model": str(folder), "trust_remote_code": trusted})
    cli("build", recipe, "--out", tmp_path / "out", status=2)
    assert (tmp_path / "ran").exists() == trusted


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "truncate": False}}, "truncate = False"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling of type dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "without low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"head_dim": 20}, "head_dim = 20"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}, "MixtralForCausalLM"),
        ({"hidden_size": None}, "hidden_size is None"),
    ],
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(tmp_path, config, name):
    assert name in dry_run(tmp_path, config, status=2)


def test_limits_follow_the_models(tmp_path):
    short = {"max_position_embeddings": 512}
    message = dry_run(tmp_path, short, status=2, limits={"max_seq_len": 600})
    assert "limits.max_seq_len is 600" in message
    assert "Set it to 512 or less" in message
    assert "Past 512 tokens, a request goes on without the draft" in dry_run(tmp_path, {}, short)
    assert not (tmp_path / "out").exists()
