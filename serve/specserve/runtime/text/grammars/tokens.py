"""The vocabulary as llguidance takes it. Its own reading of tokenizer.json differs between its releases."""

from typing import Any

import numpy as np

from ...api.tokens import Mask
from ..vocabulary import Vocabulary

_CANONICAL_BYTES = 256  # Only the first of the forced tokens is used each time, so the rest need not be the usual ones.
_SEPARATOR = "\x02"  # No vocabulary joins it to what follows.
_LOOK_AHEAD = 24  # bytes


class GrammarTokens:
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, reserved: set[int], end_id: int) -> None:
        """No text can match a `reserved` token. llguidance knows one end token, which is `end_id`."""
        self.eos_token_id, self.tokens = end_id, vocabulary.token_bytes(range(size))
        self.special_token_ids = [token for token in sorted(reserved) if token < size]
        self._backend, self._reserved = vocabulary.backend, reserved
        self._by_byte = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1 and i not in reserved}
        self._single_bytes = np.array(list(self._by_byte.values()), int)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, and if possible those that the model is used to."""
        head = data[:_CANONICAL_BYTES].decode(errors="ignore")
        wanted = head.encode()
        for lead in ("", _SEPARATOR):  # SentencePiece puts a space before a text's first word.
            ids = self._backend.encode(lead + head, add_special_tokens=False).ids
            spelled = b""
            for count, token in enumerate(reversed(ids), 1):
                if token in self._reserved or token >= len(self.tokens):
                    break
                if (spelled := self.tokens[token] + spelled) == wanted:
                    return [*ids[-count:], *self._one_by_one(data[len(wanted) :])]
        return self._one_by_one(data)

    def mask(self, matcher: Any) -> Mask:
        """Without the end token."""
        if matcher.is_stopped():
            return np.zeros(len(self.tokens), np.bool_)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=len(self.tokens), bitorder="little").view(np.bool_)
        mask[self.eos_token_id] = False
        return mask

    def narrow(self, mask: Mask, matcher: Any) -> None:
        """If every token in the mask begins the same forced text, leave only the usual one.

        llguidance does this itself, except in a grammar that has turned its forcing off.
        """
        text, ahead = b"", mask
        while len(text) < _LOOK_AHEAD and not matcher.is_accepting():
            if len(allowed := self._single_bytes[ahead[self._single_bytes]]) != 1:
                break
            matcher.consume_token(int(allowed[0]))
            text, ahead = text + self.tokens[allowed[0]], self.mask(matcher)
        if not text:
            return
        matcher.rollback(len(text))
        usual = self(text)[0]
        if mask[usual] and all(text.startswith(self.tokens[token]) for token in np.flatnonzero(mask)):
            mask[:] = False
            mask[usual] = True

    def _one_by_one(self, data: bytes) -> list[int]:
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
