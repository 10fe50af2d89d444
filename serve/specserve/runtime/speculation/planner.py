"""Feeds the policy with a server's measurements, and keeps those measurements fresh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..api.options import Options
from .budget import Drafting, StepBudget, round_seconds
from .drafters import Drafter
from .interfaces import Engine
from .policy import DraftPlan, Offer, PaidOffer, RoundPlan, Vector, could_pay, plan_round, trial_of

_MOST_NODES, _NODES_PER_LEVEL = 32, 4  # in a tree
_LOAD_SMOOTHING = 0.25
_PROBE_SHARE = 0.015  # While the draft model is off, this share of the time goes on checking whether it pays again.
_CONTROL_PERIOD, _EARLY_CONTROLS = 48, (2, 5, 8)  # in rounds
_TRIAL_TOKENS = 32
_DOUBTFUL_SPEEDUP = 1.5  # A larger estimated speed-up needs no control rounds.
_HOLD_FOR_EACH, _LONGEST_HOLD = 3, 96  # tokens
_CONTROL_RUN = 4  # tokens, on an engine with a budget, where the first may have to wait and then measures nothing


class Planner:
    def __init__(self, target: Engine, max_draft_tokens: int, replicas: int = 1) -> None:
        """`replicas` is the number of processes like this one that share the engines."""
        self.max_draft_tokens = max_draft_tokens
        self.running = 0  # requests in this process
        self.sequences: dict[int, Sequence[int]] = {}  # the tokens of those requests, by their ids
        self._target = target
        self._replicas = replicas
        self._load = 1.0
        self._rounds = self._probe_budget = 0.0
        self._model_pays = True  # A new request starts from the latest plan's value.

    def adaptive(
        self,
        drafters: Sequence[Drafter],
        tokens: Sequence[int],
        room: int,
        remaining: int,
        previous: RoundPlan | None,
        options: Options | None = None,
    ) -> RoundPlan:
        """Plan a round that may produce `room` tokens, for a request that has `remaining` still to generate."""
        if not drafters:
            return RoundPlan(plain_run=room)
        if not self._target.holds_plans:
            return self._fresh(drafters, tokens, room, remaining, previous, options)
        # Rounds on a GPU take milliseconds, so planning each of them for every request would keep the GPU waiting.
        # A plan holds for longer with each other request, so a round has about as much planning at any load.
        if previous and len(tokens) < previous.holds_until:
            return RoundPlan()  # It was not kept, so this is a control round.
        hold = min(_HOLD_FOR_EACH * (self.running - 1), _LONGEST_HOLD, room)
        return self._fresh(drafters, tokens, room, remaining, previous, options, hold)

    def keeps(self, plan: RoundPlan) -> bool:
        """Whether a plan that still holds is used for this round too, or the round must be a plain one.

        A plan with a fixed length has a `speedup` of 1, and is never interrupted.
        """
        return not (plan.speedup != 1 and plan.speedup < _DOUBTFUL_SPEEDUP and self._is_control_round())

    def fixed(self, drafters: Sequence[Drafter], tokens: Sequence[int], room: int, length: int) -> RoundPlan:
        """Plan a chain of `length` tokens, from the first drafter that can propose any."""
        count = min(length, room - 1)
        source = next((drafter.source for drafter in drafters if count and drafter.offer(tokens, count, None)), None)
        return RoundPlan(
            {source: DraftPlan(count, is_verified_whole=True)} if source else {},
            max_nodes=count,
            plain_run=self._target.plain_run if drafters else room,
            holds_until=len(tokens) + room - count if source == "model" and self._target.holds_plans else 0,
        )

    def _fresh(
        self,
        drafters: Sequence[Drafter],
        tokens: Sequence[int],
        room: int,
        remaining: int,
        previous: RoundPlan | None,
        options: Options | None,
        hold: int = 1,
    ) -> RoundPlan:
        longest, load = min(room - 1, self.max_draft_tokens), self._smoothed_load()  # The bonus token takes one.
        branches, run = self._target.max_branches, self._target.plain_run
        if budget := self._target.cost.budget:
            verify_seconds, offers, run = self._in_turns(budget, drafters, tokens, longest, load, options)
        else:
            offers = [offer for drafter in drafters if longest and (offer := drafter.offer(tokens, longest, load))]
            nodes = longest if branches == 1 else min(_NODES_PER_LEVEL * longest, _MOST_NODES)
            verify_seconds = self._target.cost.remembered(tuple([load * rows for rows in range(1, nodes + 2)]))
        was_drafting = previous.model_pays if previous else self._model_pays
        plan = plan_round(verify_seconds, offers, load, remaining, branches, was_drafting, longest)
        plan.plain_run = self._target.plain_run if plan.drafts else max(run, hold)
        if not (paid := next((offer for offer in offers if isinstance(offer, PaidOffer)), None)):
            return plan
        self._model_pays = plan.model_pays
        is_doubtful = plan.speedup < _DOUBTFUL_SPEEDUP or (budget and not self._target.cost.measured)
        if paid.source in plan.drafts and is_doubtful and self._is_control_round():
            return RoundPlan(plain_run=_CONTROL_RUN if budget else 1)
        may_return = not plan.drafts and could_pay(verify_seconds[: longest + 1], paid, load, remaining)
        plain_seconds = verify_seconds[0] * plan.plain_run / load
        if may_return and budget:
            return self._trial(plan, verify_seconds, paid, load, plain_seconds, len(tokens), room)
        if may_return and self._can_afford_probe(paid, plain_seconds):
            # The probe's token is scored against the target's next one, whether or not it is verified.
            return replace(plan, drafts={paid.source: DraftPlan(1)}, max_nodes=1 if paid.calibration else 0)
        if hold > 1 and list(plan.drafts) == [paid.source]:
            plan.holds_until = len(tokens) + min(hold, room - plan.drafts[paid.source].max_tokens)
        return plan

    def _in_turns(
        self,
        budget: StepBudget,
        drafters: Sequence[Drafter],
        tokens: Sequence[int],
        longest: int,
        load: float,
        options: Options | None,
    ) -> tuple[Vector, list[Offer], int]:
        """The policy's V and its offers, and the length of a plain run, where only a few calls can start in a step."""
        # Longer requests stop drafting before this one does, so they count as no longer than it.
        lengths = [min(len(other), len(tokens)) for other in self.sequences.values()] or [len(tokens)]
        length = sum(lengths) / len(lengths) + longest
        group, turns = budget.turns(load, length)
        plain, *steps = self._target.cost.remembered((load, *[group * rows for rows in range(2, longest + 2)])).tolist()
        verifying = [round_seconds(budget, load, length, step) for step in steps]
        if verifying and options and budget.decodes_singly(options):
            plain = verifying[0]
        offers = [offer for drafter in drafters if longest and (offer := drafter.offer(tokens, longest, group))]
        for offer in offers:
            if isinstance(offer, PaidOffer) and offer.cost and offer.cost.budget:
                if not offer.cost.measured:  # Both guesses are for the same GPU, so the target's error is the draft's.
                    offer.step_seconds *= float(self._target.cost.seconds(1)) / self._target.cost.guess
                offer.catch_up_seconds *= turns
                offer.round_seconds = [
                    round_seconds(budget, load, length, step, Drafting(offer.cost.budget, offer.step_seconds, count))
                    for count, step in enumerate(steps, 1)
                ]
        # Each plain run must wait for a turn too, so the more turns there are, the longer it is.
        return np.array([plain, *verifying]), offers, round(self._target.plain_run * (2 * turns - 1))

    def _smoothed_load(self) -> float:
        """How many requests share a step of the engines. It rises at once, but ignores a small, brief dip."""
        now = 1 + (max(self.running, 1) - 1) * self._replicas
        eased = self._load + (now - self._load) * _LOAD_SMOOTHING / max(self.running, 1)
        self._load = min(max(now, eased), now * (1 + _LOAD_SMOOTHING))
        return self._load

    def _is_control_round(self) -> bool:
        """Now and then every request takes one plain step, so that the cost of plain decoding stays measured."""
        self._rounds += 1 / max(self.running, 1)
        return int(self._rounds) in _EARLY_CONTROLS or int(self._rounds) % _CONTROL_PERIOD == _CONTROL_PERIOD - 1

    def _trial(
        self,
        plan: RoundPlan,
        verify_seconds: Vector,
        offer: PaidOffer,
        load: float,
        plain: float,
        start: int,
        room: int,
    ) -> RoundPlan:
        """Where plain runs are long, one token between two would teach too little, so a probe is several real rounds.

        It is paid for afterwards, from the `plain` seconds of later runs, so that a new server tries its draft at once.
        """
        if self._probe_budget < 0:
            self._probe_budget += _PROBE_SHARE * plain
            return plan
        length, loss = trial_of(verify_seconds, offer, load, _TRIAL_TOKENS)
        self._probe_budget = -loss
        drafts = {offer.source: DraftPlan(length, is_verified_whole=True)}
        return RoundPlan(drafts, length, model_pays=False, holds_until=start + min(_TRIAL_TOKENS, room - length))

    def _can_afford_probe(self, offer: PaidOffer, plain_seconds: float) -> bool:
        self._probe_budget += _PROBE_SHARE * plain_seconds
        if self._probe_budget < offer.probe_seconds:
            return False
        self._probe_budget = 0.0
        return True
