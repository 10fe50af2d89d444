"""Which layers of the target a head reads. Some formats number a state by the layer that it enters, and others by the
layer that it leaves. We always use the layer that it enters.
"""

from specserve.runtime.api.errors import brief

from ...errors import RecipeError
from .recognition import HeadCheckpoint

# Where the ids may stand, in vLLM's order of precedence, and what to add to them.
_PLACES = (
    (None, "eagle_aux_hidden_state_layer_ids", 0),  # speculators, and vLLM's reading of a flat config
    (None, "aux_hidden_state_layer_ids", 0),  # speculators' DFlash
    ("dflash_config", "target_layer_ids", 1),  # z-lab
    (None, "target_layer_ids", 1),  # DeepSpec
    ("eagle_config", "eagle_aux_hidden_state_layer_ids", 1),  # SpecForge and Model Optimizer
)
TAP_KEYS = {key for _, key, _ in _PLACES}


def read_taps(head: HeadCheckpoint, target_layers: int, layers: int) -> list[int]:
    """In ascending order. `layers` are the head's own."""
    for section, key, shift in _PLACES:
        if not (ids := ((head.config.get(section) or {}) if section else head.config).get(key)):
            continue
        named = f"{key} is {brief(ids)} in the config.json of {head.name}"
        if not isinstance(ids, list) or not all(type(each) is int for each in ids) or len(set(ids)) < len(ids):
            raise RecipeError(f"{named}; it must be a list of different layers.")
        if key == "target_layer_ids" and (ids != sorted(ids) or ids[-1] == target_layers - 1):
            # The authors' code joins them as listed and norms the last layer's output. Other servers do neither.
            raise RecipeError(
                f"{named}, whose meaning differs from one trainer to another. "
                "Choose a head whose layers are in ascending order, without the target's last."
            )
        return sorted(each + shift for each in ids)
    if head.method == "eagle3":
        return sorted([2, target_layers // 2, target_layers - 3])
    if head.layout == "speculators":
        raise RecipeError(
            f"The config.json of {head.name} has no aux_hidden_state_layer_ids. Add those of its training."
        )
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) + 1 for index in range(layers)]
