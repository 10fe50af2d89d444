"""Log probabilities, in the format of each route."""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from ...runtime.api.results import TokenLogprob
from ..settings import Json

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_DRIFT = 8  # After normalization, a text may be this many characters ahead of its tokens.


def entries(tokens: Sequence[TokenLogprob]) -> list[Callable[[], Json]]:
    """The list that chat completions and the Responses API have. Each entry is made when `to_json` reaches it."""
    return [partial(_entry_with_alternatives, token) for token in tokens]


class Columns:
    """The parallel lists of one choice of /v1/completions. A token is held back until the text shows its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[tuple[TokenLogprob, str]] = deque()
        self._placed: list[tuple[TokenLogprob, int]] = []
        self._text, self._at = "", 0
        self._dropped = 0  # This many characters came before `_text`, and their tokens have been placed.

    def add(self, tokens: Sequence[TokenLogprob], text: str, ends: bool) -> None:
        """`ends` says that this is the end of the prompt, or of the answer."""
        self._waiting.extend((token, self._decoder.decode(bytes(token.bytes))) for token in tokens)
        self._text, self._dropped, self._at = self._text[self._at :] + text, self._dropped + self._at, 0
        while self._waiting:
            token, piece = self._waiting[0]
            if not (ends or self._text.startswith(piece, self._at) or len(self._text) > self._at + len(piece) + _DRIFT):
                break
            self._waiting.popleft()
            self._placed.append((token, self._dropped + self._at))
            self._at = self._end_of(piece)
        if ends:
            self._at = len(self._text)
            self._decoder.reset()

    def take(self) -> Json:
        """The tokens whose offsets have been found since the last call."""
        placed, self._placed = self._placed, []
        return {
            "tokens": [_spelling(token) for token, _ in placed],
            "token_logprobs": [None if token.logprob is None else _finite(token) for token, _ in placed],
            "top_logprobs": [None if token.logprob is None else partial(_alternatives, token) for token, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    def _end_of(self, piece: str) -> int:
        """A token that is not in the text, such as a start or an end token, takes no room."""
        for spelling in (piece, piece.removeprefix(" ")):  # SentencePiece puts a space before a text.
            if self._text.startswith(spelling, self._at):
                return self._at + len(spelling)
        found = self._text.find(piece, self._at, self._at + len(piece) + _DRIFT)
        return self._at if found < 0 else found + len(piece)


class TextTokens:
    """Picks the tokens of an answer's text from among those of its reasoning and its calls."""

    def __init__(self) -> None:
        self._tokens: list[TokenLogprob] = []
        self._rest = b""  # If the text stopped within the last token that was taken, this is that token's rest.

    def add(self, tokens: Sequence[TokenLogprob]) -> None:
        self._tokens += tokens

    def take(self, text: str, opens: bool) -> list[TokenLogprob]:
        """The tokens of the next piece of text. If it `opens` a message, earlier tokens were reasoning or a call."""
        spelled, wanted = self._rest + b"".join(bytes(token.bytes) for token in self._tokens), text.encode()
        found = spelled.rfind(wanted) if opens else spelled.find(wanted)
        start, end = (found if opens else 0, found + len(wanted)) if found >= 0 else (0, len(spelled))
        taken, at, used = [], len(self._rest), 0
        while at < end:
            token, used = self._tokens[used], used + 1
            at += len(token.bytes)
            if at > start:
                taken.append(token)
        self._tokens, self._rest = self._tokens[used:], spelled[end:at]
        return taken


def _entry_with_alternatives(token: TokenLogprob) -> Json:
    return _entry(token) | {"top_logprobs": [_entry(other) for other in token.top]}


def _entry(token: TokenLogprob) -> Json:
    return {"token": _spelling(token), "logprob": _finite(token), "bytes": token.bytes}


def _alternatives(token: TokenLogprob) -> dict[str, float]:
    """The likeliest tokens, and the chosen one. If two are spelled alike, the likelier one is kept."""
    found: dict[str, float] = {}
    for each in (*token.top, token):
        found.setdefault(_spelling(each), _finite(each))
    return found


def _finite(token: TokenLogprob) -> float:
    return token.logprob if token.logprob is not None and token.logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _spelling(token: TokenLogprob) -> str:
    """Parts of characters would all read as U+FFFD, so they are written as OpenAI writes them."""
    try:
        bytes(token.bytes).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
    return token.text
