"""Loads a model of the torch backend, on the fast runner if that can serve it, and otherwise on transformers'."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ...api.heads import HeadEntry
from ...api.manifest import EngineEntry
from ...engine.runner import Runner, pages_for
from . import TorchSettings
from .checkpoint import ModelError, placing_of, read_causal_lm
from .device import device_for
from .fallback import FailedCheck, try_kernels
from .fast import OLDEST_SM, PAGE, dtype_of, obstacle
from .heads import TappedRunner
from .heads.runner import HeadRunner
from .runner import TorchRunner

log = logging.getLogger(__name__)


def load_runner(folder: Path, entry: EngineEntry, slots: int, taps: Sequence[int] = ()) -> Runner:
    settings, config = entry.settings_as(TorchSettings), json.loads((folder / "config.json").read_bytes())
    int8 = entry.quantization == "int8" and not config.get("quantization_config")
    place = placing_of(entry)["device_map"]
    reason = obstacle(config, settings)
    if not reason and place == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        reason = "there is no GPU"
    is_expected = bool(reason)
    if not reason:
        model = read_causal_lm(folder, entry, dtype_of(config, settings), {"device_map": "cpu"})
        made = try_kernels(lambda: _fast_runner(model, torch.device(place), entry, slots, int8, taps))
        if not isinstance(made, str):
            return made
        reason, model = made, None
    refusal = f"The fast runner cannot serve {entry.model}, because {reason}."
    if settings.runner == "fast":
        raise ModelError(f"{refusal} Remove `runner: fast`, and the transformers runner will serve it.")
    if int8 or not is_expected:
        advice = "It has no int8, and so takes more memory" if int8 else "`runner: transformers` skips the attempt"
        log.warning(f"{refusal} The slower transformers runner serves it instead. {advice}.")
    return TorchRunner(folder, entry, slots, taps)


def load_head(folder: Path, entry: HeadEntry, target: TappedRunner) -> Runner:
    return HeadRunner(folder, entry, target)


def _fast_runner(model: Any, place: Any, entry: EngineEntry, slots: int, int8: bool, taps: Sequence[int]) -> Runner:
    if place.type == "cuda" and (torch.version.hip or 10 * torch.cuda.get_device_capability(place)[0] < OLDEST_SM):
        raise FailedCheck(f"it needs an NVIDIA GPU from Ampere on, and this is a {torch.cuda.get_device_name(place)}")
    from .fast.checks import proven_runner

    kv_tokens = entry.settings_as(TorchSettings).kv_tokens or slots * pages_for(entry.max_seq_len, PAGE) * PAGE
    # The checks at the start run two sequences.
    return proven_runner(model, device_for(place), entry.max_seq_len, max(slots, 2), kv_tokens, int8, taps)
