"""The policy: a pure function from costs, acceptance rates and load to the plan for a round.

Let V(n) be the seconds in which the target verifies n nodes, and D those of one draft step. With acceptance
rates a1, a2, ... a chain of n tokens yields, counting the bonus token,

    G(n) = 1 + a1 + a1 a2 + ... + a1 a2 ... an    tokens.

1. A draft model's best length n minimizes the seconds per token, (V(n) + n D) / G(n) + C. Here C is its
   catch-up prefill, spread over the tokens that the request still has to generate. The model pays if that beats
   V(0). The request can then sustain R = G(n) / (V(n) + n D) tokens a second, and otherwise R = 1 / V(0).
2. R turns time into tokens, so verifying n nodes has the price R V(n). Tokens that cost nothing to draft take
   the round if G(n) - R V(n) > 0 for some n. A prediction that does so by a wide margin has it alone.
3. A draft model that gives confidences drafts token n + 1 only if the chance that all n + 1 are accepted
   exceeds that token's price, R (D + V(n + 1) - V(n)). Where both engines take branches, it grows a tree around
   the free tokens instead, by the same prices; see `drafters/growth.py`.
4. The target verifies the n likeliest nodes, for the n that maximizes the sum of their chances minus R V(n).

A head that drafts a block in one step pays D once, whatever n is. It drafts the whole block, and rule 4 cuts that.
On TensorRT-LLM's engines, V(n) and a whole round also include the wait for a turn; see `budget.py`.
"""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..api.results import DraftSource
from .cost import CostCurve
from .tree import Tree

CONFIDENCE_BANDS = 10
Vector = NDArray[np.float64]
# Drafting stops below the first speed-up and resumes above the second. The gap keeps it from flapping.
# A draft model that has yet to catch up must beat the second too.
_STOP_SPEEDUP, _RESUME_SPEEDUP = 0.98, 1.04
# R is from a chain of fixed length. One request's trees do about this much better, so its time is worth more.
_TREE_GAIN = 0.2
# A tree holds the free tokens too, so they take a round from it only with this many tokens to spare.
_CLEAR_SURPLUS = 2.0
_GOOD_RATE = 0.9


@dataclass
class FreeOffer:
    """From a drafter that has its tokens already, such as prompt lookup."""

    source: DraftSource
    acceptance_rates: Sequence[float]  # for each token, given that those before it are accepted
    is_expected: bool = False  # The caller predicted these tokens, so long runs of them are likely to follow.


@dataclass
class PaidOffer:
    """From a drafter that must run a model: once for each token, or once for a whole block."""

    source: DraftSource
    acceptance_rate: float  # for this request
    pooled_acceptance_rate: float  # for all recent requests
    step_seconds: float  # to draft one token or one block, at the current load
    catch_up_seconds: float = 0.0  # to prefill the tokens that it has not seen, at the current load
    probe_seconds: float = 0.0  # to catch up and draft one token, with no other request running
    calibration: Sequence[float] = ()  # the acceptance rate for each band of confidence, if it gives confidences
    row_seconds: float | None = None  # for each further node in a step, if it can draft a tree
    block_tokens: int | None = None  # how many tokens one step gives, if it drafts a block
    cost: CostCurve | None = None  # from which its times were read
    round_seconds: Sequence[float] = ()  # for each length from 1, where that is not V(n) + n D


Offer = FreeOffer | PaidOffer


@dataclass(slots=True)
class TreePlan:
    """What a draft model weighs as it grows a tree. Prices are in tokens, as in `RoundPlan.prices`."""

    prices: Sequence[float]
    pass_price: float  # of one more pass of the draft model
    row_price: float  # of one more node in that pass
    acceptance_rate: float


@dataclass(slots=True)
class DraftPlan:
    """How far one drafter goes. An engine can follow it without calling back."""

    max_tokens: int  # on any one branch
    # After n tokens, drafting goes on only if the chance that all n are accepted exceeds thresholds[n - 1].
    thresholds: Sequence[float] = ()
    calibration: Sequence[float] = ()
    tree: TreePlan | None = None  # Without it, the draft is a chain.
    # The target will verify this draft alone and uncut, so the host has no need to see it first.
    is_verified_whole: bool = False

    def goes_on(self, confidences: Sequence[float]) -> bool:
        """Whether to draft another token after those with these confidences."""
        if len(confidences) >= self.max_tokens:
            return False
        chance = math.prod(self.calibration[band_of(each)] for each in confidences) if self.thresholds else 1
        return not (self.thresholds and confidences) or chance > self.thresholds[len(confidences) - 1]


@dataclass
class RoundPlan:
    """One round."""

    drafts: Mapping[DraftSource, DraftPlan] = field(default_factory=dict)  # in the order in which they propose
    max_nodes: int = 0  # that the target verifies
    max_branches: int = 1
    # prices[n] is how many tokens the request could generate in the time that it takes to verify n nodes.
    # Without prices, every node is verified.
    prices: Sequence[float] = ()
    plain_run: int = 1  # tokens to decode before the next plan, if there is nothing to verify
    model_pays: bool = True  # whether running a draft model is faster than plain decoding
    speedup: float = 1.0  # the draft model's expected speed-up over plain decoding, or 1 if it does not pay
    max_depth: int | None = None  # of any branch, if that is less than `max_nodes`
    holds_until: int = 0  # It serves for later rounds too, while the sequence is shorter than this.


def band_of(confidence: float) -> int:
    return int(confidence * CONFIDENCE_BANDS) if 0 <= confidence < 1 else CONFIDENCE_BANDS - 1


