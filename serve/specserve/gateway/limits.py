"""The gateway's limits, on each caller and on all callers together."""

from dataclasses import dataclass

from ..runtime.api.limits import MESSAGES_LIMIT, JsonLimit
from ..runtime.api.options import MAX_INPUT_IDS

MAX_BODY_BYTES = 16 * 2**20
MIN_BODY_BYTES_PER_SECOND = 2**14
MAX_HEADER_BYTES = 2**16

# One half is for the messages, and the other for tools, a schema and the rest.
BODY_LIMIT = JsonLimit(2 * MESSAGES_LIMIT.values, 2 * MESSAGES_LIMIT.strings, 2 * MESSAGES_LIMIT.containers)
# This one is for the routes that take token ids, which take neither messages nor tools.
TOKENS_BODY_LIMIT = JsonLimit(values=MAX_INPUT_IDS + 2**16, strings=2**16, containers=BODY_LIMIT.containers)
MAX_FLOATS = 2**15  # Writing a float as JSON takes up to thirty times as long as writing a whole number.
MAX_NUMBER_LENGTH = 100  # in characters
MAX_REPEATED_BYTES = 2**22  # of the metadata, text, tool_choice and tools that /v1/responses repeats


@dataclass(frozen=True)
class Limits:
    """The limits that have flags. None of them counts the time that the model takes."""

    body_memory_bytes: int = 256 * 2**20  # for the bodies of all requests, until each has been answered
    connections: int = 2048
    header_seconds: float = 10  # from the connection's start, or from the first byte of a later request
    body_seconds: float = 20  # by which a body may fall behind MIN_BODY_BYTES_PER_SECOND
    idle_seconds: float = 75  # This is longer than clients keep an idle connection, so they close it first.
    send_seconds: float = 60  # for which a caller may leave its answer unread


DEFAULT_LIMITS = Limits()
