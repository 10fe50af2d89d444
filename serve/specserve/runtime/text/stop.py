"""Stop strings, wherever token and round boundaries fall within them."""

from collections.abc import Sequence


class StopScanner:
    """Passes text through, holding back any ending that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""
        self._starts = [0] * len(stops)  # In the held text, each stop string can begin no earlier than this.

    def add(self, text: str) -> str:
        """Return the text that is now safe to send. A stop string itself never is."""
        if not self._stops:
            return text
        text = self._held + text
        places = list(zip(self._stops, self._starts, strict=True))
        if hits := [index for stop, start in places if (index := text.find(stop, start)) >= 0]:
            self.stopped = True
            self.flush()
            return text[: min(hits)]
        starts = [start_of_partial(text, stop, start) for stop, start in places]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


def start_of_partial(text: str, stop: str, earliest: int = 0) -> int:
    """Where an ending of the text begins that may yet become `stop`, or else the text's length."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
