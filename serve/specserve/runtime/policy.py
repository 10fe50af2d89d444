"""The adaptive draft policy: in each round, whether to draft, from where, and how far.

Everything is priced in tokens. At the rate that the request can sustain, the time for one more
drafted and verified token could have produced some fraction of a token; it is worth spending if the
chance that this token, and all before it, are accepted is larger than that fraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from .acceptance import Acceptance, Predictor
from .drafting import DraftModel
from .interfaces import Engine, Proposal, TokenRequest
from .lookup import LONGEST_MATCH, SuffixLookup

Vector = NDArray[np.float64]

_CONFIDENCE_BANDS = 10
_STOP_GAIN, _RESUME_GAIN = 0.98, 1.04  # apart, so that drafting does not flap
_PROBE_SHARE = 0.015  # of the time without the draft model, spent on checking that it is still useless
_LOAD_SMOOTHING = 0.25
_CONTROL_PERIOD, _DOUBTFUL_GAIN = 48, 1.5  # in rounds; a larger gain needs no checking
_POOLED_TRIALS = 30  # remembered for each running request


@dataclass
class _Predictors:
    model: Predictor = field(default_factory=lambda: Predictor([0.65]))
    confidence: Predictor = field(
        default_factory=lambda: Predictor([(n + 1) / (_CONFIDENCE_BANDS + 1) for n in range(_CONFIDENCE_BANDS)])
    )
    match: Predictor = field(default_factory=lambda: Predictor([n / (n + 3) for n in range(1, LONGEST_MATCH + 1)]))
    # How all requests' drafts have fared lately, as decaying counts.
    hits: float = 6.5
    trials: float = 10.0


class Policy:
    """What a server knows across requests: its load, and how drafts have fared."""

    def __init__(self, target: Engine, max_draft_tokens: int, prompt_lookup: bool, replicas: int = 1) -> None:
        """`replicas` is the number of processes like this one that share the engines."""
        self.target = target
        self.max_draft_tokens = max_draft_tokens
        self.prompt_lookup = prompt_lookup
        self.running = 0
        self.probe_seconds = 0.0
        self.model_pays = True
        self.predictors = {greedy: _Predictors() for greedy in (True, False)}
        self._replicas = replicas
        self._load = 1.0
        self._rounds = 0.0

    def load(self) -> float:
        """Requests that share a step of the engines. It rises at once, and ignores a small, brief dip."""
        now = 1 + (max(self.running, 1) - 1) * self._replicas
        eased = self._load + (now - self._load) * _LOAD_SMOOTHING / max(self.running, 1)
        self._load = min(max(now, eased), now * (1 + _LOAD_SMOOTHING))
        return self._load

    def is_control_round(self) -> bool:
        """Now and then all requests take one plain step, or its cost would never be measured."""
        self._rounds += 1 / max(self.running, 1)
        return int(self._rounds) in (2, 5, 8) or int(self._rounds) % _CONTROL_PERIOD == _CONTROL_PERIOD - 1


class AdaptiveDrafter:
    """One request's decisions. It assumes that the other running requests decide as it does."""

    def __init__(self, policy: Policy, request: TokenRequest, model: DraftModel | None) -> None:
        shared = policy.predictors[request.options.greedy]
        self._policy = policy
        self._shared = shared
        self._model = model
        self._lookup = SuffixLookup() if policy.prompt_lookup else None
        self._end = len(request.prompt) + request.max_tokens
        self._model_pays = policy.model_pays
        self._any = Acceptance(shared.model)
        self._by_confidence = Acceptance(shared.confidence)
        self._by_match = Acceptance(shared.match)
        # Both sources are scored on what the target produced, even if it never saw their tokens.
        self._drafted = Proposal()
        self._found: list[int] = []
        self._match_length = 0
        self._is_control = False

    async def propose(self, tokens: Sequence[int], room: int) -> Proposal:
        longest = min(room, self._policy.max_draft_tokens)
        load = self._policy.load()
        verify = self._policy.target.cost.seconds(load * np.arange(1, longest + 2))  # by draft length
        if self._lookup:
            self._found, self._match_length = self._lookup.propose(tokens, longest)
        model = self._model if longest and self._model and self._model.room(tokens) else None
        length, rate = self._plan_model(model, tokens, verify, load) if model else (0, 1 / verify[0])

        chances = [self._by_match.chance(self._match_kind(i)) for i in range(len(self._found))]
        found_length, surplus = _best_length(chances, verify, rate)
        if found_length and surplus > 0:
            return Proposal(self._found[:found_length], source="lookup")
        self._is_control = bool(length) and rate * verify[0] < _DOUBTFUL_GAIN and self._policy.is_control_round()
        if model and not self._is_control and (length or self._time_to_probe(model, tokens, verify[0], load)):
            return await self._draft(model, tokens, length, verify, rate, load)
        return Proposal()

    def plain_run(self, remaining: int) -> int:
        if self._is_control:
            return 1
        return self._policy.target.plain_run if self._model or self._lookup else remaining

    def observe(self, produced: Sequence[int]) -> None:
        confidences = self._drafted.confidences
        kept = 1 - 1 / (_POOLED_TRIALS * max(self._policy.running, 1))
        for i, hit in enumerate(_outcomes(self._drafted.tokens, produced)):
            self._any.observe(hit)
            self._shared.hits = self._shared.hits * kept + hit
            self._shared.trials = self._shared.trials * kept + 1
            if confidences:
                self._by_confidence.observe(hit, _band(confidences[i]))
        for i, hit in enumerate(_outcomes(self._found, produced)):
            self._by_match.observe(hit, self._match_kind(i))
        self._drafted, self._found = Proposal(), []

    def close(self) -> None:
        for acceptance in (self._any, self._by_confidence, self._by_match):
            acceptance.close()

    def _plan_model(self, model: DraftModel, tokens: Sequence[int], verify: Vector, load: float) -> tuple[int, float]:
        """The best draft length for the model, 0 if none pays, and the tokens a second it gives."""
        lengths = np.arange(len(verify))
        # Requests draft in the same steps, so the longest draft sets the cost for all. The more there
        # are, the more the common rate decides and the less this request's own.
        pooled = self._shared.hits / self._shared.trials
        gains = np.cumsum((pooled + (self._any.chance() - pooled) / load) ** lengths)
        seconds = verify + lengths * model.engine.cost.seconds(load)
        # Reading what the draft has missed is paid once, and earned back over the tokens still to come.
        per_token = seconds / gains + self._catch_up(model, tokens, load) / (self._end - len(tokens))
        best = 1 + int(per_token[1:].argmin())
        self._model_pays = verify[0] / per_token[best] > (_STOP_GAIN if self._model_pays else _RESUME_GAIN)
        self._policy.model_pays = self._model_pays
        return (best, gains[best] / seconds[best]) if self._model_pays else (0, 1 / verify[0])

    def _catch_up(self, model: DraftModel, tokens: Sequence[int], load: float) -> float:
        unread = model.unread(tokens)
        if unread <= self._policy.max_draft_tokens + 1:
            return 0.0
        one, all_unread = model.engine.cost.seconds([load, load * unread])
        return float(all_unread - one)

    def _time_to_probe(self, model: DraftModel, tokens: Sequence[int], step: float, load: float) -> bool:
        policy = self._policy
        policy.probe_seconds += _PROBE_SHARE * step * policy.target.plain_run / load
        price = float(model.engine.cost.seconds(model.unread(tokens)))
        if policy.probe_seconds < price:
            return False
        policy.probe_seconds = 0.0
        return True

    async def _draft(
        self, model: DraftModel, tokens: Sequence[int], length: int, verify: Vector, rate: float, load: float
    ) -> Proposal:
        prices = rate * (model.engine.cost.seconds(load) + np.diff(verify))  # of each further token
        chances: list[float] = []

        def keep_drafting(token: int, confidence: float) -> bool:
            chances.append(self._by_confidence.chance(_band(confidence)))
            more = len(chances) < len(prices)
            return more and bool(np.prod(chances) * self._any.chance() > prices[len(chances)])

        # With confidences the draft decides as it goes. A probe, of length 0, drafts one token.
        free_to_go_on = length and model.engine.gives_confidences
        count = min(len(prices), length + round(len(prices) / load)) if free_to_go_on else max(length, 1)
        self._drafted = await model.propose(tokens, count, keep_drafting)
        drafted = self._drafted.tokens
        if chances:
            length = _best_length(chances[: len(drafted)], verify, rate)[0]
        return replace(self._drafted, tokens=drafted[:length])

    def _match_kind(self, offset: int) -> int:
        return min(self._match_length + offset, LONGEST_MATCH) - 1


def _best_length(chances: Sequence[float], verify: Vector, rate: float) -> tuple[int, float]:
    """How many tokens in hand are worth verifying, and the tokens which that gains over `rate`."""
    gains = np.cumsum(np.cumprod([1.0, *chances]))
    surplus = gains - rate * verify[: len(gains)]
    best = int(surplus.argmax())
    return best, float(surplus[best])


def _outcomes(guessed: Sequence[int], produced: Sequence[int]) -> list[bool]:
    """Whether each guess was right, up to the first wrong one: later ones were never put to the test."""
    hits = [guess == token for guess, token in zip(guessed, produced, strict=False)]
    return hits if all(hits) else hits[: hits.index(False) + 1]


def _band(confidence: float) -> int:
    return int(confidence * _CONFIDENCE_BANDS) if 0 <= confidence < 1 else _CONFIDENCE_BANDS - 1
