"""From traces and costs to predicted speed-ups, and a verdict. The result is plain data, as `--json` prints it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .costs import LOADS, Costs
from .replay import Replay

Figures = dict[str, Any]

WORTHWHILE = 1.1  # a smaller gain is not worth a second model
_GAIN_ENDS = 1.02
_NEARLY_BEST = 0.9


class Workload:
    """At one draft length, for each prompt: the tokens made, and the rounds by how many tokens they drafted."""

    def __init__(self, tokens: Sequence[float], rounds: Sequence[Any]) -> None:
        self.tokens, self.rounds = np.array(tokens), np.array(rounds)

    @classmethod
    def replayed(cls, replays: Sequence[Replay]) -> "Workload":
        most = max(count for replay in replays for count in replay.drafted)
        rounds = [np.bincount(replay.drafted, minlength=most + 1) for replay in replays]
        return cls([replay.tokens for replay in replays], rounds)

    @classmethod
    def assumed(cls, acceptance: float, length: int) -> "Workload":
        """The closed form of Leviathan et al. 2023: every drafted token has the same chance."""
        return cls([sum(acceptance**position for position in range(length + 1))], [np.eye(length + 1)[length]])

    def speedup(self, costs: Costs, requests: int = 1, picks: Any = slice(None)) -> NDArray[np.float64]:
        """`picks` chooses prompts, for a bootstrap."""
        seconds = self.rounds @ [costs.round(drafted, requests) for drafted in range(self.rounds.shape[1])]
        return np.asarray(self.tokens[picks].sum(-1) * costs.round(0, requests) / seconds[picks].sum(-1))


def acceptance_of(chances: Iterable[tuple[Sequence[int], Sequence[int]]]) -> float | None:
    """The share of proposals whose first token is right, given each one's length and its right tokens, by answer."""
    hits = [right > 0 for lengths, rights in chances for length, right in zip(lengths, rights, strict=True) if length]
    return sum(hits) / len(hits) if hits else None


def predict(workloads: dict[int, Workload], costs: Sequence[Costs], knows_load: bool) -> Figures:
    """`costs` holds the likeliest first, and then others that are plausible."""
    lengths = [_at_length(length, workload, costs) for length, workload in workloads.items()]
    best = max(lengths, key=lambda row: row["speedup"])
    by_load = {
        load: max(float(workload.speedup(costs[0], load)) for workload in workloads.values())
        for load in (LOADS if knows_load else ())
    }
    return {
        "target_ms": 1000 * costs[0].target(),
        "draft_ms": 1000 * costs[0].draft(1, costs[0].block_tokens or 1) if costs[0].draft else 0.0,
        "block_tokens": costs[0].block_tokens,
        "lengths": lengths,
        "trees": None,
        "best_length": best["length"],
        "speedup": best["speedup"],
        "speedup_range": best["speedup_range"],
        "pays": best["speedup"] >= WORTHWHILE and round(best["speedup_range"][0], 6) >= 1,
        "loads": [{"requests": load, "speedup": speedup} for load, speedup in by_load.items()],
        "gain_ends_at": next((load for load, speedup in by_load.items() if speedup < _GAIN_ENDS), None),
    }


def _at_length(length: int, workload: Workload, costs: Sequence[Costs]) -> Figures:
    picks = _resamples(len(workload.tokens))
    resampled = np.concatenate([workload.speedup(variant, picks=picks) for variant in costs])
    return {
        "length": length,
        "tokens_per_round": float(workload.tokens.sum() / workload.rounds.sum()),
        "speedup": float(workload.speedup(costs[0])),
        "speedup_range": np.percentile(resampled, [2.5, 97.5]).tolist(),
    }


def with_trees(draft: Figures, replays: Sequence[Replay], costs: Sequence[Costs], without_draft: float) -> Figures:
    """Add the figures for trees. They include prompt lookup's gain, so the draft pays only if it adds to that."""
    tokens, picks = np.array([replay.tokens for replay in replays]), _resamples(len(replays))
    times = [(tokens * variant.target(), np.array([each.seconds(variant) for each in replays])) for variant in costs]
    speedup = float(times[0][0].sum() / times[0][1].sum())
    low, high = np.percentile([plain[picks].sum(-1) / ours[picks].sum(-1) for plain, ours in times], [2.5, 97.5])
    nodes = [count for replay in replays for count in replay.drafted]
    trees = {
        "speedup": speedup,
        "speedup_range": [float(low), float(high)],
        "tokens_per_round": float(tokens.sum() / len(nodes)),
        "nodes_per_round": sum(nodes) / len(nodes),
    }
    pays = speedup >= WORTHWHILE * max(1, without_draft) and bool(low >= 1)
    return draft | {"trees": trees, "pays": draft["pays"] or pays}


def best_speedup(candidate: Figures) -> float:
    return float(max(candidate["speedup"], candidate["trees"]["speedup"] if candidate.get("trees") else 0))


def _resamples(prompts: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(0, prompts, (1000, prompts))


def verdict(drafts: Sequence[Figures], lookup: Figures | None, adapts: bool) -> Figures:
    """`adapts` is whether the backend chooses a length in each round, so that max_draft_tokens is only a cap."""
    paying = [draft for draft in drafts if draft["pays"]]
    lookup_pays = bool(lookup and lookup["pays"])
    chosen = max(paying, key=best_speedup, default=lookup if lookup_pays else None)
    most = None
    if chosen and chosen.get("trees"):  # They were replayed with the longest length as the limit of a branch.
        most = max(row["length"] for row in chosen["lengths"])
    elif chosen:
        floor = chosen["speedup"] * (_NEARLY_BEST if adapts else 1)
        most = max(row["length"] for row in chosen["lengths"] if row["speedup"] >= floor)
        most = min(most, chosen.get("block_tokens") or most)
    return {
        "pays": bool(paying) if drafts else lookup_pays,
        "best_draft": chosen["name"] if chosen and paying else None,
        "max_draft_tokens": most,
        "lookup_pays": lookup_pays if lookup else None,
    }
