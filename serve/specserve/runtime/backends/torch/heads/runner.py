"""The runner of a head. It reads the target's hidden states where they lie, and samples as the target does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....api.heads import DRAFT_IDS, HeadEntry
from ....engine.head_rows import UNLISTED
from ....engine.runner import Output, Runner, Segment, pages_for
from ....engine.sampling import sample_rows
from ..checkpoint import ModelError
from ..device import device_for
from ..fallback import DeviceSampler, try_sampler
from ..fast import PAGE
from . import GATHERED_TOKENS, MAX_ROWS, TappedRunner
from .cache import HeadCache
from .dflash import DFlash
from .eagle3 import Eagle3
from .layers import Layers, read_weights


class HeadRunner(Runner):
    page_size = PAGE
    is_head = True

    def __init__(self, folder: Path, entry: HeadEntry, target: TappedRunner) -> None:
        assert entry.shape
        self._shape = shape = entry.shape
        self._target, self._name = target, f"The head {entry.model}"
        self.block_tokens = shape.block_tokens
        self.vocab_size, self.max_seq_len, self.slots = shape.vocab_size, entry.max_seq_len, target.slots
        # It has room for as many tokens as its target, and for the last page of each sequence to be partly empty.
        as_many = pages_for((target.pages or 0) * target.page_size, PAGE) + self.slots
        self.pages = pages = min(self.slots * pages_for(self.max_seq_len, PAGE), as_many)
        try:
            weights = read_weights(folder, entry.model, shape, target.tables)
            layers = Layers(shape, weights)
            self._cache = HeadCache(shape, pages, layers.embeddings)
        except torch.OutOfMemoryError as error:
            raise ModelError(f"{self._name} does not fit. Lower limits.max_batch_size or max_seq_len.") from error
        is_scaled = shape.scales_embeddings and layers.embeddings is target.tables[0]
        scale = target.embedding_scale if is_scaled else 1.0
        self._model = (
            DFlash(layers, self._cache, scale) if shape.block_size else Eagle3(layers, self._cache, self.slots)
        )
        self._draft_ids, self._place = weights.get(DRAFT_IDS), layers.embeddings.device
        columns = [target.taps.index(tap) for tap in shape.taps]
        self._columns = slice(None) if shape.taps == list(target.taps) else self._cache.on_device(columns)
        self.on_gpu, self.kv_bytes_per_token = self._place.type == "cuda", self._cache.nbytes // (pages * PAGE)
        self._sampler: DeviceSampler | None = None
        if self.on_gpu:
            self.sample_on_device()

    def sample_on_device(self) -> None:
        self._sampler = try_sampler(device_for(self._place), self, self._name)

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        outputs: dict[int, Output] = {}
        for group in self._groups(segments):
            logits = self.forward(group)
            if wanted := [_as_rows(segment) for segment in group if segment.logit_rows]:
                outputs |= zip([segment.slot for segment in wanted], self._sample(wanted, logits), strict=True)
        return [outputs.get(segment.slot) or Output([]) for segment in segments]

    def forward(self, segments: Sequence[Segment]) -> Any:
        """The wanted rows of float32 logits over the target's vocabulary, if there are any. Nodes must come last."""
        if not (segments := [segment for segment in segments if segment.end > 1]):  # Entry 0 is empty.
            return None
        entries = [np.arange(max(segment.start, 1), segment.end) for segment in segments]
        spans = [(each.target_pages, max(each.start - 1, 0), each.end - 1) for each in segments if not each.parents]
        with torch.no_grad():
            taps = self._target.hidden_states(spans)[:, self._columns] if spans else None
            logits = self._model(segments, entries, taps)
        if logits is None or self._draft_ids is None:
            return logits if logits is None else logits.float()
        whole = torch.full((len(logits), self.vocab_size), UNLISTED, device=self._place)
        return whole.index_copy_(1, self._draft_ids, logits.float())

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        self._cache.copy_pages(sources, destinations)

    def _groups(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        """Segments that are computed together. They are padded to one length, so the memory for that is bounded."""
        groups: list[list[Segment]] = [[segment] for segment in segments if segment.is_prefill] + [[]]
        for segment in sorted([each for each in segments if not each.is_prefill], key=lambda each: each.end):
            count = len(groups[-1]) + 1
            if count * segment.end > GATHERED_TOKENS or count * (self._shape.block_size or 1) > MAX_ROWS:
                groups.append([])
            groups[-1].append(segment)
        return (sorted(group, key=lambda each: bool(each.parents)) for group in groups if group)

    def _sample(self, segments: Sequence[Segment], logits: Any) -> list[Output]:
        if self._sampler:
            return self._sampler(segments, logits)
        shares = logits.cpu().split([segment.logit_rows for segment in segments])
        return [Output(sample_rows(segment, rows.numpy())) for segment, rows in zip(segments, shares, strict=True)]


def _as_rows(segment: Segment) -> Segment:
    """A block as a sampler takes it. Its last token stands in for those that are yet to be chosen."""
    if not segment.block:
        return segment
    tokens = [*segment.tokens, *[segment.tokens[-1]] * (segment.block - 1)]
    return replace(segment, tokens=tokens, logit_rows=segment.block, block=0)
