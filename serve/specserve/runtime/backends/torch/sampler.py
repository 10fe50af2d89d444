"""The device's sampler, which both runners use on a GPU. Only tokens come back to the host, and never logits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton

from ...api.options import MAX_BIASES, Options
from ...engine.runner import NOT_FINITE, Output, Row, Segment
from . import sampler_kernels as kernels
from .device import Device

_SCORE_BLOCK, _ROW_BLOCK = 1024, 4096  # tokens at a time


@dataclass(frozen=True)
class SampledRows:
    """What the kernels need to know about the rows of logits. All of it is on the device."""

    extent: Any  # how many rows there are, and where in `chosen` their tokens go
    owners: Any  # each row's slot
    lengths: Any  # how many tokens come before the one that each row draws
    history: Any  # [slots, length]: those tokens; they are read only for penalties
    chosen: Any


class Sampler:
    """A pass calls `send`, `launch` and `fetch`, waits for the device, and then calls `rows`."""

    def __init__(self, device: Device, vocab_size: int, slots: int, max_rows: int) -> None:
        self.max_rows, self.vocab_size = max_rows, vocab_size
        self._given = device.mirror(settings=(slots, kernels.SETTINGS.size // 4), flags=(max_rows,))
        self._masks = device.mirror(torch.uint8, bits=(max_rows, -(-vocab_size // 8)))
        self._biases = device.mirror(pairs=(slots, MAX_BIASES, 2))  # a token, and the bits of its bias
        self._found = device.mirror(torch.float32, confidences=(max_rows,))
        self._scores, self._noisy = (torch.zeros(max_rows, vocab_size, device=device.place) for _ in range(2))
        self._options: list[Options | None] = [None] * slots  # and these two, as the device has them
        self._seeds, self._penalty_starts = [0] * slots, [0] * slots
        self._has_flags = False
        self._logprobs: dict[int, list[Any]] = {}  # by slot

    def send(self, segments: Sequence[Segment]) -> None:
        """Start copying what has changed since the last pass, which usually is nothing."""
        flags, changed = self._given.on_host["flags"], self._has_flags
        if self._has_flags:
            flags[:], self._has_flags = 0, False
        row, masked_rows, has_biases = 0, 0, False
        for segment in segments:
            slot = segment.slot
            is_same = segment.seed == self._seeds[slot] and segment.penalty_start == self._penalty_starts[slot]
            if not (is_same and segment.options is self._options[slot]):
                has_biases |= self._write_settings(segment)
                changed = True
            if segment.candidates:
                flags[row : row + segment.logit_rows] = kernels.WANTS_CONFIDENCE.value
                changed = self._has_flags = True
            if segment.masks:
                self._write_masks(segment, row)
                changed = self._has_flags = True
                masked_rows = row + segment.logit_rows
            row += segment.logit_rows
        if changed:
            self._given.send()
        if has_biases:
            self._biases.send()
        if masked_rows:
            self._masks.send(masked_rows * self._masks.on_host["bits"].shape[1])

    def launch(self, logits: Any, rows: SampledRows) -> None:
        """This only launches kernels, so a CUDA graph can record it."""
        vocab, (settings, flags), masks = self.vocab_size, self._given.on_device.values(), self._masks.on_device["bits"]
        whole = triton.next_power_of_2(max(vocab, 8))
        block, groups = min(_ROW_BLOCK, whole), min(_SCORE_BLOCK, whole) // 8
        described = rows.extent, rows.owners, rows.lengths, settings
        kernels.count_context[(len(logits),)](
            *(*described, rows.history, rows.history.stride(0), self._noisy),
            *(self._biases.on_device["pairs"], self._scores, vocab, block, MAX_BIASES),
            num_warps=16,
        )
        kernels.score[len(logits), triton.cdiv(vocab, 8 * groups)](
            *(*described, flags, masks, masks.stride(0), logits, logits.stride(0), self._scores, self._noisy),
            *(vocab, groups),
            enable_fp_fusion=False,  # The host rounds after each operation.
        )
        kernels.choose[(len(logits),)](
            *(rows.extent, rows.owners, settings, flags, self._scores, self._noisy, rows.chosen),
            *(self._found.on_device["confidences"], vocab, block),
            num_warps=16,
        )

    def fetch(self, segments: Sequence[Segment], logits: Any, chosen: Any) -> None:
        """Start copying the confidences and log probabilities that were asked for."""
        if self._has_flags:
            self._found.fetch()
        end = 0
        for segment in segments:
            first, end = end, end + segment.logit_rows
            if segment.logprobs is not None:
                logprobs = logits[first:end, : self.vocab_size].float().log_softmax(dim=1)
                own = logprobs.gather(1, chosen.view(-1, 1)[first:end].long().clamp_min(0))
                found = own[:, 0], *logprobs.topk(min(segment.logprobs, self.vocab_size), dim=1)
                self._logprobs[segment.slot] = [each.to("cpu", non_blocking=True) for each in found]

    def rows(self, segment: Segment, first: int, tokens: Sequence[int]) -> list[Row | None]:
        """A segment's rows, from number `first` of the pass. The only candidate is the chosen token: no trees here."""
        if not segment.candidates and segment.logprobs is None:
            return list(map(Row, tokens))
        confidences = self._found.on_host["confidences"][first : first + len(tokens)].tolist()
        own, values, ids = [each.tolist() for each in self._logprobs.pop(segment.slot, ())] or ((), (), ())
        rows: list[Row | None] = []
        for index, token in enumerate(tokens):
            logprobs = []
            if own:
                likeliest = sorted(zip(ids[index], values[index], strict=True), key=lambda pair: (-pair[1], pair[0]))
                logprobs = [(token, own[index]), *likeliest]
            candidates = [(token, confidences[index])] if segment.candidates else []
            rows.append(Row(token) if token == NOT_FINITE else Row(token, candidates, logprobs))
        return rows

    def _write_settings(self, segment: Segment) -> bool:
        """Return whether it has biases."""
        options, slot = segment.options, segment.slot
        self._options[slot], self._seeds[slot], self._penalty_starts[slot] = (
            options,
            segment.seed,
            segment.penalty_start,
        )
        top_k, top_p, min_p = (0, 1.0, 0) if options.greedy else (options.top_k, options.nucleus, options.min_p)
        biases = {token: bias for token, bias in options.biases.items() if token < self.vocab_size}
        if biases:
            pairs = self._biases.on_host["pairs"][slot, : len(biases)]
            pairs[:, 0], pairs[:, 1] = list(biases), np.array(list(biases.values()), np.float32).view(np.int32)
        kernels.SETTINGS.pack_into(
            *(self._given.on_host["settings"][slot], 0, segment.seed, not options.greedy, options.penalized),
            *(top_k if top_k < self.vocab_size else 0, top_p, options.effective_temperature),
            *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
            *(math.log(min_p) if min_p else -math.inf, segment.penalty_start, len(biases), 0),
        )
        return bool(biases)

    def _write_masks(self, segment: Segment, first: int) -> None:
        bits, flags, previous = self._masks.on_host["bits"], self._given.on_host["flags"], None
        for row, mask in enumerate(segment.masks, first):
            if mask is not None:
                bits[row] = bits[row - 1] if mask is previous else np.packbits(mask, bitorder="little")
                flags[row] |= kernels.HAS_MASK.value
            previous = mask