def plan_round(
    verify_seconds: Vector,
    offers: Sequence[Offer],
    load: float,
    remaining: int,
    max_branches: int = 1,
    was_drafting: bool = True,
    max_depth: int | None = None,
) -> RoundPlan:
    """`verify_seconds` is V, up to the most nodes allowed. `was_drafting` is the previous plan's `model_pays`.

    `load` requests share each step, and all are assumed to decide as this one does. At most one offer is paid.
    `max_depth` limits each branch, if a tree may have more nodes than a chain.
    """
    paid = next((offer for offer in offers if isinstance(offer, PaidOffer)), None)
    depth = len(verify_seconds) - 1 if max_depth is None else max_depth
    length, rate, pays = 0, 1 / verify_seconds[0], was_drafting
    if paid:
        best_length, best_rate, speedup = _best_chain(paid, verify_seconds[: depth + 1], load, remaining)
        if pays := speedup > (_STOP_SPEEDUP if was_drafting and not paid.catch_up_seconds else _RESUME_SPEEDUP):
            length, rate = best_length, best_rate
    prices = (rate * verify_seconds).tolist()
    plan = RoundPlan({}, len(prices) - 1, max_branches, prices, model_pays=pays, speedup=prices[0], max_depth=max_depth)

    free, best_surplus = {}, 0.0
    for offer in offers:
        if isinstance(offer, FreeOffer):
            count, surplus = best_count(accumulate(offer.acceptance_rates, operator.mul), prices)
            if count:
                free[offer.source], best_surplus = DraftPlan(count), max(best_surplus, surplus)
            if offer.is_expected and surplus > _CLEAR_SURPLUS:
                break  # Prices are for a slower round than this one, so they would let in too many of a rival's nodes.
    grows_tree = paid and length and max_branches > 1 and paid.row_seconds is not None
    if best_surplus > (_CLEAR_SURPLUS if grows_tree else 0):
        plan.drafts = free
        return plan
    if not (paid and length):
        return plan
    if grows_tree:
        rate *= 1 + _TREE_GAIN / load
        prices = (rate * verify_seconds).tolist()
        tree = TreePlan(prices, rate * paid.step_seconds, rate * (paid.row_seconds or 0), paid.acceptance_rate)
        whole = {offer.source: DraftPlan(depth) for offer in offers if offer is not paid}
        return replace(plan, drafts={**whole, paid.source: DraftPlan(depth, tree=tree)}, prices=prices)
    # Free tokens that cannot pay for a round on their own may still be worth a branch beside the model's.
    drafts = free if max_branches > 1 else {}
    if paid.block_tokens:
        return replace(plan, drafts={paid.source: DraftPlan(min(depth, paid.block_tokens)), **drafts})
    if not paid.calibration:
        plan.drafts, plan.prices = {paid.source: DraftPlan(length, is_verified_whole=not drafts), **drafts}, ()
        return plan
    # A confident draft may run past the best length, but less so under load, where it holds up other requests.
    longest = min(depth, length + round(depth / load))
    thresholds = rate * (paid.step_seconds + np.diff(verify_seconds)[1:]) / paid.acceptance_rate
    return replace(plan, drafts={paid.source: DraftPlan(longest, thresholds.tolist(), paid.calibration), **drafts})


def could_pay(verify_seconds: Vector, offer: PaidOffer, load: float, remaining: int) -> bool:
    """Whether a draft model would be used if it were very often right. Under a heavy load it would not."""
    hopeful = replace(offer, acceptance_rate=_GOOD_RATE, pooled_acceptance_rate=_GOOD_RATE)
    return _best_chain(hopeful, verify_seconds, load, remaining)[2] > _RESUME_SPEEDUP


def trial_of(verify_seconds: Vector, offer: PaidOffer, load: float, tokens: int) -> tuple[int, float]:
    """The length at which to try a draft model for so many tokens, and the seconds that this is expected to lose."""
    length, _, speedup = _best_chain(offer, verify_seconds, load, tokens)
    return length, tokens * float(verify_seconds[0]) * max(0.0, 1 / speedup - 1)


def worth_verifying(tree: Tree, plan: RoundPlan) -> Tree:
    """The part of a drafted tree that the target is given."""
    nodes = tree.likeliest(plan.max_branches, plan.max_depth)[: plan.max_nodes]
    if plan.prices:
        nodes = nodes[: best_count([tree.nodes[node].chance for node in nodes], plan.prices)[0]]
    return tree if len(nodes) == len(tree) else tree.subtree(nodes)


def _best_chain(offer: PaidOffer, verify_seconds: Vector, load: float, remaining: int) -> tuple[int, float, float]:
    """A draft model's best length, its tokens a second, and its speed-up over plain decoding."""
    # Requests draft in the same steps, so the longest draft sets the cost for all of them. The higher the
    # load, the more the pooled acceptance rate counts, and the less this request's own.
    pooled = offer.pooled_acceptance_rate
    rate, gain, chains = pooled + (offer.acceptance_rate - pooled) / load, 1.0, []
    plain, *verifying = verify_seconds.tolist()  # For so few numbers, plain Python is faster than numpy.
    for length, seconds in enumerate(verifying[: offer.block_tokens], 1):
        gain += rate**length
        seconds += (1 if offer.block_tokens else length) * offer.step_seconds
        chains.append(((offer.round_seconds[length - 1] if offer.round_seconds else seconds) / gain, length))
    per_token, best = min(chains)
    return best, 1 / per_token, plain / (per_token + offer.catch_up_seconds / remaining)


def best_count(chances: Iterable[float], prices: Sequence[float]) -> tuple[int, float]:
    """How many of these nodes to verify, and the tokens that the round then yields above its price."""
    surpluses = list(map(operator.sub, accumulate(chances, initial=1.0), prices))
    return surpluses.index(best := max(surpluses)), best
