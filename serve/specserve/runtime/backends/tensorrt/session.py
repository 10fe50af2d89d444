"""One request's calls to a TensorRT-LLM engine, and how their tokens are held to its grammar."""

from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, cast

import numpy as np

from ...api.errors import ServerError
from ...api.tokens import Mask, TokenRequest
from ...speculation.interfaces import Candidates, Draft, PendingChain, Verdict
from ...speculation.policy import DraftPlan
from ...speculation.tree import Tree
from . import requests
from .requests import Ids, bias_tensors
from .timing import StepTimer

if TYPE_CHECKING:
    from .engine import BlsEngine


# A request claims room in the KV caches for this many tokens at a time. No stream goes further, because the engine's
# scheduler holds back the room for all that a call asks for.
_STRETCH_TOKENS = 512


def stretch_end(request: TokenRequest, length: int) -> int:
    """The length that a request may reach before it must claim more room."""
    stretches = (length - len(request.prompt)) // _STRETCH_TOKENS + 1
    return len(request.prompt) + min(stretches * _STRETCH_TOKENS, request.max_tokens)


class BlsSession:
    """A call has one bias for all its tokens, and so no grammar. Its tokens are kept for as long as that is right.

    The first token that the grammar forbids is drawn again, under the mask. A legal token then comes with the chance
    p + (1 - Z) p / Z = p / Z, where Z is the chance of all legal ones, which is the masked distribution. That fails
    with top_k or top_p, whose cut must come after the mask. Such a call has its first token's mask, and its tokens are
    kept until the mask changes.

    With a penalty, only a call's first token is kept. For the later ones, the engine reads counts that it has stored by
    position in the batch, and those are another request's once any request has joined or left.
    """

    unsettled = 0

    def __init__(self, engine: "BlsEngine", request: TokenRequest) -> None:
        options = request.options
        self._engine = engine
        self._request = request
        self._is_cut = not options.greedy and (options.nucleus < 1 or 0 < options.top_k < engine.vocab_size)
        self._decodes_singly = options.penalized or requests.has_nucleus(options)
        self._pace = Pace(engine.plain_run)
        self._seen = 0  # the length of the last call's input
        self._all_ids, self._known = np.empty(len(request.prompt) + request.max_tokens, np.int32), 0
        self._is_biased = bool(options.biases) or options.penalized

    async def draft(self, tokens: Sequence[int], plan: DraftPlan) -> Draft:
        request, details, ids = self._request, self._engine.details, self._ids(tokens)
        tensors = requests.generation(request, details, ids, plan.max_tokens, greedy=True) | self._bias(ids)
        if plan.is_verified_whole and not request.constraint:
            return Draft([0] * plan.max_tokens, pending=(self, tensors))
        made = await self._fetch(tensors)
        if request.constraint and made:
            mask = request.constraint.mask()[: self._engine.vocab_size]
            if mask.any() and not (made[0] < len(mask) and mask[made[0]]):
                # With nothing left to propose, the loop would decode a whole run without speculating.
                made = await self._fetch(requests.generation(request, details, ids, 1, True) | self._bias(ids, mask))
        return Draft(made)

    async def expand(self, tokens: Sequence[int], tree: Tree, rows: int, count: int) -> list[Candidates]:
        raise NotImplementedError("A TensorRT-LLM engine drafts only chains.")

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        ids, mask = self._ids(tokens), self._first_mask()
        if isinstance(proposal, PendingChain):
            made = await self._draft_and_verify(ids, proposal.draft)
        else:
            made = await self._fetch(self._verification(ids, proposal.tokens, mask))
        return Verdict((await self._sift(tokens, made[:1] if self._request.options.penalized else made, mask))[0])

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        in_runs = self._request.constraint or self._decodes_singly
        async with aclosing((self._runs if in_runs else self._stream)(tokens, count)) as parts:
            async for part in parts:
                yield Verdict(part)

    def close(self) -> None:
        """Between calls, the engine holds nothing for a request."""

    async def _draft_and_verify(self, ids: Ids, draft: Draft) -> list[int]:
        """One thread makes both calls of a round, so the event loop is woken once for it and not twice."""
        drafter, drafting = cast("tuple[BlsSession, requests.Tensors]", draft.pending)
        shared, drafted = min(self._engine.vocab_size, drafter._engine.vocab_size), list[list[int]]()

        async def both() -> list[int]:
            drafted.append(list(takewhile(lambda token: 0 <= token < shared, await drafter._call(drafting))))
            tensors = self._verification(ids, drafted[0])
            if shared == self._engine.vocab_size:  # The draft was given the same tokens, which Triton still has.
                tensors |= {name: drafting[name] for name in requests.SEQUENCE}
            return await self._call(tensors)

        try:
            made = await drafter._engine.model.on_thread(both())
        except ServerError as error:
            if drafted:
                raise
            draft.tokens, draft.error = [], error
            return await self._fetch(self._verification(ids, []))
        draft.tokens = drafted[0]
        return made

    def _stream(self, tokens: Sequence[int], count: int) -> AsyncGenerator[list[int], None]:
        count = min(count, stretch_end(self._request, len(tokens)) - len(tokens))
        if not (self._seen or self._engine.model.streams):
            count = 1  # The first token is fetched alone, so that it is not delayed by the rest of the run.
        return self._generate(self._ids(tokens), count)

    async def _runs(self, tokens: Sequence[int], count: int) -> AsyncGenerator[list[int], None]:
        """Decode in short calls, because the end of any call may have to be thrown away."""
        constraint, end = self._request.constraint, len(tokens) + count
        while (start := len(tokens)) < end:
            length = 1 if self._decodes_singly else min(self._pace.length, end - start)
            async with aclosing(self._run(tokens, length)) as parts:
                async for kept in parts:
                    start += len(kept)
                    yield kept
                    # To go on, the caller must have added just those tokens. It needs no call for any that are forced.
                    if not kept or len(tokens) != start or (constraint and constraint.forced()):
                        return

    async def _run(self, tokens: Sequence[int], length: int) -> AsyncGenerator[list[int], None]:
        """Yield the tokens of one call singly, so that a seeded answer does not depend on which came together."""
        constraint, sound = self._request.constraint, 0
        if length == 1:
            self._pace.observe(1, 1)
            if constraint:
                yield [await self._draw_masked(tokens, [])]
            else:
                yield (await self._fetch(self._verification(self._ids(tokens), [])))[:1]
            return
        assert constraint
        mask, replacement = self._first_mask(), None
        async with aclosing(_singly(self._generate(self._ids(tokens), length, mask))) as made:
            async for token in made:
                if sound and mask is not None and not np.array_equal(constraint.mask(), mask):
                    break
                kept, is_sound = await self._sift(tokens, [token], None)
                if not is_sound:
                    replacement = kept
                    break
                sound += 1
                yield kept
        self._pace.observe(length, sound)
        if replacement or not sound:
            yield replacement or []

    def _first_mask(self) -> Mask | None:
        """The mask for a call of several tokens, if it needs one."""
        return self._request.constraint.mask() if self._request.constraint and self._is_cut else None

    async def _sift(self, tokens: Sequence[int], made: list[int], mask: Mask | None) -> tuple[list[int], int]:
        """Return the tokens that the grammar keeps, and how many are the call's own. `mask` is the call's, if any."""
        if not (constraint := self._request.constraint):
            return made, len(made)
        ends, size = self._request.end_ids, self._engine.vocab_size
        text = list(takewhile(lambda token: token < size and token not in ends, made))
        path = text[: constraint.legal_length(text)]
        if mask is not None:
            for count in range(1, min(len(path) + 1, len(made))):
                if not np.array_equal(constraint.mask(path[:count]), mask):
                    return path[:count], count
        if len(path) == len(made):
            return made, len(made)
        if (following := made[len(path)]) in ends and constraint.mask(path)[following]:
            return [*path, following], len(path) + 1
        return [*path, await self._draw_masked(tokens, path)], len(path)

    async def _draw_masked(self, tokens: Sequence[int], path: list[int]) -> int:
        request, context = self._request, np.append(self._ids(tokens), np.array(path, np.int32))
        assert request.constraint
        mask = request.constraint.mask(path)
        legal = np.count_nonzero(mask)
        if legal == 1 or legal == sum(mask[token] for token in request.end_ids if token < len(mask)):
            return int(mask.argmax())  # There is no choice, or every choice ends the answer.
        # A sampler whose sums round badly takes its last candidate, and in float16 a tiny temperature can push legal
        # scores down to the masked ones. Neither can happen at temperature 0.
        for attempt in (request, replace(request, options=replace(request.options, temperature=0.0))):
            tensors = requests.masked_token(attempt, self._engine.details, context)
            made = await self._fetch(tensors | self._bias(context, mask, attempt))
            if made and made[0] < len(mask) and mask[made[0]]:
                return made[0]
        raise ServerError(
            f"The target engine chose no token that {request.constraint.param} allows. "
            "Its logits may not be finite. Try smaller penalties, or see the server's log."
        )

    def _ids(self, tokens: Sequence[int]) -> Ids:
        """Every call takes the whole sequence, so only its new tokens are converted."""
        self._all_ids[self._known : len(tokens)] = tokens[self._known :]
        self._known = max(0, len(tokens) - self.unsettled)
        return self._all_ids[: len(tokens)]

    def _verification(self, ids: Ids, proposal: list[int], mask: Mask | None = None) -> requests.Tensors:
        request, details = self._request, self._engine.details
        if proposal:
            return requests.verification(request, details, ids, proposal) | self._bias(ids, mask)
        return requests.one_token(request, details, ids) | self._bias(ids, mask)

    def _bias(self, ids: Ids, mask: Mask | None = None, request: TokenRequest | None = None) -> requests.Tensors:
        if mask is None and not self._is_biased:
            return {}
        engine = self._engine
        return bias_tensors(request or self._request, engine.details.padded_vocab_size, engine.takes_bias, ids, mask)

    async def _generate(self, ids: Ids, count: int, mask: Mask | None = None) -> AsyncGenerator[list[int], None]:
        request, engine = self._request, self._engine
        tensors = requests.generation(request, engine.details, ids, count, request.options.greedy)
        tensors |= self._bias(ids, mask)
        if count == 1:
            yield await self._fetch(tensors)
            return
        with closing(self._timer(tensors, rows=1)) as timer:
            async with aclosing(engine.model.stream(tensors | requests.endings(request))) as parts:
                async for part in parts:
                    timer.observe(len(part))
                    if (count := count - len(part)) <= 0:  # The caller may wait for KV room before it reads on.
                        timer.close()
                    yield part

    def _fetch(self, tensors: requests.Tensors) -> Awaitable[list[int]]:
        return self._engine.model.on_thread(self._call(tensors))

    async def _call(self, tensors: requests.Tensors) -> list[int]:
        """This must be run by `on_thread`."""
        if requests.is_sampled_verification(tensors) and "draft_logits" not in tensors:
            with requests.with_draft_logits(tensors, self._engine.details) as whole:
                return await self._call(whole)
        rows = 1 + (tensors["draft_input_ids"].size if "draft_input_ids" in tensors else 0)
        with closing(self._timer(tensors, rows)) as timer:
            made = await self._engine.model.fetch(tensors)
            timer.observe(max(len(made), 1) if rows == 1 else 1)
        return made

    def _timer(self, tensors: requests.Tensors, rows: int) -> StepTimer:
        unseen, self._seen = tensors["input_ids"].size - self._seen, tensors["input_ids"].size
        return self._engine.timer(rows, has_prefill=unseen > 4 * self._engine.plain_run)


async def _singly(parts: AsyncGenerator[list[int], None]) -> AsyncGenerator[int, None]:
    async with aclosing(parts):
        async for part in parts:
            for token in part:
                yield token


class Pace:
    """How many tokens to ask for in one plain call, when its later tokens may have to be thrown away.

    The length depends on the request's own history and never on the clock, so that a seeded request repeats.
    """

    def __init__(self, longest: int) -> None:
        self.length = 1  # A single token is never wasted, since its call can have the right bias and mask.
        self._longest = longest
        self._singles = 0  # how many single tokens to ask for before a longer run is tried again
        self._patience = 1  # how many single tokens follow a run that failed at once

    def observe(self, asked: int, sound: int) -> None:
        """Of the `asked` tokens of a call, the first `sound` could be kept."""
        if self._singles:
            self._singles -= 1
            self.length = 1 if self._singles else 2
        elif sound == asked:
            self.length = min(max(self.length, 2 * asked), self._longest)
            if asked > 1:
                self._patience = max(self._patience // 2, 1)
        elif sound > 1:
            self.length = sound
        else:
            self._patience = min(2 * self._patience, self._longest)
            self.length, self._singles = 1, self._patience
