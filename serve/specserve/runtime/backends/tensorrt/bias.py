"""A call's `embedding_bias`, which carries logit_bias, a grammar's mask, and penalties that spare the prompt.

The engine adds the bias, divides by the temperature, applies the repetition penalty, and then subtracts the other two.
Those count the whole input, because the Triton backend has no tensor for the executor's `prompt_ignore_length`. So
where they must count only the output, the bias takes their place.
"""

from collections.abc import Sequence

import numpy as np

from ...api.errors import UnsupportedOption, brief
from ...api.manifest import TensorRtEngine
from ...api.tokens import Mask, TokenRequest
from .requests import Tensors, ban

_TEMPERATURE_GUARD = 1e-6  # The engine adds this to any temperature but 1.


def check_bias(request: TokenRequest, engine: TensorRtEngine, takes_bias: bool) -> None:
    """Refuse options that need a bias which the target cannot take. A draft can run without the bias."""
    options, penalty = request.options, _sparing_penalty(request)
    if not takes_bias and (name := "logit_bias" if options.biases else penalty):
        raise UnsupportedOption(
            f"{name} is {brief(getattr(options, name))}, which needs a bias on the logits, and TensorRT-LLM takes none "
            f"where {len(engine.gpus)} GPUs do not split the vocabulary evenly. "
            "Leave it out, or build with another tensor_parallel.",
            param=name,
        )
    # The repetition penalty would scale the bias up or down, by the sign of a logit that we never see.
    if penalty and options.repetition_penalty != 1:
        raise UnsupportedOption(
            f"repetition_penalty is {options.repetition_penalty:g}, which the tensorrt backend cannot combine with a "
            f"{penalty} that does not count the prompt. Leave one of the two out.",
            param="repetition_penalty",
        )


def bias_tensors(
    request: TokenRequest, width: int, takes_bias: bool, tokens: Sequence[int], mask: Mask | None
) -> Tensors:
    """The bias for a call that continues `tokens`. `width` is the engine's padded vocabulary size."""
    options, penalty = request.options, _sparing_penalty(request)
    if mask is not None:  # An engine's vocabulary may be wider than its model's.
        mask = np.pad(mask, (0, width - len(mask)))
    if not takes_bias:
        return {} if mask is None else ban(np.flatnonzero(~mask))
    if mask is None and not options.biases and not penalty:
        return {}
    bias = np.zeros(width, np.float32)
    for token, gain in options.biases.items():
        if token < width:  # A draft's vocabulary may be narrower.
            bias[token] = gain
    if penalty:
        written, counts = np.unique(np.array(tokens[request.penalty_start :], np.int64), return_counts=True)
        temperature = options.effective_temperature
        divisor = temperature + _TEMPERATURE_GUARD * (temperature != 1)
        bias[written] -= (options.presence_penalty + options.frequency_penalty * counts) * divisor
    if mask is not None:
        bias[~mask] = -np.inf  # Infinity survives any temperature. The engine clamps it to its type's minimum.
    return {"embedding_bias": bias[None]}


def _sparing_penalty(request: TokenRequest) -> str | None:
    """The name of a penalty that is set and must not count the prompt."""
    names = ("presence_penalty", "frequency_penalty") if request.penalty_start else ()
    return next((name for name in names if getattr(request.options, name)), None)
