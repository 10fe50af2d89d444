"""Grows one round's tree with a draft model, one pass at a time, for as long as a pass is worth its price.

A pass expands some nodes, which gives each of them its likeliest next tokens as children. A child helps only by as
much as its chance exceeds the bar, which is what it would take to get a place among the nodes that are verified.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ...api.results import DraftSource
from ...api.tokens import Constraint
from ..acceptance import Acceptance, Predictor, log_odds
from ..interfaces import Candidates
from ..policy import TreePlan, best_count
from ..tree import MAX_NODES, ROOT, Tree, add_forced

CANDIDATES = 4  # children of each node that is expanded
_MOST_IN_A_PASS = 8
_FOLLOW_ON = 1.4  # A child's siblings and descendants make an expansion worth this many times the child alone.
_SUREST = 0.985  # the most that a node's children have between them
_UNLISTED_SHARE = 0.1  # of the last candidate's chance, for a token that is not among the candidates


def tree_predictors(depths: int = 1, depth_rate: float = 0.004) -> tuple[Predictor, Predictor]:
    """One takes the draft's confidence alone. The other is for a token that prompt lookup has proposed as well.

    The first has a weight for each of so many `depths`, and deeper nodes share the last.
    """
    return (
        Predictor([0.0] * depths, [1.0], weight_rate=depth_rate, slope_rate=0.004, offset_rate=0.04, bound=12),
        Predictor([0.5], [0.85, 0.35], weight_rate=0.004, slope_rate=0.004, offset_rate=0, bound=12),
    )


@dataclass(frozen=True)
class Estimate:
    """The chances of the tokens that may follow one node, with the evidence that they came from."""

    rates: dict[int, float]
    favourite: int  # the draft model's own choice
    evidence: list[tuple[Acceptance, int, int, Sequence[float]]]  # with the estimator that read it, its token and kind

    @classmethod
    def of(
        cls, candidates: Candidates, proposed: Mapping[int, float], alone: Acceptance, joint: Acceptance, depth: int = 0
    ) -> "Estimate":
        """`proposed` holds the tokens that other drafters put at this place, with their own acceptance rates."""
        evidence: list[tuple[Acceptance, int, int, Sequence[float]]]
        kind = min(depth, alone.kinds - 1)
        evidence = [(alone, token, kind, [log_odds(confidence)]) for token, confidence in candidates]
        rates = {token: alone.chance(kind, values) for _, token, _, values in evidence}
        unlisted = min(rates.values()) * _UNLISTED_SHARE
        for token, rate in proposed.items():
            before = rates.get(token, unlisted)
            evidence.append((joint, token, 0, values := [log_odds(before), log_odds(rate)]))
            after = joint.chance(0, values)
            rates = {other: each * (1 - after) / (1 - before) for other, each in rates.items()} | {token: after}
        scale = min(1, _SUREST / sum(rates.values()))
        return cls({token: rate * scale for token, rate in rates.items()}, candidates[0][0], evidence)

    def observe(self, chosen: int) -> None:
        for estimator, token, kind, values in self.evidence:
            estimator.observe(token == chosen, kind, values)


class Growth:
    def __init__(
        self,
        tree: Tree,
        source: DraftSource,
        plan: TreePlan,
        depth: int,
        estimators: Sequence[Acceptance],
        leaves: Collection[int],
        constraint: Constraint | None = None,
        by_levels: bool = False,
    ) -> None:
        """`tree` may hold other drafters' nodes already. Tokens in `leaves` are never expanded.

        With `by_levels`, a node is never in the same pass as its parent, whose result a head needs as its input.
        """
        self._by_levels = by_levels
        self.expanded = Tree()  # the nodes that the draft model has been given, in that order
        self._tree, self._source, self._plan, self._depth = tree, source, plan, depth
        self._estimators, self._leaves, self._constraint = estimators, leaves, constraint
        self._given = {ROOT: ROOT}  # from a node of the tree to its index in `expanded`
        self._estimates: dict[int, Estimate] = {}
        self._depths = {ROOT: 0}
        self._rates: dict[int, float] = {}  # each node's chance, given that its parent is accepted
        self._proposed: dict[int, dict[int, float]] = {}  # by parent, the other drafters' tokens and their rates
        for index, node in enumerate(tree.nodes):
            self._depths[index] = self._depths[node.parent] + 1
            self._rates[index] = node.chance / max(self._chance(node.parent), 1e-12)
            self._proposed.setdefault(node.parent, {})[node.token] = self._rates[index]
        self._waiting = [ROOT]
        if not by_levels:
            self._choose(pass_price=0)  # The root needs a pass anyway, so other drafters' nodes join it for nothing.

    @property
    def waiting(self) -> int:
        """How many rows the next pass has. It is 0 when the tree is finished."""
        return len(self._waiting)

    def add(self, rows: Sequence[Candidates]) -> None:
        """Take the results of a pass, and choose the nodes for the next."""
        known = len(self._tree)
        for parent, candidates in zip(self._waiting, rows, strict=True):
            if not candidates:
                continue
            proposed = self._proposed.get(parent, {})
            alone, joint = self._estimators
            estimate = self._estimates[parent] = Estimate.of(candidates, proposed, alone, joint, self._depths[parent])
            for token, rate in estimate.rates.items():
                index = self._tree.add(token, parent, self._source, 0)
                self._depths[index] = self._depths[parent] + 1
                self._rates[index] = rate
        for index, node in enumerate(self._tree.nodes):
            node.chance = self._chance(node.parent) * self._rates[index]
        if self._constraint:
            self._add_forced(self._constraint, known)
        self._waiting = []
        self._choose(self._plan.pass_price)

    def learn(self, produced: Sequence[int]) -> list[bool]:
        """Follow the target's tokens through the expanded nodes. Return whether the draft was right at each."""
        hits = []
        for node, token in zip([ROOT, *self._tree.path(produced)], produced, strict=False):
            if estimate := self._estimates.get(node):
                estimate.observe(token)
                hits.append(token == estimate.favourite)
        return hits

    def _add_forced(self, constraint: Constraint, first: int) -> None:
        known = len(self._tree)
        add_forced(self._tree, constraint, self._depth, first)
        for index, node in enumerate(self._tree.nodes[known:], known):
            self._depths[index], self._rates[index] = self._depths[node.parent] + 1, 1.0
            self._proposed[node.parent] = {node.token: 1.0}

    def _chance(self, node: int) -> float:
        return 1.0 if node == ROOT else self._tree.nodes[node].chance

    def _choose(self, pass_price: float) -> None:
        nodes, plan = self._tree.nodes, self._plan
        order = sorted(range(len(nodes)), key=lambda index: -nodes[index].chance)  # Parents come first.
        bar = _bar([nodes[index].chance for index in order], plan.prices)
        chosen, surplus = list[int](), 0.0
        room = min(_MOST_IN_A_PASS, MAX_NODES - len(self.expanded))
        for index in order:
            node = nodes[index]
            gain = _FOLLOW_ON * (node.chance * plan.acceptance_rate - bar)
            if gain <= plan.row_price or len(chosen) == room:
                break
            is_reachable = node.parent in self._given or (node.parent in chosen and not self._by_levels)
            is_leaf = self._depths[index] >= self._depth or node.token in self._leaves
            if is_reachable and not is_leaf and index not in self._given:
                chosen.append(index)
                # The likelier it is that another drafter has the next token already, the less there is to find.
                surplus += gain * (1 - max(self._proposed.get(index, {}).values(), default=0)) - plan.row_price
        for index in chosen if surplus > pass_price else ():
            token, parent = nodes[index].token, self._given[nodes[index].parent]
            self._given[index] = self.expanded.add(token, parent, self._source, chance=0)
            self._waiting.append(index)


def _bar(chances: Sequence[float], prices: Sequence[float]) -> float:
    """A new node must either pay for one more row of the target's pass, or take the place of the last node."""
    count = best_count(chances, prices)[0]
    another_row = prices[count + 1] - prices[count] if count + 1 < len(prices) else 1
    return min(another_row, chances[count - 1] if count else 1)
