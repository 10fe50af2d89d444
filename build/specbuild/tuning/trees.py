"""How the server's own policy would fare with trees. What a tree holds depends on the costs, so no trace can say.

The real loop, policy and drafters run again over the target's answers, on a clock that the costs drive.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specserve.runtime.api.tokens import TokenRequest
from specserve.runtime.engine.runner import Runner
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.draft_model import DraftModel
from specserve.runtime.speculation.drafters import DraftMethod
from specserve.runtime.speculation.interfaces import Engine, Verdict
from specserve.runtime.speculation.lookup import PromptLookup
from specserve.runtime.speculation.loop import SpeculativeLoop
from specserve.runtime.speculation.tree import Tree

from .costs import Costs, StepCost
from .traces import Answer


@dataclass(frozen=True)
class Replay:
    """One answer's tokens, and the rows of each pass that made them. Prefill is left out."""

    tokens: int
    target_rows: list[int]
    draft_rows: list[int]

    def seconds(self, costs: Costs) -> float:
        passes = [(costs.target, self.target_rows), (costs.draft, self.draft_rows)]
        return sum(cost(1, count) for cost, rows in passes if cost for count in rows)


def replay_trees(
    target: Runner, draft: Runner | None, answers: Sequence[Answer], costs: Costs, depth: int, lookup: bool
) -> list[Replay]:
    """Without a draft, this is prompt lookup under the same policy, which is what a draft has to beat."""
    scheduler, known = Scheduler(max_running=1), _KnownTarget(target, costs.target)
    methods: list[DraftMethod] = [PromptLookup()] if lookup else []
    if draft:
        assert costs.draft
        drafting = LocalEngine(draft, scheduler)
        drafting.cost = _FixedCurve(costs.draft)
        methods.insert(0, DraftModel(drafting, target.vocab_size))
    loop = SpeculativeLoop(cast(Engine, known), methods, depth)

    async def generate(request: TokenRequest) -> None:
        async with aclosing(loop.generate(request)) as chunks:
            async for _ in chunks:
                pass

    replays = []
    for answer in answers:
        known.sequence, known.rows, draft_rows = answer.sequence, [], []
        result = scheduler.add(
            generate(replace(answer.request, options=replace(answer.request.options, draft_tokens=None)))
        )
        while batch := scheduler.schedule():
            draft_rows += [len(segment.tokens) for segment in batch.segments if not segment.is_prefill]
            scheduler.finish(batch, batch.run())
        result.result()
        replays.append(Replay(len(answer.tokens), known.rows, draft_rows))
    return replays


class _FixedCurve(CostCurve):
    def __init__(self, cost: StepCost) -> None:
        self._cost = cost

    def seconds(self, rows: ArrayLike) -> NDArray[np.float64]:
        return np.array([self._cost(1, count) for count in np.atleast_1d(rows)])


class _KnownTarget:
    """A target engine, and its session, that knows the whole answer and so runs nothing."""

    plain_run = 1
    seed_fixes_text = True
    holds_plans = False

    def __init__(self, target: Runner, cost: StepCost) -> None:
        self.vocab_size, self.max_branches, self.cost = target.vocab_size, target.max_branches, _FixedCurve(cost)
        self.sequence: list[int] = []
        self.rows: list[int] = []

    def open(self, *_: Any) -> "_KnownTarget":
        return self

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        self.rows.append(1 + len(proposal))
        rest = self.sequence[len(tokens) :]
        return Verdict(rest[: len(proposal.path(rest)) + 1])

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        yield await self.verify(tokens, Tree())

    def close(self) -> None:
        pass
