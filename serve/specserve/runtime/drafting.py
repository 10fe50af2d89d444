"""The two places that a request's proposals come from, and a fixed-length way to use them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Protocol

from .interfaces import Engine, KeepDrafting, Proposal, Session, TokenRequest
from .lookup import SuffixLookup

log = logging.getLogger(__name__)


class Drafter(Protocol):
    """Decides what one request proposes in each round."""

    async def propose(self, tokens: Sequence[int], room: int) -> Proposal:
        """Return at most `room` tokens; none means that the target decodes alone for a while."""

    def plain_run(self, remaining: int) -> int:
        """How long that while is, in tokens."""

    def observe(self, produced: Sequence[int]) -> None:
        """Learn from the tokens that the target made of the last proposal."""

    def close(self) -> None: ...


class DraftModel:
    """A draft engine as one request uses it. Nothing that it does can fail the request."""

    def __init__(
        self,
        engine: Engine,
        session: Session,
        request: TokenRequest,
        vocab_size: int,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_failure = on_failure
        self.engine = engine
        self._session = session
        self._end_ids = request.end_ids
        self._vocab_size = min(vocab_size, engine.vocab_size)
        self._tokens: list[int] = []
        self._failed = False

    def room(self, tokens: Sequence[int]) -> int:
        """How many tokens it can still draft."""
        return 0 if self._failed else max(0, self.engine.max_seq_len - len(tokens))

    def unread(self, tokens: Sequence[int]) -> int:
        return len(tokens) - len(self._tokens)

    async def propose(self, tokens: Sequence[int], count: int, keep_drafting: KeepDrafting | None = None) -> Proposal:
        def wanted(token: int, confidence: float) -> bool:
            more = keep_drafting is None or keep_drafting(token, confidence)
            return more and token not in self._end_ids

        # Either vocabulary may be the wider one. A wrong token in the draft's context costs speed only.
        self._tokens.extend(t if t < self._vocab_size else 0 for t in tokens[len(self._tokens) :])
        try:
            proposal = await self._session.propose(self._tokens, min(count, self.room(tokens)), wanted)
        except Exception:
            log.exception("The draft model failed; this request goes on without it.")
            self._failed = True
            self._on_failure()
            return Proposal()
        known = list(takewhile(lambda token: 0 <= token < self._vocab_size, proposal.tokens[:count]))
        return replace(proposal, tokens=known)


class FixedDrafter:
    """Proposes the same number of tokens each round: from the model while it can, else by lookup."""

    def __init__(self, length: int, model: DraftModel | None, prompt_lookup: bool, plain_run: int) -> None:
        self._length = length
        self._model = model
        self._lookup = SuffixLookup() if prompt_lookup else None
        self._plain_run = plain_run

    async def propose(self, tokens: Sequence[int], room: int) -> Proposal:
        count = min(self._length, room)
        if count and self._model and self._model.room(tokens):
            return await self._model.propose(tokens, count)
        if count and self._lookup:
            return Proposal(self._lookup.propose(tokens, count)[0], source="lookup")
        return Proposal()

    def plain_run(self, remaining: int) -> int:
        may_draft_again = self._length and (self._model or self._lookup)
        return self._plain_run if may_draft_again else remaining

    def observe(self, produced: Sequence[int]) -> None:
        pass

    def close(self) -> None:
        pass
