"""The target's answers, and how each source of drafts would have fared at every position of them.

Up to its first wrong token, a draft reads just what the target wrote. So one pass of the draft over
the target's answer tells what it would achieve from any position, at any length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from specserve.runtime.interfaces import TokenRequest, matching_prefix
from specserve.runtime.local.model import Model, Segment
from specserve.runtime.lookup import SuffixLookup
from specserve.runtime.sampling import Logits, Sampler

_CHUNK = 256  # tokens in a pass, which bounds its memory


@dataclass(frozen=True)
class Answer:
    request: TokenRequest
    tokens: list[int]  # with the end token, which a draft may also guess

    @property
    def sequence(self) -> list[int]:
        return [*self.request.prompt, *self.tokens]


@dataclass(frozen=True)
class Trace:
    """For each position of an answer: the most tokens that a source offers, and how many of them are right."""

    offered: list[int]
    right: list[int]

    def rounds(self, length: int) -> list[tuple[int, int]]:
        """The drafted and accepted tokens of each round, at a fixed draft length."""
        rounds, position = [], 0
        while position < len(self.right):
            drafted = min(length, self.offered[position], len(self.right) - position - 1)
            rounds.append((drafted, min(drafted, self.right[position])))
            position += rounds[-1][1] + 1
        return rounds


def answer(target: Model, request: TokenRequest) -> Answer:
    sampler = Sampler(request, target.vocab_size)
    sampler.extend(request.prompt)
    tokens = [sampler.choose(read(target, request.prompt, len(request.prompt) - 1)[0])]
    while len(tokens) < request.max_tokens and tokens[-1] not in request.end_ids:
        step = Segment(0, len(sampler.tokens), tokens[-1:], 1)
        sampler.extend(tokens[-1:])
        tokens.append(sampler.choose(target.forward([step])[0][0]))
    return Answer(request, tokens)


def replay_model(draft: Model, answer: Answer, shares_noise: bool) -> Trace:
    """In process a draft samples with the target's own noise. Under TensorRT-LLM it is greedy."""
    request = answer.request
    if not shares_noise:
        request = replace(request, options=replace(request.options, temperature=0))
    start = len(request.prompt)
    readable = [token if token < draft.vocab_size else 0 for token in answer.sequence[:-1]][: draft.max_seq_len - 1]
    sampler = Sampler(request, draft.vocab_size)
    sampler.extend(readable[:start])
    hits = []
    for position, logits in enumerate(read(draft, readable, start - 1) if len(readable) >= start else ()):
        hits.append(sampler.choose(logits) == answer.tokens[position])
        sampler.extend(readable[start + position : start + position + 1])
    right = [0] * (len(answer.tokens) + 1)
    for position in reversed(range(len(hits))):
        right[position] = hits[position] * (right[position + 1] + 1)
    return Trace([max(0, len(hits) - position) for position in range(len(answer.tokens))], right[:-1])


def replay_lookup(answer: Answer, longest: int) -> Trace:
    """It offers no more tokens than its match is long, which is close to what the server's policy learns."""
    lookup, sequence, offered, right = SuffixLookup(), list(answer.request.prompt), [], []
    for position, token in enumerate(answer.tokens):
        found, match = lookup.propose(sequence, longest)
        offered.append(min(len(found), match))
        right.append(matching_prefix(found, answer.tokens[position : position + longest]))
        sequence.append(token)
    return Trace(offered, right)


def read(model: Model, tokens: Sequence[int], first_row: int, slot: int = 0) -> list[Logits]:
    """Fill a slot with `tokens`, and return the logits after each of them from `first_row` on."""
    rows: list[Logits] = []
    for start in range(0, len(tokens), _CHUNK):
        chunk = tokens[start : start + _CHUNK]
        wanted = min(len(chunk), start + len(chunk) - first_row)
        logits = model.forward([Segment(slot, start, chunk, max(wanted, 1))])[0]
        rows.extend(logits if wanted > 0 else ())
    return rows
