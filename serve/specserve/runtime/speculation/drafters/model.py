"""Drafting with a small model, in its own tokens. Those are the target's too, except under `bridged.py`."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat, takewhile

from ...api.errors import InvalidRequest
from ...api.results import DraftSource
from ...api.tokens import TokenRequest
from ..acceptance import Acceptance, Predictor, log_odds
from ..interfaces import Draft, Engine, PendingChain, Preempted, Session, Verdict
from ..policy import CONFIDENCE_BANDS, DraftPlan, PaidOffer, TreePlan, band_of
from ..tree import Tree
from . import outcomes
from .growth import CANDIDATES, Growth, tree_predictors

log = logging.getLogger(__name__)

_POOLED_TRIALS = 30  # The pooled acceptance rate remembers about this many tokens for each running request.
_SCORED_REQUESTS = 12  # About this many pending chains in a pass are learned from. More would keep the GPU waiting.
_WIDE_STEP = 4  # rows in a typical step that grows a tree
_OPENING = 64  # A draft that reads only part of a prompt reads so many of its first tokens, and then its last ones.
_NO_DRAFT = Draft([])
_BAND_PRIORS = [log_odds((band + 1) / (CONFIDENCE_BANDS + 1)) for band in range(CONFIDENCE_BANDS)]


@dataclass
class History:
    """How the model's drafts have fared, over all greedy requests or over all sampled ones."""

    overall: Predictor = field(default_factory=lambda: Predictor([log_odds(0.65)]))
    by_confidence: Predictor = field(default_factory=lambda: Predictor(list(_BAND_PRIORS)))
    for_trees: Sequence[Predictor] = field(default_factory=tree_predictors)
    hits: float = 6.5  # These two counts decay.
    trials: float = 10.0


class DraftModel:
    def __init__(self, engine: Engine, target_vocab_size: int, on_failure: Callable[[], None] = lambda: None) -> None:
        self.engine = engine
        self.vocab_size = min(target_vocab_size, engine.vocab_size)  # the ids that both models have
        self.on_failure = on_failure
        self.running = 0
        self._histories = {greedy: History() for greedy in (True, False)}

    def open(self, request: TokenRequest) -> "ModelDrafter":
        return ModelDrafter(self, request, self._histories[request.options.greedy])


def abridged(request: TokenRequest, context: int | None) -> TokenRequest:
    """The request as a draft model sees it, if that reads only `context` tokens of a prompt."""
    if context is None or (omitted := len(request.prompt) - context) <= 0:
        return request
    return replace(request, prompt=[*request.prompt[:_OPENING], *request.prompt[_OPENING + omitted :]], omitted=omitted)


