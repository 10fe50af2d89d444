"""How many tokens to ask for in one plain call, when its later tokens may have to be thrown away."""


class Pace:
    """The length depends on the request's own history and never on the clock, so that a seeded request repeats."""

    def __init__(self, longest: int) -> None:
        self.length = 1  # A single token is never wasted, since its call can have the right bias and mask.
        self._longest = longest
        self._singles = 0  # how many single tokens to ask for before a longer run is tried again
        self._patience = 1  # how many single tokens follow a run that failed at once

    def observe(self, asked: int, sound: int) -> None:
        """Of the `asked` tokens of a call, the first `sound` could be kept."""
        if self._singles:
            self._singles -= 1
            self.length = 1 if self._singles else 2
        elif sound == asked:
            self.length = min(max(self.length, 2 * asked), self._longest)
            if asked > 1:
                self._patience = max(self._patience // 2, 1)
        elif sound > 1:
            self.length = sound
        else:
            self._patience = min(2 * self._patience, self._longest)
            self.length, self._singles = 1, self._patience