def cut_into_passes(segments: Sequence[Segment], max_rows: int, max_logit_rows: int) -> list[list[Segment]]:
    """Cut a batch that is larger than a device's buffers into several passes, keeping the order of its tokens."""
    passes: list[list[Segment]] = [[]]
    rows, logit_rows = max_rows, max_logit_rows  # that are left in the last pass
    for segment in segments:
        while len(segment.tokens) > rows or segment.logit_rows > logit_rows:
            assert passes[-1] or not segment.draft, "A round is longer than the largest pass."
            count = min(rows, len(segment.tokens) - max(0, segment.logit_rows - logit_rows))
            if count and not segment.draft:
                part, segment = segment.split(count)
                passes[-1].append(part)
            passes.append([])
            rows, logit_rows = max_rows, max_logit_rows
        passes[-1].append(segment)
        rows, logit_rows = rows - len(segment.tokens), logit_rows - segment.logit_rows
    return passes


def joined(passes: Iterable[Sequence[Segment]], outputs: Iterable[Sequence[Output]]) -> list[Output]:
    """An output for each segment of the batch that was cut."""
    by_slot: dict[int, Output] = {}
    for parts, results in zip(passes, outputs, strict=True):
        for part, output in zip(parts, results, strict=True):
            output.rows[:0] = by_slot[part.slot].rows if part.slot in by_slot else ()
            by_slot[part.slot] = output
    return list(by_slot.values())
