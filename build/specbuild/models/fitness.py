"""Models that no backend can speculate on, judged by their config. The torch backend also tests each at load."""

import re
from collections.abc import Iterator

from .features import Refusal
from .model_plan import ModelPlan

_STATE_KEYS = re.compile(r"state_size|ssm_state_size|mamba_d_state|lru_width|linear_conv_kernel_dim|conv_L_cache")
_STATE_NAMES = re.compile(r"mamba|rwkv|xlstm|recurrent|linear_attention|^conv$|^hybrid$")
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def unfit_for_speculation(model: ModelPlan) -> Iterator[Refusal]:
    config, what = model.checkpoint.text_config, f"is a {model.checkpoint.architecture}"
    names = [config.get("model_type"), *(config.get("layer_types") or ())]
    signs = [key for key, value in config.items() if value and _STATE_KEYS.fullmatch(key)]
    if signs := signs + [str(name) for name in names if _STATE_NAMES.search(str(name))]:
        yield Refusal(
            f"{what}, which keeps a recurrent state ({signs[0]}), "
            "so its cache cannot be rolled back after a rejected draft",
            "Choose a model with attention in every layer.",
        )
    elif config.get("is_encoder_decoder") or (
        config.get("architectures")
        and not config.get("auto_map")
        and not model.checkpoint.architecture.endswith(_CAUSAL)
    ):
        yield Refusal(f"{what}, which is not a causal language model", "Choose a decoder-only model with its head.")


def has_untrusted_code(model: ModelPlan) -> bool:
    return bool(model.checkpoint.config.get("auto_map")) and not model.spec.trust_remote_code
