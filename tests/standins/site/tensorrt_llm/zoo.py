"""The model classes of the LLM API, and what each needs of a checkpoint and of the arguments. None is computed here.

The facts of 1.2 are from the source of 1.3.0rc3, less what came after 1.2's branch. The later ones are from copies of
the source from before and after 1.4.0rc1.
"""

from pathlib import Path
from typing import NamedTuple

from .speculation import NEWER, require


class Class(NamedTuple):
    hosts: bool = False  # It has a worker for the drafters that run in one engine.
    hybrid: bool = False
    processor: bool = False  # An input processor is registered for it.
    drafts_from_config: bool = False  # It builds an MTP drafter from another checkpoint's config.


_CLASSES = {
    **{f"{name}ForCausalLM": Class() for name in ("Gemma3", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen2Moe")},
    **{f"{name}ForCausalLM": Class(True) for name in ("Llama", "Qwen3", "Qwen3Moe", "GptOss", "DeepseekV3", "Glm4Moe")},
    "NemotronHForCausalLM": Class(hosts=NEWER, hybrid=True),
    "Qwen3NextForCausalLM": Class(hosts=True, hybrid=True),
    "Gemma3ForConditionalGeneration": Class(processor=True),
    "Llama4ForConditionalGeneration": Class(hosts=True, processor=True),
    "Mistral3ForConditionalGeneration": Class(processor=True),
}
_MTP_TYPES = ["deepseek_v3", "deepseek_v32", "glm4_moe"]
_ROLLS_BACK = []  # the kinds of speculation whose worker calls update_mamba_states
if NEWER:
    _CLASSES |= {
        "DeepseekV4ForCausalLM": Class(hosts=True),
        "GlmMoeDsaForCausalLM": Class(hosts=True),
        "Gemma4ForConditionalGeneration": Class(hosts=True, processor=True, drafts_from_config=True),
        "Qwen3_5ForConditionalGeneration": Class(hosts=True, hybrid=True, processor=True),
        "Qwen3_5MoeForConditionalGeneration": Class(hosts=True, hybrid=True, processor=True),
    }
    _MTP_TYPES += ["glm_moe_dsa", "deepseek_v4", "nemotron_h", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
    _ROLLS_BACK += ["MTP", "Eagle3", "DFlash", "DSpark", "SA"]


def load(folder, config, arguments):
    architecture, decoder = config["architectures"][0], config.get("text_config", config)
    require(architecture in _CLASSES, f"Unknown architecture for AutoModelForCausalLM: {architecture}")
    kind, speculation, cache = _CLASSES[architecture], arguments.speculative_config, arguments.kv_cache_config
    if architecture.startswith("Mistral3"):  # 1.2 pins transformers 4.57, and every release builds a dense Mistral.
        require(decoder["model_type"] in ("mistral", *["ministral3"] * NEWER), f"KeyError: {decoder['model_type']}")
    if kind.processor:
        _load_processor(Path(folder))
    if kind.hybrid and not NEWER:  # The default is to reuse blocks.
        require(cache.enable_block_reuse is False, "mamba hybrid cache requires block reuse to be disabled")
    if not speculation:
        return
    assert not kind.hybrid or speculation.kind in _ROLLS_BACK, "rejected tokens would stay in the recurrent state"
    require(kind.hosts or not speculation.one_engine, "the target returned logits, and the sampler wants new_tokens")
    if speculation.kind == "MTP" and speculation.path:
        require(kind.drafts_from_config, "the checkpoint would be taken for replacements of the target's MTP layers")
    elif speculation.kind == "MTP":
        require(decoder["model_type"] in _MTP_TYPES, f"Model type {decoder['model_type']} not supported for MTP")
        layers = decoder.get("num_nextn_predict_layers") or decoder.get("mtp_num_hidden_layers")
        require(layers, "the config has no num_nextn_predict_layers")


def _load_processor(folder):
    """AutoProcessor reads the model's folder, whatever the arguments say of the tokenizer or of the encoder."""
    for names in (("preprocessor_config.json", "processor_config.json"), ("tokenizer.json", "tokenizer.model")):
        if not any((folder / name).is_file() for name in names):
            raise OSError(f"Can't load the processor of {folder}, which has no {names[0]}")
