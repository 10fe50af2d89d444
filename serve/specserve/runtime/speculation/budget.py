"""What a round costs on TensorRT-LLM's engines, where requests take turns. The draft policy and `tune` both ask here.

Its scheduler charges a call's first step for the whole sequence, even if that is cached, and each later step for one
token. A verification is a call of one step, so long sequences are verified a few at a time, while any number of them
decode plainly together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..api.options import Options

# Estimates of what a call adds to its steps. Its first step is a context pass, which never uses a CUDA graph.
CONTEXT_SECONDS, HOST_SECONDS = 1.3e-3, 1.25e-3
_SCATTERED_GROUPS = 3  # On a shared GPU the drafts drift apart, into about this many groups in a simulation.


class Turns(NamedTuple):
    group: float  # the requests that share a step
    steps: float  # that it takes for every request to have one


@dataclass(frozen=True)
class StepBudget:
    """How one engine is scheduled."""

    tokens: int  # that its scheduler lets into one step
    gpus: frozenset[int]
    context_seconds: float = CONTEXT_SECONDS
    host_seconds: float = HOST_SECONDS  # for each call; the GPU can work for others meanwhile
    # Whether plain decoding with these options takes a call for each token, and so is charged as verifying is.
    decodes_singly: Callable[[Options], bool] = lambda _: False

    def fitting(self, length: float) -> int:
        """How many calls of this length, with their drafts, can start in one step."""
        return max(1, int(self.tokens / length))

    def turns(self, requests: float, length: float) -> Turns:
        """A call that just misses a step waits for the next, so even requests that would all fit form two groups."""
        steps = max(min(requests, 2), requests / self.fitting(length))
        return Turns(requests / steps, steps)


class Drafting(NamedTuple):
    budget: StepBudget
    step_seconds: float  # for one of the target's groups
    steps: int


def round_seconds(
    target: StepBudget, requests: float, length: float, step_seconds: float, draft: Drafting | None = None
) -> float:
    """The time in which every request takes a round. `step_seconds` is the target's, for the rows of one group.

    A GPU runs one engine at a time, so where the two share one, each group's draft holds up all the others. On GPUs of
    its own, the draft works while the target verifies other groups.
    """
    turns, verifying = target.turns(requests, length).steps, target.context_seconds + step_seconds
    alone, busy = target.host_seconds + verifying, turns * verifying
    if draft:
        first = draft.budget.context_seconds + draft.step_seconds
        drafting = first + (draft.steps - 1) * draft.step_seconds
        starting = draft.budget.turns(requests, length).steps * first
        alone += draft.budget.host_seconds + drafting
        if target.gpus.isdisjoint(draft.budget.gpus):
            busy = max(busy, starting)
        else:
            busy += max(max(turns, min(requests, _SCATTERED_GROUPS)) * drafting, starting)
    return max(alone, busy)
