"""A stand-in for TensorRT-LLM's converter and LLM API. It refuses whatever the contract does not list."""

import json
from pathlib import Path

from .contract import check_keywords
from .llmapi import LLM, SamplingParams  # noqa: F401
from .models.modeling_utils import PretrainedModel

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


class Mapping:
    def __init__(self, **keywords):
        check_keywords("Mapping", keywords)
        vars(self).update({"world_size": 1, "rank": 0, "tp_size": 1, "pp_size": 1} | keywords)
        if self.world_size != self.tp_size * self.pp_size or self.rank >= self.world_size:
            raise ValueError("world_size must equal pp_size * tp_size")


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(hf_model_or_dir, trust_remote_code=False):
        assert not trust_remote_code
        if json.loads(Path(hf_model_or_dir + "/config.json").read_text())["architectures"][0] not in _ARCHITECTURES:
            raise NotImplementedError
        return PretrainedModel
