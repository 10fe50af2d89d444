"""Which of the target's layers a head reads. The formats number them in two ways."""

from specserve.runtime.api.errors import brief

from ...errors import RecipeError
from ..settings import Settings
from .recognition import HeadCheckpoint

# The section and key that may list the tapped layers, in vLLM's order of precedence. The number is 1 for a format
# that counts a hidden state by the layer that it leaves, since we always count it by the layer that it enters.
_PLACES = (
    (None, "eagle_aux_hidden_state_layer_ids", 0),  # speculators, and vLLM's reading of a flat config
    (None, "aux_hidden_state_layer_ids", 0),  # speculators' DFlash and DSpark
    ("dflash_config", "target_layer_ids", 1),  # z-lab, and SpecForge's DSpark
    (None, "dspark_target_layer_ids", 1),  # DeepSeek and MiniMax
    (None, "target_layer_ids", 1),  # DeepSpec
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),  # SpecForge and Model Optimizer
)
TAP_KEYS = {key for _, key, _ in _PLACES}


def listed_taps(config: Settings) -> tuple[str, list[int]] | None:
    """The key that lists the taps, and the layers whose input they are, in the order of that list."""
    for section, key, shift in _PLACES:
        if (place := config.section(section) if section else config).values.get(key):
            return key, [each + shift for each in place.layer_ids(key)]
    return None


def read_taps(head: HeadCheckpoint, target_layers: int, layers: int) -> list[int]:
    """The target's layers whose input the head reads, in ascending order. `layers` is the number of the head's own."""
    if found := listed_taps(Settings(head.config, head.name)):
        key, taps = found
        if key == "target_layer_ids" and (taps != sorted(taps) or taps[-1] == target_layers):
            # The authors' code joins them as listed and norms the last layer's output. Other servers do neither.
            raise RecipeError(
                f"{key} is {brief([tap - 1 for tap in taps])} in the config.json of {head.name}, whose meaning differs "
                "from one trainer to another. Choose a head whose layers are in ascending order, without the "
                "target's last."
            )
        return sorted(taps)
    if head.method == "eagle3":
        return sorted([2, target_layers // 2, target_layers - 3])
    if head.layout == "speculators":
        raise RecipeError(
            f"The config.json of {head.name} has no aux_hidden_state_layer_ids. Add those of its training."
        )
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) + 1 for index in range(layers)]
