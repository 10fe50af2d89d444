"""Drafting with a trained head. It is scored and priced as a draft model is, but it reads the target's states."""

from collections.abc import Callable, Sequence
from typing import cast

from ..api.tokens import TokenRequest
from .draft_model import DraftModel, ModelDrafter
from .interfaces import Engine, HeadSession, Verdict
from .plan import PaidOffer


class DraftHead(DraftModel):
    def __init__(self, engine: Engine, block_tokens: int | None, on_failure: Callable[[], None] = lambda: None) -> None:
        super().__init__(engine, engine.vocab_size, on_failure)
        self.block_tokens = block_tokens

    def open(self, request: TokenRequest) -> "HeadDrafter":
        return HeadDrafter(self, request, self._histories[request.options.greedy])


class HeadDrafter(ModelDrafter):
    _model: DraftHead

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> PaidOffer | None:
        """It has nothing until the target has read the prompt."""
        reach = cast(HeadSession, self._session).reach(len(tokens))
        offer = super().offer(tokens, max_tokens, load) if reach > 0 else None
        if offer and load is not None and (block := self._model.block_tokens):
            # A step's rows are the last round's tokens and the block.
            unseen = len(tokens) - len(self._context)
            usual = min(unseen, max_tokens + 1) + min(block, max_tokens)
            rows = load * usual, load * max(usual, unseen), unseen + 1
            step, behind, offer.probe_seconds = self._model.engine.cost.seconds(rows).tolist()
            offer.block_tokens, offer.step_seconds, offer.catch_up_seconds = reach, step, behind - step
        return offer

    def observe(self, verdict: Verdict) -> None:
        super().observe(verdict)
        if verdict.hidden_states:
            cast(HeadSession, self._session).follow(verdict.hidden_states)
