"""The device's sampler for logits that no graph made: those of the transformers runner, and those of its own check."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...api.options import Options
from ...engine.runner import Output, Segment
from ...engine.sampling import sample_rows
from .device import Device
from .fallback import FailedCheck
from .sampler import SampledRows, Sampler, cut_into_passes, joined

_CHECKED = (
    Options(),
    Options(temperature=0.8),
    Options(temperature=1.5, top_k=5),
    Options(temperature=1.5, top_p=0.3),
    Options(temperature=2, top_k=20, top_p=0.5),
    Options(temperature=0.7, repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=1),
    Options(temperature=3, min_p=0.5, logit_bias='{"0": 9, "1": -9}', frequency_penalty=2, penalize_prompt=False),
)


class EagerSampler:
    def __init__(self, device: Device, sampler: Sampler, slots: int, max_seq_len: int) -> None:
        self._device, self._sampler, self._max_seq_len = device, sampler, max_seq_len
        self._given = device.mirror(extent=(2,), owners=(sampler.max_rows,), lengths=(sampler.max_rows,))
        self._found = device.mirror(chosen=(sampler.max_rows,))
        history, chosen = device.integers(slots, max_seq_len), self._found.on_device["chosen"]
        self._rows = SampledRows(**self._given.on_device, history=history, chosen=chosen)

    def __call__(self, segments: Sequence[Segment], logits: Any) -> list[Output]:
        """`logits` has the rows of all the segments, which must be chains."""
        passes = cut_into_passes(segments, sys.maxsize, self._sampler.max_rows)
        shares = logits.contiguous().split([sum(part.logit_rows for part in parts) for parts in passes])
        return joined(passes, map(self._sample, passes, shares))

    def check(self) -> None:
        """Raise unless it gives the host's rows, for each kind of option, with a mask and without."""
        random, vocab_size, count = np.random.default_rng(0), self._sampler.vocab_size, min(2, self._max_seq_len)
        for number, options in enumerate(_CHECKED):
            logits = 3 * random.standard_normal((count, vocab_size), np.float32)
            # The context has the likeliest tokens, so that the penalties change the choice.
            context = np.argsort(-logits[0])[[0, 0, 1, 0, 2, 3]].tolist()[: self._max_seq_len]
            segment = Segment(0, len(context) - count, context[-count:], count, cached=context, options=options)
            masks = [logits[0] < logits[0].max(), None][:count]
            segment = replace(segment, seed=2**64 - 1 - number, masks=masks, logprobs=1)
            segment.penalty_start = 0 if options.penalize_prompt else len(context) // 2
            (output,) = self([segment], torch.from_numpy(logits).to(self._device.place))
            for ours, hosts in zip(output.rows, sample_rows(segment, logits), strict=True):
                assert ours
                assert hosts
                if ours.token != hosts.token or not np.allclose(ours.logprobs, hosts.logprobs, atol=1e-3):
                    raise FailedCheck(f"its sampler gives {ours}, where the host's gives {hosts}")

    def _sample(self, segments: Sequence[Segment], logits: Any) -> list[Output]:
        given, firsts = self._given.on_host, [0]
        for segment in segments:
            firsts.append(firsts[-1] + segment.logit_rows)
            given["owners"][firsts[-2] : firsts[-1]] = segment.slot
            given["lengths"][firsts[-2] : firsts[-1]] = range(segment.end - segment.logit_rows + 1, segment.end + 1)
            if segment.options.penalized:
                context = torch.tensor([*segment.cached[: segment.start], *segment.tokens], dtype=torch.int32)
                self._rows.history[segment.slot, : segment.end].copy_(context)
        given["extent"][0] = len(logits)
        with self._device.current():
            self._given.send()
            self._sampler.send(segments)
            if len(logits):
                self._sampler.launch(logits, self._rows)
            self._sampler.fetch(segments, logits, self._rows.chosen)
            self._found.fetch()
        self._device.wait()
        chosen = self._found.on_host["chosen"].tolist()
        return [
            Output(self._sampler.rows(segment, first, chosen[first : first + segment.logit_rows]))
            for segment, first in zip(segments, firsts, strict=False)
        ]
