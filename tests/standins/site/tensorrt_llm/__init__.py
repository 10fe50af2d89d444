"""A stand-in for TensorRT-LLM's converter and LLM API. It refuses whatever the contract does not list."""

import json
from pathlib import Path

from .contract import check_keywords
from .llmapi import LLM, SamplingParams  # noqa: F401
from .models.families import ARCHITECTURES
from .models.modeling_utils import PretrainedModel


class Mapping:
    def __init__(self, **keywords):
        check_keywords("Mapping", keywords)
        vars(self).update({"world_size": 1, "rank": 0, "tp_size": 1, "pp_size": 1} | keywords)
        self.moe_ep_size = keywords.get("moe_ep_size", 1)
        if keywords.get("moe_tp_size", self.tp_size // self.moe_ep_size) * self.moe_ep_size != self.tp_size:
            raise ValueError("tp_size must equal moe_tp_size * moe_ep_size")
        if self.world_size != self.tp_size * self.pp_size or self.rank >= self.world_size:
            raise ValueError("world_size must equal pp_size * tp_size")


class AutoModelForCausalLM:
    @staticmethod
    def get_trtllm_model_class(hf_model_or_dir, trust_remote_code=False):
        assert not trust_remote_code
        if json.loads(Path(hf_model_or_dir + "/config.json").read_text())["architectures"][0] not in ARCHITECTURES:
            raise NotImplementedError
        return PretrainedModel
