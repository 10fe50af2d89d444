"""Catches the states that enter some layers of a transformers model.

Its own `output_hidden_states` would hold those of every layer until the pass ends, and gives the last one only normed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .checkpoint import ModelError

_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "norm_f", "embedding_norm")


class Taps:
    def __init__(self, model: Any, name: str, layers: int, wanted: Sequence[int]) -> None:
        self._place = model.device
        # Llama 4's `get_decoder` returns the whole model, so the norm is looked for beside the layers.
        stacks = (
            (owner, each)
            for owner in model.get_decoder().modules()
            for each in owner.children()
            if isinstance(each, torch.nn.ModuleList) and len(each) == layers
        )
        decoder, stack = next(stacks, (None, [None] * layers))
        norms = (getattr(decoder, each, None) for each in _FINAL_NORMS)
        modules: list[Any] = [*stack, next(filter(None, norms), None)]
        self._caught: list[Any] = [None] * len(wanted)
        for column, layer in enumerate(wanted):
            if modules[layer] is None:
                raise ModelError(
                    f"The head reads the input of layer {layer}, which cannot be found in {name}. Use a draft model."
                )
            modules[layer].register_forward_pre_hook(partial(self._catch, column), with_kwargs=True)

    def take(self) -> Any:
        """Those of the latest pass, as [batch, taps, tokens, width]."""
        return torch.stack(self._caught, dim=1)

    def _catch(self, column: int, _: Any, inputs: Sequence[Any], named: dict[str, Any]) -> None:
        # It is copied, since a layer may add to its input in place.
        self._caught[column] = (inputs[0] if inputs else named["hidden_states"]).to(self._place, copy=True)
