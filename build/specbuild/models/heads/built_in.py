"""Heads inside a target's own checkpoint: MTP layers, or the DSpark stages that some models have in their place."""

import re
from dataclasses import dataclass

from specserve.runtime.api.heads import HeadMethod

from ..checkpoint import Checkpoint
from ..settings import Settings, without_nulls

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


def lacks_head_tensors(target: Checkpoint, layers: int) -> bool:
    """Whether the weights are known to hold no head of so many layers. Only their index or their headers are read."""
    names = list(target.weight_index.get("weight_map") or target.tensor_shapes)
    if not names or any(_OWN_NAME.search(name) for name in names):
        return False
    stored = {int(found[1]) for name in names if (found := _DECODER_LAYER.match(name))}
    first = target.setting("num_hidden_layers") or 0
    return not all(layer in stored for layer in range(first, first + layers))
