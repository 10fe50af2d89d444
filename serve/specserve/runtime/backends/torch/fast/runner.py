"""The fast runner: it turns a batch into replays of CUDA graphs, and waits for the device once."""

import functools
from collections.abc import Callable, Generator, Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch

from ....engine.runner import Drafting, Output, Runner, Segment, pages_for, places_of
from ..device import Device
from ..heads import Span
from ..sampler import Sampler, cut_into_passes, joined
from . import MAX_LOGIT_ROWS, MAX_ROWS, PAGE, QUERY_ROWS
from .decoder import Decoder
from .layout import Layout

_steps_of = attrgetter("steps")


class FastRunner(Runner):
    on_gpu = True
    is_asynchronous = True
    page_size = PAGE
    embedding_scale = 1.0
    pages: int

    def __init__(
        self,
        model: Any,
        device: Device,
        max_seq_len: int,
        slots: int,
        kv_tokens: int,
        int8: bool,
        taps: Sequence[int] = (),
    ) -> None:
        """`model` is transformers' own, and may be dropped afterwards. Steps are eager until `record_graphs`."""
        self.vocab_size, self.max_seq_len, self.slots = len(model.lm_head.weight), max_seq_len, slots
        table_width = pages_for(max_seq_len, PAGE)
        # The checks at the start need a page beside one full sequence.
        self.pages = max(table_width + 1, min(pages_for(kv_tokens, PAGE), slots * table_width))
        self.max_rows = min(MAX_ROWS, 1 << (slots * max_seq_len - 1).bit_length())
        self.device, self.taps = device, taps
        self.decoder = Decoder(model, device, max_seq_len, self.pages, self.max_rows, int8, taps)
        self.kv_bytes_per_token = (self.decoder.cache.nbytes + self.decoder.tapped.nbytes) // (self.pages * PAGE)
        piece_tokens = QUERY_ROWS // self.decoder.heads_in_a_group
        self.layout = Layout(device, slots, max_seq_len, table_width, piece_tokens, self.max_rows)
        self._tables: list[Sequence[int]] = [()] * slots  # as the device has them
        self.sampler = Sampler(device, self.vocab_size, slots, len(self.decoder.logits))
        self.buckets = [1 << power for power in range(self.max_rows.bit_length())]  # the rows of each graph
        self.steps: list[Callable[[], None]] = [functools.partial(self._launch, rows) for rows in self.buckets]

    def record_graphs(self) -> None:
        with self.device.current():
            for index, launch in enumerate(self.steps):
                self.layout.send([], [], [])
                launch()  # A step with no tokens compiles and loads the kernels, which a capture must not do.
                self.device.wait()
                self.steps[index] = self.device.record(launch)

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        launched = self.launch(segments)
        try:
            while True:
                next(launched)
                self.device.wait()
        except StopIteration as stop:
            return list(stop.value)

    def launch(self, segments: Sequence[Segment]) -> Generator[None, None, list[Output]]:
        self.drafting_seconds = 0.0
        passes, outputs = cut_into_passes(segments, self.max_rows, self.sampler.max_rows), []
        try:
            for parts in passes:
                outputs.append((yield from self._pass(parts)))
        except Exception:  # Copies may still be queued from the buffers that the next pass would write to.
            for runner in {self, *(cast(FastRunner, each.draft.runner) for each in segments if each.draft)}:
                runner.device.wait()
            raise
        return outputs[0] if len(passes) == 1 else joined(passes, outputs)

    @property
    def tables(self) -> tuple[Any, Any]:
        return self.decoder.tables

    def hidden_states(self, spans: Sequence[Span]) -> Any:
        places = np.concatenate([places_of(np.arange(start, end), pages, PAGE) for pages, start, end in spans])
        return self.decoder.tapped.flatten(0, 1)[torch.from_numpy(places).to(self.device.place)]

    def copy_pages(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for source, destination in zip(sources, destinations, strict=True):
            self.decoder.copy_page(source, destination)

    def resume(self, slot: int, tokens: Sequence[int]) -> None:
        """The sampler reads a sequence's tokens on the device, for the penalties."""
        self.layout.history[slot, : len(tokens)].copy_(torch.from_numpy(np.array(tokens, np.int32)))

    def _pass(self, segments: Sequence[Segment]) -> Generator[None, None, list[Output]]:
        """Queue the draft's steps and then this model's. Tokens pass from each to the next on the device."""
        drafts = sorted([segment.draft for segment in segments if segment.draft], key=_steps_of, reverse=True)
        columns = {draft.segment.slot: column for column, draft in enumerate(drafts)}
        if drafts:
            drafter = cast(FastRunner, drafts[0].runner)
            drafter._draft(drafts)
            self.layout.take_drafted(drafter.layout)
        tokens: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            if draft := segment.draft:
                first = -1 - MAX_LOGIT_ROWS - columns[draft.segment.slot]
                tokens[-draft.steps :] = range(first, first - draft.steps * MAX_LOGIT_ROWS, -MAX_LOGIT_ROWS)
        with self.device.current():
            self._queue(segments, tokens, [1] * len(segments))
            self.sampler.fetch(segments, self.decoder.logits, self.layout.chosen)
            self.layout.results.fetch()
        yield
        while self.device.is_busy():
            yield

        results = self.layout.results.on_host["chosen"]
        if drafts:
            self.drafting_seconds += drafter.device.seconds_between_marks()
            drafted = results[1 : 1 + drafts[0].steps, : len(drafts)].T.tolist()
        chosen, outputs, end = results[0, : len(tokens)].tolist(), [], 0
        for segment in segments:
            first, end, draft = end, end + segment.logit_rows, segment.draft
            rows = self.sampler.rows(segment, first, chosen[first:end])
            outputs.append(Output(rows, drafted[columns[draft.segment.slot]][: draft.steps] if draft else []))
        return outputs

    def _draft(self, drafts: Sequence[Drafting]) -> None:
        segments = [draft.segment for draft in drafts]
        with self.device.current():
            self.device.mark(0)
            self._queue(segments, [token for each in segments for token in each.tokens], list(map(_steps_of, drafts)))
            self.device.mark(1)

    def _queue(self, segments: Sequence[Segment], tokens: Sequence[int], steps: Sequence[int]) -> None:
        """Queue all the steps of a pass on the device. The segments with the most steps must come first."""
        for segment, count in zip(segments, steps, strict=True):
            end = segment.start + len(segment.tokens) + count - 1
            if end > self.max_seq_len:  # No kernel checks its indexes, and a stray write would spoil other requests.
                raise ValueError(f"A segment ends at {end}, beyond max_seq_len ({self.max_seq_len}).")
            if segment.pages is not self._tables[segment.slot]:
                self._tables[segment.slot] = segment.pages
                self.layout.set_pages(segment.slot, segment.pages)
        self.layout.send(segments, tokens, steps)
        self.sampler.send(segments)
        self.steps[(len(tokens) - 1).bit_length()]()
        rows = len(steps)
        for step in range(1, steps[0]):
            while steps[rows - 1] <= step:
                rows -= 1
            self.steps[(rows - 1).bit_length()]()

    def _launch(self, rows: int) -> None:
        self.decoder.launch(self.layout, rows)
        self.sampler.launch(self.decoder.logits[:rows], self.layout.sampled)
