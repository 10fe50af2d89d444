"""A call's `embedding_bias`, which carries logit_bias, a grammar's mask, and penalties that spare the prompt.

The engine adds the bias, divides by the temperature, applies the repetition penalty, and then subtracts the other two.
Those count the whole input, because the Triton backend has no tensor for the executor's `prompt_ignore_length`. So the
bias refunds what the prompt is charged.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...api.errors import UnsupportedOption, brief
from ...api.manifest import TensorRtEngine
from ...api.options import Options
from ...api.tokens import Mask, TokenRequest
from .requests import Tensors, ban

_TEMPERATURE_GUARD = 1e-6  # The engine adds this to any temperature but 1.
_FLOAT16_REFUND = 128  # A larger one could be rounded by more than 1/32 of a logit.


def check_bias(request: TokenRequest, engine: TensorRtEngine, takes_bias: bool) -> None:
    """Refuse what the target's bias cannot carry. A draft may do without one."""
    options, penalty = request.options, _sparing_penalty(request)
    if not takes_bias and (name := "logit_bias" if options.biases else penalty):
        raise UnsupportedOption(
            f"{name} is {brief(getattr(options, name))}, which needs a bias on the logits, and TensorRT-LLM takes none "
            f"where {len(engine.gpus)} GPUs do not split the vocabulary evenly. "
            "Leave it out, or build with another tensor_parallel.",
            param=name,
        )
    if not penalty:
        return
    refusal = f"{penalty} is {getattr(options, penalty):g} and must not count the prompt, which the tensorrt backend"
    if options.repetition_penalty != 1 and min(options.presence_penalty, options.frequency_penalty) < 0:
        raise UnsupportedOption(
            f"{refusal} cannot arrange for a negative penalty beside a repetition_penalty. "
            "Set repetition_penalty to 1.",
            param=penalty,
        )
    if engine.logits_dtype == "float16":
        repeats = np.bincount(request.prompt[: request.penalty_start]).max()
        largest = abs(options.presence_penalty) + abs(options.frequency_penalty) * repeats
        if largest * max(_refund_scale(options), 1) > _FLOAT16_REFUND:
            raise UnsupportedOption(
                f"{refusal} cannot arrange in float16 for a prompt that has one token {repeats} times. "
                "Lower it, or build the engine with float32 logits.",
                param=penalty,
            )


class Bias:
    def __init__(self, request: TokenRequest, engine: TensorRtEngine, takes_bias: bool) -> None:
        self._request = request
        self._width = engine.padded_vocab_size
        self._takes_bias = takes_bias
        self._refunds = takes_bias and _sparing_penalty(request) is not None
        # A token's presence is refunded only until the output has it too, which may happen in the middle of a call.
        self.expires = self._refunds and request.options.presence_penalty != 0

    def tensors(self, tokens: Sequence[int], mask: Mask | None = None, options: Options | None = None) -> Tensors:
        """For a call after `tokens`, with the request's options unless others are given."""
        options = options or self._request.options
        if mask is not None:  # An engine's vocabulary may be wider than its model's.
            mask = np.pad(mask, (0, self._width - len(mask)))
        if not self._takes_bias:
            return {} if mask is None else ban(np.flatnonzero(~mask))
        if mask is None and not options.biases and not self._refunds:
            return {}
        bias = np.zeros(self._width, np.float32)
        for token, gain in self._request.options.biases.items():
            if token < self._width:  # A draft's vocabulary may be narrower.
                bias[token] = gain
        if self._refunds:
            spared, counts = self._spared
            charged = options.frequency_penalty * counts + options.presence_penalty * self._unwritten(tokens, spared)
            bias[spared] += charged * _refund_scale(options)
        if mask is not None:
            bias[~mask] = -np.inf  # No temperature shrinks it. The engine clamps it to its type's lowest number.
        return {"embedding_bias": bias[None]}

    def holds_for(self, tokens: Sequence[int], made: Sequence[int]) -> int:
        """How many of the tokens that a call made after `tokens` were chosen under the right bias."""
        if self.expires and made:
            new = np.array(made)
            ended = np.isin(new, self._spared[0]) & self._unwritten(tokens, new)
            if ended.any():
                return int(ended.argmax()) + 1
        return len(made)

    @cached_property
    def _spared(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens that the penalties must not count, and how often each comes."""
        prompt = np.array(self._request.prompt[: self._request.penalty_start], np.int64)
        ids, counts = np.unique(prompt[prompt < self._width], return_counts=True)
        return ids, counts

    def _unwritten(self, tokens: Sequence[int], ids: NDArray[np.int64]) -> Mask:
        return np.isin(ids, np.array(tokens[self._request.penalty_start :], np.int64), invert=True)


def _sparing_penalty(request: TokenRequest) -> str | None:
    """The name of a penalty that is set and must not count the prompt."""
    names = ("presence_penalty", "frequency_penalty") if request.penalty_start else ()
    return next((name for name in names if getattr(request.options, name)), None)


def _refund_scale(options: Options) -> float:
    """What the engine divides a bias by, for a token whose logit is not negative."""
    temperature = options.effective_temperature
    return (temperature + _TEMPERATURE_GUARD * (temperature != 1)) * options.repetition_penalty