class ModelDrafter:
    """If the draft model fails, the request goes on without it."""

    source: DraftSource = "model"
    _grows_by_levels = False

    def __init__(self, model: DraftModel, request: TokenRequest, history: History) -> None:
        self._model, self._history = model, history
        request = abridged(request, model.engine.draft_context)
        self._session, self._omitted = self._open(request), request.omitted
        self._overall, self._by_confidence = Acceptance(history.overall), Acceptance(history.by_confidence)
        self._for_trees, self._end_ids = list(map(Acceptance, history.for_trees)), request.end_ids
        self._constraint = request.constraint
        self._context: list[int] = []  # the sequence, as far as the draft model has been given it
        self._draft = _NO_DRAFT
        self._growth: Growth | None = None
        self._failed, self._pending_rounds = False, 0
        model.running += 1

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> PaidOffer | None:
        engine, (length, unseen) = self._model.engine, self._lengths(tokens)
        if self._failed or length >= engine.max_seq_len:
            return None
        if load is None:
            return PaidOffer(self.source, acceptance_rate=0, pooled_acceptance_rate=0, step_seconds=0)
        is_behind = unseen > max_tokens + 1  # The last round's tokens are computed as part of the first draft step.
        # On a GPU a few rows cost the same as one, and pricing them so lets the cost curve repeat its last answer.
        rows = 1 if engine.holds_plans and not is_behind else unseen
        step, wide, prefill, probe = engine.cost.remembered((load, load * _WIDE_STEP, load * rows, rows)).tolist()
        return PaidOffer(
            self.source,
            acceptance_rate=self._overall.chance(),
            pooled_acceptance_rate=self._history.hits / self._history.trials,
            step_seconds=step,
            catch_up_seconds=prefill - step if is_behind else 0.0,
            probe_seconds=probe,
            calibration=[
                self._by_confidence.chance(band) for band in range(CONFIDENCE_BANDS * engine.gives_confidences)
            ],
            row_seconds=(wide - step) / (_WIDE_STEP - 1) if engine.max_branches > 1 else None,
            cost=engine.cost,
        )

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        try:
            return await self._propose(tree, tokens, plan)
        except (InvalidRequest, Preempted):
            raise  # The request's grammar or a full KV cache is the cause, and not the draft model.
        except Exception as error:
            self._fail(error)
        return tree

    def observe(self, verdict: Verdict) -> None:
        if self._draft.pending:
            if self._draft.error or min(self._draft.tokens, default=0) < 0:
                self._fail(self._draft.error or ValueError("Its logits are not finite."))
            self._pending_rounds += 1
            if self._pending_rounds % (1 + self._model.running // _SCORED_REQUESTS):
                self._draft = _NO_DRAFT
        if self._draft is _NO_DRAFT and not self._growth:
            return
        hits = self._growth.learn(verdict.tokens) if self._growth else outcomes(self._draft.tokens, verdict.tokens)
        history, decay = self._history, 1 - 1 / (_POOLED_TRIALS * self._model.running)
        for hit in hits:
            self._overall.observe(hit)
            history.hits, history.trials = history.hits * decay + hit, history.trials * decay + 1
        if self._draft.confidences:
            self._calibrate(hits, self._draft.confidences)
        self._draft, self._growth = _NO_DRAFT, None

    def close(self) -> None:
        self._model.running -= 1
        for estimator in (self._overall, self._by_confidence, *self._for_trees):
            estimator.close()
        self._session.close()

    async def _propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        if (room := self._follow(tokens)) < plan.max_tokens:
            plan = replace(plan, max_tokens=room)
        if room and plan.tree:
            await self._grow(tree, plan.tree, plan.max_tokens)
        elif room:
            self._draft = await self._session.draft(self._context, plan)
            if self._draft.pending:
                return PendingChain(self.source, self._draft)
            self._add_chain(tree, plan.max_tokens)
        return tree

    def _open(self, request: TokenRequest) -> Session:
        return self._model.engine.open(request)

    def _lengths(self, tokens: Sequence[int]) -> tuple[int, int]:
        """The length of the sequence to the draft model, and how many of those tokens it has yet to read."""
        return len(tokens), len(tokens) - self._omitted - len(self._context)

    def _follow(self, tokens: Sequence[int]) -> int:
        """Bring the draft's context up to date. Return how many tokens it can still draft."""
        # The target may have ids that the draft lacks. Giving the draft a wrong token only lowers its acceptance rate.
        shared, context = self._model.vocab_size, self._context
        for token in chain(tokens[len(context) : _OPENING], tokens[max(len(context), _OPENING) + self._omitted :]):
            context.append(token if token < shared else 0)
        room = self._model.engine.max_seq_len - len(tokens)
        return 0 if self._failed or room < 0 else room

    def _rates(self, confidences: Sequence[float]) -> list[float]:
        return [self._by_confidence.chance(band_of(confidence)) for confidence in confidences]

    def _calibrate(self, hits: Sequence[bool], confidences: Sequence[float]) -> None:
        for hit, confidence in zip(hits, confidences, strict=False):
            self._by_confidence.observe(hit, band_of(confidence))

    def _fail(self, error: Exception) -> None:
        log.error("The draft failed; this request goes on without it.", exc_info=error)
        self._failed = True
        self._model.on_failure()

    def _add_chain(self, tree: Tree, most: int) -> None:
        draft = self._draft
        known = list(takewhile(lambda token: 0 <= token < self._model.vocab_size, draft.tokens[:most]))
        self._draft = Draft(known, draft.confidences)
        tree.add_chain(known, self.source, self._rates(draft.confidences) or repeat(self._overall.chance()))

    async def _grow(self, tree: Tree, plan: TreePlan, depth: int) -> None:
        shared = self._model.vocab_size
        leaves = self._end_ids.union(token for token in tree.tokens if token >= shared)
        growth = self._growth = Growth(
            tree, self.source, plan, depth, self._for_trees, leaves, self._constraint, self._grows_by_levels
        )
        while growth.waiting:
            rows = await self._session.expand(self._context, growth.expanded, growth.waiting, CANDIDATES)
            growth.add([[candidate for candidate in row if candidate[0] < shared] for row in rows])
