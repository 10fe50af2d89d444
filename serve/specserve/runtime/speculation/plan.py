"""What goes into the policy and what comes out of it. All of it is plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..api.results import DraftSource

CONFIDENCE_BANDS = 10


@dataclass
class FreeOffer:
    """From a drafter that has its tokens already, such as prompt lookup."""

    source: DraftSource
    acceptance_rates: Sequence[float]  # for each token, given that those before it are accepted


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


Offer = FreeOffer | PaidOffer


@dataclass(frozen=True)
class TreePlan:
    """What a draft model weighs as it grows a tree. Prices are in tokens, as in `Plan.prices`."""

    prices: Sequence[float]
    pass_price: float  # of one more pass of the draft model
    row_price: float  # of one more node in that pass
    acceptance_rate: float


@dataclass(frozen=True)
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
class Plan:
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
