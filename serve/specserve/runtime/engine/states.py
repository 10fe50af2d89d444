"""The index of a recurrent model's saved states. A sequence can resume from the prefix cache only where one was saved.

A state takes as much memory as thousands of tokens of KV cache, so a request saves few:

1. Where its prompt leaves what the prefix cache knows, which is likely the end of a shared system prompt.
2. Just before its prompt ends. Many templates write a past turn otherwise than they opened it, or drop its reasoning.
3. Where it ends or is preempted.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ..api.tokens import matching_prefix

LEAST_GAIN = 32  # A state is saved only if that spares a later request so many tokens.
PROMPT_MARGIN = 16  # tokens, which is more than a template takes to open a turn


class SavedState(NamedTuple):
    place: int
    length: int


class SavedStates:
    def __init__(self, places: int) -> None:
        self._places = places
        self._held: OrderedDict[int, tuple[str, list[int]]] = OrderedDict()  # by place, from the least recently used

    def find(self, scope: str, tokens: Sequence[int], most: int) -> SavedState:
        """The state that has absorbed the longest start of `tokens`, up to `most`. Without one, the length is 0."""
        best = SavedState(-1, 0)
        for place, (other, absorbed) in self._held.items():
            length = len(absorbed)
            if other == scope and best.length < length <= most and matching_prefix(absorbed, tokens) == length:
                best = SavedState(place, length)
        if best.length:
            self._held.move_to_end(best.place)
        return best

    def add(self, scope: str, tokens: list[int]) -> int | None:
        """The place for the state after these tokens, or None if it is not worth saving."""
        if len(tokens) - self.find(scope, tokens, len(tokens)).length < LEAST_GAIN:
            return None
        place = len(self._held) if len(self._held) < self._places else self._held.popitem(last=False)[0]
        self._held[place] = scope, tokens
        return place
