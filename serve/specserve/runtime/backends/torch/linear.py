"""Linear layers for a few rows on the CPU.

Verifying pays only if several rows cost little more than one. Some BLAS builds read the weights once
for every row of x @ W.T, and only once in all for W @ x.T, so both are tried on this machine.
"""

import time
from typing import Any

import torch

_TRIAL_ROWS, _TRIAL_LAYERS, _WORTHWHILE = 4, 14, 0.85


class WeightsFirstLinear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        product = torch.mm(self.weight, x.reshape(-1, x.shape[-1]).T).T.contiguous()
        return (product if self.bias is None else product + self.bias).view(*x.shape[:-1], self.out_features)


def choose_linear_layers(model: Any) -> None:
    layers = [module for module in model.modules() if type(module) is torch.nn.Linear]

    def seconds(kind: Any) -> float:
        started = time.perf_counter()
        for layer in layers[:_TRIAL_LAYERS]:
            kind.forward(layer, layer.weight.new_ones(_TRIAL_ROWS, layer.in_features))
        return time.perf_counter() - started

    usual, other = [], []
    for _ in range(3):
        usual.append(seconds(torch.nn.Linear))
        other.append(seconds(WeightsFirstLinear))
    if min(other) < _WORTHWHILE * min(usual):
        for layer in layers:
            layer.__class__ = WeightsFirstLinear
