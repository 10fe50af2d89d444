"""Heads inside a target's own checkpoint: MTP layers, or the DSpark stages that some models have in their place."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from specserve.runtime.api.heads import HeadMethod, HeadShape

from ..architecture import inverse_frequencies, read_architecture, rotary_scale, text_rope, unsupported_rope
from ..checkpoint import Checkpoint
from ..config import QWEN3_5_DEFAULTS
from ..features import unusual_keys
from ..settings import Settings, without_nulls
from ..stored_tensors import by_usual_name

MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
# A checkpoint keeps its head under a name of its own, or numbers the head's layers on from the decoder's last.
_OWN_NAME = re.compile(r"(^|\.)(mtp|nextn)")
_DECODER_LAYER = re.compile(r"(?:(?:language_)?model\.)*layers\.(\d+)\.")


@dataclass(frozen=True)
class BuiltInHead:
    method: HeadMethod
    layers: int  # 0 if the config has no head
    block_tokens: int | None = None


def built_in_head(target: Checkpoint) -> BuiltInHead:
    """The head that the target's config describes. A model with DSpark stages still counts MTP layers that it lacks."""
    config = Settings(without_nulls(target.text_config), target.name)
    if config.values.get("dspark_target_layer_ids"):  # DeepSeek V4
        return BuiltInHead("dspark", config.number("n_mtp_layers", 3), config.block_size("dspark_block_size"))
    if isinstance(config.values.get("mtp_config"), dict):
        head = config.section("mtp_config")
        if "dspark" in head.values:  # Mistral Large 4
            return BuiltInHead("dspark", head.number("n_layers"), head.number("depth"))
        if "target_layer_ids" in head.values:  # Inkling 2, whose block begins with a token that is already known
            return BuiltInHead("dspark", head.number("num_hidden_layers", 1), head.number("block_size", 8) - 1)
    return BuiltInHead("mtp", target.setting(*MTP_KEYS) or 0)


def mtp_shape(target: Checkpoint) -> HeadShape | None:
    """The target's own head, if it is the kind that our own engine computes: one dense layer of Qwen3.5's."""
    config = QWEN3_5_DEFAULTS | target.text_config
    is_ours = config.get("model_type") == "qwen3_5_text" and target.setting(*MTP_KEYS) == 1
    if not is_ours or target.quantization or config.get("mtp_use_dedicated_embeddings"):
        return None
    sizes, settings = read_architecture(config | {"text_config": None}, target.name), Settings(config, target.name)
    rope, turned = text_rope(sizes.rope), int(sizes.head_size * min(settings.real("partial_rotary_factor", 1), 1))
    if any([*unsupported_rope(rope), *unusual_keys(config, ["hidden_act"])]):
        return None
    return HeadShape(
        *("mtp", [sizes.layers], sizes.hidden_size, sizes.vocab_size, sizes.vocab_size, sizes.hidden_size),
        *(sizes.intermediate_size, sizes.heads, sizes.kv_heads, sizes.head_size),
        [None],
        sizes.norm_epsilon,
        *(inverse_frequencies(rope, turned), rotary_scale(rope)),
        attention_bias=bool(config.get("attention_bias")),
        qk_norm=True,
        gated_attention=True,
        norm_offset=1.0,
        norm_before_fc=True,
        norm_output=True,
    )


def mtp_names(stored: Collection[str]) -> dict[str, str]:
    """The stored name of each tensor of `mtp_shape`. As in vLLM, the head reads the target's state after its norm."""
    own = {name.removeprefix("mtp."): name for name in stored if name.startswith("mtp.")}
    norm = by_usual_name(stored).get("model.norm.weight")
    return own | ({"input_norm.weight": norm} if norm else {})


def lacks_head_tensors(target: Checkpoint, layers: int) -> bool:
    """Whether the weights are known to hold no head of so many layers. Only their index or their headers are read."""
    names = list(target.weight_index.get("weight_map") or target.tensor_shapes)
    if not names or any(_OWN_NAME.search(name) for name in names):
        return False
    stored = {int(found[1]) for name in names if (found := _DECODER_LAYER.match(name))}
    first = target.setting("num_hidden_layers") or 0
    return not all(layer in stored for layer in range(first, first + layers))
