"""Cuts a batch that is larger than a device's buffers into several passes, and joins their outputs."""

from collections.abc import Iterable, Sequence

from ...engine.runner import Output, Segment


def cut_into_passes(segments: Sequence[Segment], max_rows: int, max_logit_rows: int) -> list[list[Segment]]:
    """The order of the tokens is kept. Usually there is one pass."""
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
