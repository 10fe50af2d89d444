"""Drafting with a trained head. It is scored and priced much as a draft model is, but it reads the target's states.

A draft model is as good at its eighth token as at its first. A head is not: it has been trained for a few steps, and
beyond those it may be sure and always wrong. So each depth of a draft has a weight that corrects the head's confidence.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import cast

from ...api.options import MAX_DRAFT_TOKENS
from ...api.tokens import TokenRequest
from ..acceptance import Acceptance, Predictor, log_odds
from ..interfaces import Engine, HeadSession, Verdict
from ..policy import DraftPlan, PaidOffer
from ..tree import Tree
from .growth import tree_predictors
from .model import DraftModel, ModelDrafter

# A head that was made for another target fails on every request, so a new one hopes for little more than the last.
_ABOVE_POOLED = 1.25
_DEPTH_RATE, _TREE_DEPTH_RATE = 0.6, 0.15  # A tree learns from several tokens at each depth.
_MEMORY = 0.995  # for each round. What is forgotten is tried again, so a depth that was given up can come back.


class DraftHead(DraftModel):
    def __init__(self, engine: Engine, block_tokens: int | None, on_failure: Callable[[], None] = lambda: None) -> None:
        super().__init__(engine, engine.vocab_size, on_failure)
        self.block_tokens = block_tokens
        self.by_depth = {
            greedy: Predictor([0.0] * MAX_DRAFT_TOKENS, [1.0], _DEPTH_RATE, offset_rate=0) for greedy in (True, False)
        }
        for history in self._histories.values():
            history.for_trees = tree_predictors(MAX_DRAFT_TOKENS, _TREE_DEPTH_RATE)

    def open(self, request: TokenRequest) -> "HeadDrafter":
        drafter = HeadDrafter(self, request, self._histories[request.options.greedy])
        drafter.depths = self.by_depth[request.options.greedy]
        return drafter


class HeadDrafter(ModelDrafter):
    _model: DraftHead
    _grows_by_levels = True
    depths: Predictor

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> PaidOffer | None:
        """It has nothing until the target has read the prompt."""
        session = cast(HeadSession, self._session)
        reach = session.reach(len(tokens))
        offer = super().offer(tokens, max_tokens, load) if reach > 0 else None
        if offer is None or load is None:
            return offer
        offer.acceptance_rate = min(offer.acceptance_rate, _ABOVE_POOLED * offer.pooled_acceptance_rate + 0.01)
        if not session.can_expand(len(tokens)):
            offer.row_seconds = None
        if block := self._model.block_tokens:  # A step's rows are the last round's tokens and the block.
            unseen = len(tokens) - len(self._context)
            usual = min(unseen, max_tokens + 1) + min(block, max_tokens)
            rows = load * usual, load * max(usual, unseen), max(usual, unseen)
            step, behind, offer.probe_seconds = self._model.engine.cost.seconds(rows).tolist()
            offer.block_tokens, offer.step_seconds, offer.catch_up_seconds = reach, step, behind - step
        return offer

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        if plan.thresholds:
            usual = self._overall.chance()
            factors = (min(1.0, rate / usual) for rate in self._at_depths([usual] * plan.max_tokens))
            trusted = list(accumulate(factors, operator.mul))[1:]
            plan = replace(plan, thresholds=list(map(operator.truediv, plan.thresholds, trusted)))
        return await super().propose(tree, tokens, plan)

    def observe(self, verdict: Verdict) -> None:
        if self._growth:
            _forget_a_little(self._history.for_trees[0])
        super().observe(verdict)
        if verdict.hidden_states:
            cast(HeadSession, self._session).follow(verdict.hidden_states)

    def _rates(self, confidences: Sequence[float]) -> list[float]:
        return self._at_depths(super()._rates(confidences))

    def _at_depths(self, rates: Sequence[float]) -> list[float]:
        estimator = Acceptance(self.depths)
        return [estimator.chance(depth, [log_odds(rate)]) for depth, rate in enumerate(rates)]

    def _calibrate(self, hits: Sequence[bool], confidences: Sequence[float]) -> None:
        """The first token shows what a confidence is worth, and the later ones how that fades."""
        _forget_a_little(self.depths)
        estimator, rates = Acceptance(self.depths), super()._rates(confidences)
        for depth in range(1, len(hits)):
            estimator.observe(hits[depth], depth, [log_odds(rates[depth])])
        super()._calibrate(hits[:1], confidences)


def _forget_a_little(by_depth: Predictor) -> None:
    by_depth.weights = [_MEMORY * weight for weight in by_depth.weights]
