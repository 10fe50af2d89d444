"""Runs the server's own loop again over the target's answers, to find the rounds that it would take.

The target runs nothing, since its answer is known. The policy plans with the given costs instead of measured ones.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from specserve.runtime.api.results import DraftSource
from specserve.runtime.api.tokens import TokenRequest
from specserve.runtime.engine.head_session import HeadEngine
from specserve.runtime.engine.runner import Runner
from specserve.runtime.engine.sampling import noise_for
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.cost import CostCurve
from specserve.runtime.speculation.drafters import DraftMethod
from specserve.runtime.speculation.drafters.bridged import BridgedModel
from specserve.runtime.speculation.drafters.head import DraftHead
from specserve.runtime.speculation.drafters.lookup import PromptLookup
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.interfaces import Engine, HiddenStates, Verdict
from specserve.runtime.speculation.loop import SpeculativeLoop
from specserve.runtime.speculation.policy import DraftPlan, FreeOffer
from specserve.runtime.speculation.tree import Tree
from specserve.runtime.text.bridge.pair import Bridge

from .costs import Costs
from .traces import Answer, Trace

_WRONG = -1  # a drafted token that no answer has


@dataclass(frozen=True)
class Replay:
    """One answer's rounds. Prefill is left out."""

    tokens: int
    drafted: list[int] = field(default_factory=list)  # in each round
    accepted: list[int] = field(default_factory=list)
    draft_rows: list[int] = field(default_factory=list)  # in each pass of a draft model that really ran

    def seconds(self, costs: Costs) -> float:
        drafting = sum(costs.draft(1, rows) for rows in self.draft_rows) if costs.draft else 0.0
        return drafting + sum(costs.target(1, 1 + count) for count in self.drafted)


def replay_chains(target: Runner, answers: Sequence[Answer], traces: Sequence[Trace], length: int) -> list[Replay]:
    """A draft model or a head at a fixed length. Its traces say what it would draft, so it need not run again."""
    known = _KnownTarget(target, None)
    return _replay(known, [_Recorded(known, traces)], answers, length, fixed=True)


def replay_lookup(target: Runner, answers: Sequence[Answer], length: int, costs: Costs | None) -> list[Replay]:
    """With costs, the policy chooses how much to propose, up to `length`. Without them, that is the fixed length."""
    known = _KnownTarget(target, costs)
    return _replay(known, [PromptLookup()], answers, length, fixed=costs is None)


def replay_trees(
    target: Runner,
    draft: Runner,
    answers: Sequence[Answer],
    costs: Costs,
    depth: int,
    lookup: bool,
    bridge: Bridge | None = None,
) -> list[Replay]:
    """What a tree holds depends on the costs, so no trace can say, and the draft model or the head runs."""
    assert costs.draft
    scheduler, known = Scheduler(max_running=1), _KnownTarget(target, costs)
    engine = (HeadEngine if draft.is_head else LocalEngine)(draft, scheduler)
    engine.cost = _FixedCurve(partial(costs.draft, 1))
    model: DraftMethod
    if draft.is_head:
        model, known.engine = DraftHead(engine, draft.block_tokens), LocalEngine(target, scheduler)
    else:
        model = BridgedModel(engine, bridge, noise_for) if bridge else DraftModel(engine, target.vocab_size)
    return _replay(known, [model, *[PromptLookup()] * lookup], answers, depth, False, scheduler)


def _replay(
    target: "_KnownTarget",
    methods: Sequence[DraftMethod],
    answers: Sequence[Answer],
    length: int,
    fixed: bool,
    scheduler: Scheduler | None = None,
) -> list[Replay]:
    loop, scheduler = SpeculativeLoop(cast(Engine, target), methods, length), scheduler or Scheduler(max_running=1)

    async def generate(request: TokenRequest, replay: Replay) -> None:
        options = replace(request.options, draft_tokens=length if fixed else None)
        async with aclosing(loop.generate(replace(request, options=options))) as chunks:
            async for chunk in chunks:
                replay.drafted.append(chunk.round.drafted if chunk.round else 0)
                replay.accepted.append(chunk.round.accepted if chunk.round else 0)

    replays = [Replay(len(answer.tokens)) for answer in answers]
    for answer, replay in zip(answers, replays, strict=True):
        with target.knowing(answer):
            result = scheduler.add(generate(answer.request, replay))
            while batch := scheduler.schedule():
                replay.draft_rows.extend(len(segment.tokens) for segment in batch.segments if not segment.is_prefill)
                scheduler.finish(batch, batch.run())
            result.result()
    return replays


class _FixedCurve(CostCurve):
    def __init__(self, cost: Callable[[int], float]) -> None:
        self._cost = cost

    def seconds(self, rows: ArrayLike) -> NDArray[np.float64]:
        return np.array([self._cost(count) for count in np.atleast_1d(rows)])


class _KnownTarget:
    """A target engine, and its session, that knows the whole answer."""

    plain_run = 1
    seed_fixes_text = True
    holds_plans = False

    def __init__(self, target: Runner, costs: Costs | None) -> None:
        self.vocab_size, self.max_branches = target.vocab_size, target.max_branches
        self.cost = _FixedCurve(lambda rows: replace(costs, draft=None).round(rows - 1)) if costs else None
        self.sequence: list[int] = []
        self.engine: LocalEngine | None = None  # For a head, this runs the real target, which has the hidden states.
        self._states: HiddenStates | None = None

    @contextmanager
    def knowing(self, answer: Answer) -> Iterator[None]:
        self.sequence = answer.sequence
        with ExitStack() as stack:
            if self.engine:
                reader = stack.enter_context(closing(self.engine.open(answer.request)))
                (verdict,) = self.engine.scheduler.complete(reader.verify(self.sequence[:-1], Tree()))
                self._states = verdict.hidden_states
            yield

    def open(self, *_: Any) -> "_KnownTarget":
        return self

    async def verify(self, tokens: Sequence[int], proposal: Tree) -> Verdict:
        rest = self.sequence[len(tokens) : len(tokens) + len(proposal) + 1]
        chosen = rest[: len(proposal.path(rest)) + 1]
        return Verdict(chosen, replace(self._states, length=len(tokens) + len(chosen) - 1) if self._states else None)

    async def decode(self, tokens: Sequence[int], count: int) -> AsyncGenerator[Verdict, None]:
        yield await self.verify(tokens, Tree())

    def close(self) -> None:
        pass


class _Recorded:
    """A drafter that is right for as many tokens as its traces say. Each request takes the next trace."""

    source: DraftSource = "model"

    def __init__(self, target: _KnownTarget, traces: Sequence[Trace]) -> None:
        self._target, self._traces = target, iter(traces)

    def open(self, request: TokenRequest) -> "_Recorded":
        self._trace, self._start = next(self._traces), len(request.prompt)
        return self

    def offer(self, tokens: Sequence[int], max_tokens: int, load: float | None) -> FreeOffer:
        return FreeOffer(self.source, ())

    async def propose(self, tree: Tree, tokens: Sequence[int], plan: DraftPlan) -> Tree:
        position = len(tokens) - self._start
        count = min(plan.max_tokens, self._trace.offered[position])
        right = self._target.sequence[len(tokens) : len(tokens) + min(count, self._trace.right_of(position, count))]
        tree.add_chain([*right, *[_WRONG] * (count - len(right))], self.source, [1.0] * count)
        return tree

    def observe(self, verdict: Verdict) -> None:
        pass

    def close(self) -> None:
        pass
