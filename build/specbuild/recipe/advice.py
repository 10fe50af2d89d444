"""What a model's name or folder suggests, and which targets `init` and `tune` send from engines to a head.

A round on engines costs several milliseconds beside the target's step. A small target's step is no longer than that.
"""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from specserve.runtime.backends import BACKENDS

_SMALL = 10e9  # parameters
# It drafts for a target of any family, on a backend that runs our loop, if the target is many times as large.
SMALL_DRAFT, _LEAST_FOR_SMALL_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e9
_EXAMPLES = Path(__file__).parents[1] / "recipes"
# The first match decides, because a later kind of head keeps the keys of the kind that it extends.
_METHOD_PATTERNS = {
    "mtp": r"gemma-?4[\w.-]*assistant",
    "dspark": "dspark|markov_rank",
    "dflash": "dflash",
    "eagle3": r"eagle-?3|draft_vocab_size",
}
_SIZE_IN_NAME = re.compile(r"(?:^|[-_])(\d+(?:\.\d+)?)([bm])(?:$|[-_])", re.IGNORECASE)


class KnownHead(NamedTuple):
    model: str
    backend: str


def suits_a_head(backend: str, parameters: float | None) -> bool:
    return backend in BACKENDS and BACKENDS[backend].builds_on_gpu and parameters is not None and parameters < _SMALL


def suits_a_small_draft(backend: str, parameters: float | None) -> bool:
    is_large = parameters is not None and parameters >= _LEAST_FOR_SMALL_DRAFT
    return is_large and BACKENDS[backend].plans_rounds and not suits_a_head(backend, parameters)


def likely_parameters(target: str) -> float | None:
    """Guess a model's size without asking the hub, from a folder's 16-bit weights or else from its name."""
    if weights := glob.glob("*.safetensors", root_dir=(folder := os.path.expanduser(target))):
        return sum(os.path.getsize(file) for name in weights if os.path.isfile(file := Path(folder, name))) / 2
    size = _SIZE_IN_NAME.search(Path(target).name)
    return float(size[1]) * {"b": 1e9, "m": 1e6}[size[2].lower()] if size else None


def likely_method(draft: str | None) -> str:
    """Guess a draft's method without asking the hub, from a folder's config or else from the words in a hub id."""
    config = Path(os.path.expanduser(draft or ""), "config.json")
    text = config.read_text(errors="replace") if draft and os.path.isfile(config) else Path(draft or "").name
    return next((method for method, sign in _METHOD_PATTERNS.items() if re.search(sign, text, re.IGNORECASE)), "model")


def known_head(target: str) -> KnownHead | None:
    """The head that one of the example recipes gives this target."""
    for path in sorted(_EXAMPLES.glob("*.yaml")):
        recipe = yaml.safe_load(path.read_bytes())
        draft = recipe.get("draft", {}).get("model")
        if recipe["target"]["model"].lower() == target.lower() and likely_method(draft) != "model":
            return KnownHead(draft, recipe["backend"])
    return None


def head_advice(target: str) -> str:
    head = known_head(target)
    flags = f"--backend {head.backend} --draft {head.model}" if head else "--backend llmapi --draft HEAD"
    which = "" if head else ", where HEAD is an EAGLE-3 head that was trained for it"
    return (
        f"A target under {_SMALL / 1e9:.0f}B parameters gains little from a draft model on engines: by estimate, 1.1x "
        "to 1.3x for 8B on an H100. A head should gain more, and the tensorrt backend runs none. "
        f"Pass `{flags}` to `init` or `tune`{which}."
    )
