"""Stop strings, wherever token and round boundaries fall within them."""

from collections.abc import Sequence


class StopScanner:
    """Passes text through, holding back any ending that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        """Return the text that is now safe to send. A stop string itself never is."""
        text = self._held + text
        if hits := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(hits)]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where an ending of the text begins that may yet become `stop`, or else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
