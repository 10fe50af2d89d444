"""Compares greedy answers with those of the target alone, and judges each difference by the gap between two logits.

Where the server gives log probabilities, the gap is their difference. Elsewhere it is sampled: at temperature T,
two tokens are drawn in the ratio exp(gap / T), so counting draws measures the gap.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ..cli.progress import track
from ..client import Prompt
from ..runtime.api.results import Reply
from ..runtime.api.tokens import matching_prefix
from .comparison import Difference, Outcome, Sides, Status

# Merely reusing a KV cache is reported to move a logit by up to about 0.16, and a gap involves two logits.
NEAR_TIE = 0.5

_DRAWS = 200
_COLD, _HOT = 0.2, 2.5
_TOP_K = 20

Draw = Callable[[int, float, int], Sequence[int | None]]  # (draws, temperature, top-k) -> tokens

_SHOWN_CHARACTERS = 40


class GreedyChecks:
    def __init__(self, sides: Sides, prompts: Sequence[Prompt], max_tokens: int) -> None:
        self._sides = sides
        self._prompts = prompts
        self._max_tokens = max_tokens
        self._gaps: dict[tuple[object, ...], tuple[float | None, bool]] = {}
        self._found_bug = False
        self._references = [
            sides.stream(sides.plain, prompt, max_tokens=max_tokens, draft_tokens=0)
            for prompt in track(prompts, "Answering with the target alone")
        ]

    def run(self) -> Iterator[Outcome]:
        yield self._compare("greedy, alone", self._alone())
        yield self._compare("greedy, under concurrency", self._together())
        yield self._streamed()

    def _alone(self) -> Iterator[tuple[int, str, Reply]]:
        for index in track(range(len(self._prompts)), "Answering with speculation"):
            for length in (None, *self._sides.lengths):
                reply = self._sides.generate(
                    self._sides.client, self._prompts[index], max_tokens=self._max_tokens, draft_tokens=length
                )
                yield index, _run_name(length), reply

    def _together(self) -> Iterator[tuple[int, str, Reply]]:
        sides = self._sides
        indexes = [n % len(self._prompts) for n in range(max(len(self._prompts), sides.concurrency))]
        for length in track([None, *sides.lengths[1:2], *[0] * bool(sides.lengths)], "Answering under concurrency"):
            prompts = [self._prompts[index] for index in indexes]
            replies = sides.generate_many(sides.client, prompts, max_tokens=self._max_tokens, draft_tokens=length)
            yield from ((index, _run_name(length), reply) for index, reply in zip(indexes, replies, strict=True))

    def _streamed(self) -> Outcome:
        name, sides, runs = "streamed against whole", self._sides, []
        for index in track(range(len(self._prompts)), "Streaming"):
            streamed = Reply.from_chunks(sides.stream(sides.client, self._prompts[index], max_tokens=self._max_tokens))
            whole = sides.generate(sides.client, self._prompts[index], max_tokens=self._max_tokens)
            if streamed.token_ids == whole.token_ids and (streamed.text, streamed.usage) != (whole.text, whole.usage):
                detail = (
                    f"Prompt {index + 1} has the same tokens, but streams as {streamed.text!r}, not {whole.text!r}."
                )
                return Outcome(name, "bug", detail)
            runs += [(index, "streamed", streamed), (index, "whole", whole)]
        return self._compare(name, runs)

    def _compare(self, name: str, runs: Iterable[tuple[int, str, Reply]]) -> Outcome:
        runs = list(runs)
        differences = [found for run in runs if (found := self._difference(*run))]
        status: Status = "bug" if any(d.is_bug for d in differences) else "near-tie" if differences else "pass"
        accepted = sum(reply.speculation.accepted for _, _, reply in runs)
        detail = (
            f"{len(runs) - len(differences)} of {len(runs)} answers are identical, with {accepted} drafts accepted."
        )
        return Outcome(name, status, detail, differences)

    def _difference(self, index: int, run: str, reply: Reply) -> Difference | None:
        chunks = self._references[index]
        reference = Reply.from_chunks(chunks).token_ids
        if reply.token_ids == reference:
            return None
        position = matching_prefix(reference, reply.token_ids)
        expected, found = ([*tokens, None][position] for tokens in (reference, reply.token_ids))
        gap, is_bug, reason = self._judge(index, reference[:position], expected, found)
        self._found_bug |= is_bug
        text, count = "", 0
        for chunk in chunks:
            count += len(chunk.token_ids)
            text += chunk.text if count <= position else ""
        return Difference(index + 1, run, position, text[-_SHOWN_CHARACTERS:], expected, found, gap, is_bug, reason)

    def _judge(
        self, index: int, common: list[int], expected: int | None, found: int | None
    ) -> tuple[float | None, bool, str]:
        def draw(count: int, temperature: float, top_k: int) -> list[int | None]:
            return self._sides.next_tokens(self._prompts[index], [common] * count, temperature=temperature, top_k=top_k)

        key = (index, len(common), found)
        # An answer that has ended does not say at which end token, so then the gap can only be sampled.
        if key not in self._gaps and expected is not None and found is not None:
            logprobs = self._sides.next_logprobs(self._prompts[index], common)
            self._gaps |= {key: gap_between(logprobs, expected, found)} if logprobs else {}
        if key not in self._gaps:
            if self._found_bug:  # A measurement takes hundreds of requests, and cannot change the verdict now.
                return None, True, "Not measured, since a bug was already found."
            self._gaps[key] = logit_gap(draw, expected, found)
        gap, is_tie = self._gaps[key]
        if gap is None:
            return None, True, "Their logits are too far apart to measure, so this is a bug."
        if is_tie and self._sides.exact:
            return gap, True, f"Their logits are about {gap:.2f} apart, but this backend is exact, so this is a bug."
        verdict = (
            "a near-tie that rounding can flip"
            if is_tie
            else f"a bug: rounding flips only the top two within {NEAR_TIE}"
        )
        return gap, not is_tie, f"Their logits are about {gap:.2f} apart, so this is {verdict}."


def _run_name(length: int | None) -> str:
    return "the server's own draft length" if length is None else f"draft_tokens={length}"


def gap_between(logprobs: Mapping[int, float], first: int, second: int) -> tuple[float | None, bool]:
    """Return what `logit_gap` does, computed from the log probabilities of the likeliest tokens."""
    if first not in logprobs or second not in logprobs:
        return None, False
    lower = min(logprobs[first], logprobs[second])
    return abs(logprobs[first] - logprobs[second]), max(logprobs.values()) - lower <= NEAR_TIE


def logit_gap(draw: Draw, first: int | None, second: int | None) -> tuple[float | None, bool]:
    """Return the gap and whether the tokens are in a near-tie for first place. A token too rare to count gives None."""
    for temperature in (_COLD, _HOT):
        tokens = draw(_DRAWS, temperature, _TOP_K)
        rarer, commoner = sorted((tokens.count(first), tokens.count(second)))
        if rarer >= 2:
            gap = temperature * math.log(commoner / rarer)
            return gap, temperature == _COLD and gap <= NEAR_TIE
    return None, False
