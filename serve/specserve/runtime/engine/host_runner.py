"""The base of runners whose logits end up in host memory. They share one sampler."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from .runner import Output, Runner, Segment
from .sampling import Logits, sample_rows


class HostRunner(Runner):
    needs_a_row = True  # whether `forward` must be asked for at least one row of each segment

    @abstractmethod
    def forward(self, segments: Sequence[Segment]) -> list[Logits]:
        """Return a [logit_rows, vocab_size] array for each segment."""

    def run(self, segments: Sequence[Segment]) -> list[Output]:
        logits = self.forward([with_a_row(segment) for segment in segments] if self.needs_a_row else segments)
        return [Output(sample_rows(segment, rows)) for segment, rows in zip(segments, logits, strict=True)]


def with_a_row(segment: Segment) -> Segment:
    """A prefill chunk before the last wants no rows, but some models cannot compute none."""
    return segment if segment.logit_rows else replace(segment, logit_rows=1)
