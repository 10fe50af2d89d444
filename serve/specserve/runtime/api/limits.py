"""The limits on a whole request, and a way to measure JSON without parsing it. Each option has its own limits too.

Parsing holds the GIL from start to end, so a thread does not keep it from stalling an event loop. Its time and memory
follow the number of values, and above all of lists and objects, far more than the number of bytes.
"""

from dataclasses import dataclass

MAX_TEXT_BYTES = 16 * 2**20
MAX_CHOICES = 32  # the number of prompts times num_choices
MAX_PROMPT_LOGPROBS = 2**18  # This counts all of a request's choices, and the alternatives of each token.
MAX_TOOLS = 512

_PIECE_BYTES = 2**18  # A piece of this size stays in the processor's cache.


@dataclass(frozen=True)
class JsonLimit:
    values: int  # An object's keys count too.
    strings: int
    containers: int  # lists and objects

    def excess(self, data: bytes) -> str | None:
        """Say which limit the UTF-8 JSON exceeds, as in "more than 8 strings", or return None."""
        quotes = count_marks(data, b'"')
        if quotes <= 2 * self.strings and not self._excess_of_marks(data):
            return None  # It is within the limit even with the punctuation in its strings counted.
        pieces = without_escaped_quotes(data).split(b'"', 2 * self.strings + 1)
        if len(pieces) > 2 * self.strings + 1:
            return f"more than {self.strings} strings"
        return self._excess_of_marks(b'"'.join(pieces[::2]))

    def _excess_of_marks(self, data: bytes) -> str | None:
        containers = count_marks(data, b"[{")
        if containers > self.containers:
            return f"more than {self.containers} lists and objects"
        # Every value but the first follows one of these marks. An empty list or object counts twice.
        if 1 + containers + count_marks(data, b",:") > self.values:
            return f"more than {self.values} values"
        return None


def count_marks(data: bytes, marks: bytes) -> int:
    """Count the bytes that are one of `marks`. On megabytes, this is several times as fast as `bytes.count`."""
    import numpy as np

    view = np.frombuffer(data, np.uint8)
    pieces = (view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES))
    return sum(int(np.count_nonzero(piece == mark)) for piece in pieces for mark in marks)


def without_escaped_quotes(data: bytes) -> bytes:
    """Remove the escaped quotes, so that every remaining quote opens or closes a string."""
    if b"\\" not in data:  # Looking for one byte is far quicker than looking for two.
        return data
    return data.replace(b"\\\\", b"").replace(b'\\"', b"")


# This fits the longest chat, with a tool call or a few parts in each of its messages.
MESSAGES_LIMIT = JsonLimit(values=2**18, strings=2**18, containers=2**16)
