"""The families that the cpu engine runs. Each says how its config describes layers, where that is not as in a Llama."""

from typing import Any

from ....models.config import normalize_config
from .gemma import Gemma3, Gemma4, Gemma4Unified
from .hybrids import Lfm2, Qwen35
from .llama import Llama, Phi3, SmolLM3

__all__ = ["KINDS", "Llama", "read_family"]

# By model_type, with the name of its class without "ForCausalLM". A type that ends in `_text` may be nested in a config
# of the type without that, beside towers for images and sound.
KINDS: dict[str, tuple[str, type[Llama]]] = {
    "llama": ("Llama", Llama),
    "mistral": ("Mistral", Llama),
    "qwen2": ("Qwen2", Llama),
    "qwen3": ("Qwen3", Llama),
    "qwen3_5_text": ("Qwen3_5", Qwen35),
    "smollm3": ("SmolLM3", SmolLM3),
    "phi3": ("Phi3", Phi3),
    "gemma3_text": ("Gemma3", Gemma3),
    "gemma4_text": ("Gemma4", Gemma4),
    "gemma4_unified_text": ("Gemma4Unified", Gemma4Unified),
    "lfm2": ("Lfm2", Lfm2),
}


def read_family(config: dict[str, Any], name: str) -> Llama | None:
    """None if the engine has no such model. It raises a `RecipeError` for a config that cannot be read."""
    config = normalize_config(config, name)
    nested, classes = config.get("text_config"), set(config.get("architectures") or ())
    if (kind := f"{config.get('model_type')}{'_text' * bool(nested)}") not in KINDS:
        return None
    stem, family = KINDS[kind]
    if not classes <= {f"{stem}ForCausalLM", *[f"{stem}ForConditionalGeneration"] * bool(nested)}:
        return None
    outer = {key: config[key] for key in ("tie_word_embeddings", "auto_map") if key in config}
    return family((nested or config) | outer | {"model_type": kind, "architectures": []}, name)
