"""From the target's tokens to the draft's: an answer as the draft model reads it."""

import codecs
from collections.abc import Sequence

from ...api.tokens import matching_prefix
from .pair import Bridge
from .side import starts_character

_TAIL_TOKENS = 12  # So many of the last tokens are made again with the next text, which may merge with them.
UNSETTLED = _TAIL_TOKENS + 2  # The last token may also be split in two.


class Transcript:
    """The text so far is `context` and then `pending`.

    The target may stop where the draft would not, as between a newline and its indent. A draft that is given such a
    token concludes that the rest cannot follow. So the text from there on is left pending, and the draft chooses its
    own tokens for that. This is known as token healing.
    """

    def __init__(self, bridge: Bridge, prompt: Sequence[int]) -> None:
        self._bridge, self._draft = bridge, bridge.draft
        self.context = list(prompt)
        self.pending = b""
        self.ways: list[list[int]] = [[]]  # to spell what is pending, the likeliest first
        self._settled, self._tail = len(prompt), b""  # The tail is the text after the tokens that are settled.

    def add(self, tokens: Sequence[int]) -> None:
        """Take the target's next tokens."""
        context, pieces = self.context, self._draft.pieces
        del context[self._settled :]
        for run in self._bridge.runs(tokens):
            if isinstance(run, int):
                context += [*self._encode(self._tail), run]
            self._tail = b"" if isinstance(run, int) else self._tail + run
        made = self._encode(self._tail)
        # The start of a character, or a space, must wait for what follows if the tokenizer has no token for it alone.
        held = self._tail[codecs.utf_8_decode(self._tail, "ignore", False)[1] :]
        held = self._tail[-1:] if self._tail[-1:].isspace() else held
        held = b"" if not held or self._draft.spell(made).endswith(held) else held
        whole = self._tail.removesuffix(held)
        # A tokenizer may drop or change text. Only the tokens that spell its end exactly can be made again.
        cuts = range(max(0, len(made) - _TAIL_TOKENS), len(made) + 1)
        ends = ((cut, self._draft.spell(made[cut:])) for cut in cuts)
        cut, tail = next((cut, end) for cut, end in ends if whole.endswith(end) and starts_character(end))
        context += made[:cut]
        self._settled, self._tail, last = len(context), tail + held, made[cut:]

        ways = self.ways_to_end(last)
        kept, start = matching_prefix(ways[0], ways[-1]), 0
        for index, token in enumerate(last[:kept]):
            if tail[start:] in self._bridge.straddlers:
                kept = index
                break
            start += len(pieces[token])
        context += last[:kept]
        self.pending, self.ways = tail[start:], [way[kept:] for way in ways]

    def ways_to_end(self, tokens: list[int]) -> list[list[int]]:
        """Most tokenizers set the last of several spaces or newlines apart, but only once a word follows them."""
        piece = self._draft.pieces[tokens[-1]] if tokens else b""
        if len(piece) < 2 or not piece[-2:].isspace():
            return [tokens]
        apart = [*tokens[:-1], *self._encode(piece[:-1]), *self._encode(piece[-1:])]
        if len(apart) != len(tokens) + 1 or self._draft.spell(apart[-2:]) != piece:
            return [tokens]
        return [tokens, apart] if piece.endswith(b" ") else [apart, tokens]  # A space would have joined the word.

    def continued(self, tokens: Sequence[int]) -> list[int]:
        """The draft's tokens for what is pending and then these of the target's, which are not added."""
        made, text = [], self.pending
        for run in self._bridge.runs(tokens):
            if isinstance(run, int):
                made += [*self._encode(text), run]
            text = b"" if isinstance(run, int) else text + run
        return made + self._encode(text)

    def _encode(self, text: bytes) -> list[int]:
        return self._draft.encode(text, is_literal=True)
