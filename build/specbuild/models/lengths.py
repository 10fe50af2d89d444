"""Context lengths beyond which a backend's answers would differ from the model's own."""

from collections.abc import Iterator

from ..errors import Finding
from .architecture import family_of, rope_parameters
from .families import GEMMAS, with_defaults
from .model_plan import ModelPlan

_BY_BATCH = "once a batch passes {} tokens, so answers would depend on one another"


def check_longrope(model: ModelPlan, when: str = _BY_BATCH) -> Iterator[Finding]:
    config = with_defaults(model.checkpoint.text_config)
    rope = rope_parameters(config)
    switch = rope.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
    if model.role == "target" and rope["rope_type"] == "longrope" and switch and model.max_seq_len > switch:
        yield Finding(
            "error",
            f"The {model.label} changes its rotary frequencies {when.format(switch)}.",
            f"Set limits.max_seq_len to {switch} or less; it is {model.max_seq_len}.",
        )


def check_window(model: ModelPlan, runner: str) -> Iterator[Finding]:
    """TensorRT-LLM applies sliding windows only for Gemma. For other families it ignores them."""
    if family_of(model.checkpoint.config) in (None, *GEMMAS):
        return
    if windows := [window for window in model.architecture.windows if window and window < model.max_seq_len]:
        yield Finding(
            "error",
            f"The {model.label} has sliding_window = {windows[0]}, which {runner} would not apply.",
            f"Set max_seq_len to {windows[0]} or less; it is {model.max_seq_len}. `backend: torch` applies it.",
        )
