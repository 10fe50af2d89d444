"""Runs a model to learn what its matrices are multiplied by, and to measure what quantization has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from specserve.cli.progress import track
from specserve.runtime.api.options import Options
from specserve.runtime.api.tokens import matching_prefix
from specserve.runtime.backends.cpu.runner import CpuRunner
from specserve.runtime.engine.runner import NOT_FINITE, Segment, pages_for
from specserve.runtime.engine.sampling import Logits, sample_rows

from ...errors import BuildError
from ..builder import Fidelity
from .texts import Texts

_SAMPLING = Options(temperature=1)
# Nearly every head attends to a sequence's first token, so an error there reaches all the others. If it counted only
# once, a single matrix would cause a third of a small model's whole error.
_FIRST_TOKEN_SHARE = 0.12
_PASS_ROWS = 96  # of prompts. Every row's input to every matrix is in memory until its pass ends.


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logits: list[Logits]  # from which each token was drawn, if they are kept


class Observations:
    """The inputs of each matrix, for every token. They are on disk, since they can be half as large as the model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, name: str, rows: NDArray[np.float32]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(rows.astype(ml_dtypes.bfloat16).view(np.uint8).data)

    def read(self, name: str, width: int) -> NDArray[np.float32]:
        """Each token is scaled to the same length, so that a few huge ones do not outweigh the rest."""
        rows = np.fromfile(self._folder / name, ml_dtypes.bfloat16).astype(np.float32).reshape(-1, width)
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        lengths[lengths == 0] = 1  # After the last attention, a pass leaves out the rows that need no logits.
        lengths[0] /= np.sqrt(1 + _FIRST_TOKEN_SHARE * len(rows))
        rows /= lengths[:, None]
        return rows


def is_rounded(matrix: str) -> bool:
    """The delta rule's rates are few, and an error in one compounds with every token. So they keep their type."""
    return not matrix.endswith(".rates")


def runner_for(engine: Path, kernels: Path, texts: Texts) -> CpuRunner:
    longest = max(map(len, texts.calibration + texts.held_out)) + texts.answer_tokens
    return CpuRunner(engine, longest, len(texts.calibration), kernels)


def observe(runner: CpuRunner, texts: Texts, observations: Observations, label: str) -> None:
    """Have the model answer the calibration prompts."""

    def forward(segments: Sequence[Segment]) -> list[Logits]:
        with runner.observing(sum(len(segment.tokens) for segment in segments)) as inputs:
            logits = runner.forward(segments)
        for name in filter(is_rounded, inputs):
            observations.add(name, inputs[name])
        return logits

    _Batch(runner, forward, texts.calibration, texts, keep_logits=False).run(f"Calibrating the {label}")


def reference_answers(runner: CpuRunner, texts: Texts, label: str) -> list[Answer]:
    batch = _Batch(runner, runner.forward, texts.held_out, texts, keep_logits=True)
    return batch.run(f"Sampling the unquantized {label}, to compare with")


def fidelity_to(answers: Sequence[Answer], runner: CpuRunner) -> Fidelity:
    divergences, same = [], []
    for answer in answers:
        segment = Segment(0, 0, answer.prompt + answer.tokens[:-1], len(answer.tokens))
        exact, found = _log_softmax(np.array(answer.logits)), _log_softmax(runner.forward([segment])[0])
        divergences += (np.exp(exact) * (exact - found)).sum(axis=1).tolist()
        same += (exact.argmax(axis=1) == found.argmax(axis=1)).tolist()
    return Fidelity(float(np.mean(divergences)), float(np.mean(same)), len(same))


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


class _Batch:
    """Samples an answer to each prompt, all at once."""

    def __init__(
        self,
        runner: CpuRunner,
        forward: Callable[[Sequence[Segment]], list[Logits]],
        prompts: list[list[int]],
        texts: Texts,
        keep_logits: bool,
    ) -> None:
        self._runner, self._forward, self._texts, self._keep_logits = runner, forward, texts, keep_logits
        self._answers = [Answer(prompt, [], []) for prompt in prompts]
        pages = [pages_for(len(prompt) + texts.answer_tokens, runner.page_size) for prompt in prompts]
        self._tables = [range(*ends) for ends in pairwise(accumulate(pages, initial=0))]

    def run(self, description: str) -> list[Answer]:
        """The start that the prompts share, such as a system prompt, is computed once, so that it also counts once."""
        first = self._answers[0].prompt
        shared = min(matching_prefix(first, answer.prompt[:-1]) for answer in self._answers)
        self._prefill(0, 0, shared)
        count = pages_for(shared, self._runner.page_size)
        self._runner.save_state(0, 0)
        for slot, table in enumerate(self._tables[1:], 1):
            self._runner.copy_pages(self._tables[0][:count], table[:count])
            self._runner.load_state(slot, 0, shared)
        prefills = [partial(self._prefill, i, shared, len(each.prompt) - 1) for i, each in enumerate(self._answers)]
        steps: list[Callable[[], None]] = [*prefills, *[self._decode] * self._texts.answer_tokens]
        for step in track(steps, description):
            step()
        return self._answers

    def _prefill(self, index: int, first: int, end: int) -> None:
        for start in range(first, end, _PASS_ROWS):
            tokens = self._answers[index].prompt[start : min(start + _PASS_ROWS, end)]
            self._forward([Segment(index, start, tokens, 0, pages=self._tables[index])])

    def _decode(self) -> None:
        segments = []
        for index, (answer, pages) in enumerate(zip(self._answers, self._tables, strict=True)):
            if not (answer.tokens and answer.tokens[-1] in self._texts.end_ids):
                *earlier, last = answer.prompt + answer.tokens
                segments.append(Segment(index, len(earlier), [last], 1, options=_SAMPLING, seed=index, pages=pages))
        for segment, logits in zip(segments, self._forward(segments) if segments else (), strict=True):
            (row,) = sample_rows(segment, logits)
            if not row or row.token == NOT_FINITE:
                raise BuildError("The model's logits are not finite, so it cannot be calibrated. Check its weights.")
            self._answers[segment.slot].tokens.append(row.token)
            if self._keep_logits:
                self._answers[segment.slot].logits.append(logits[0])
