"""The bytes that each token adds to a text. Grammars match them, and log probabilities report them."""

import functools
import re
from collections.abc import Sequence

import tokenizers

from ..api.results import TokenLogprob
from ..api.tokens import Logprobs

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI's API gives this for an impossible token.
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self._anchor = backend.encode("a", add_special_tokens=False).ids  # After a word, a token keeps its space.
        self._anchor_length = len(backend.decode(self._anchor))
        self._spelling = functools.cache(self._spell)

    def token_bytes(self, tokens: Sequence[int]) -> list[bytes]:
        """An id that only pads the model's vocabulary has none."""
        texts = self.backend.decode_batch([[*self._anchor, token] for token in tokens], skip_special_tokens=False)
        return [self._bytes(token, text[self._anchor_length :]) for token, text in zip(tokens, texts, strict=True)]

    def described(self, logprobs: Logprobs) -> TokenLogprob:
        own, *top = [(token, *self._spelling(token), max(value, _LOWEST_LOGPROB)) for token, value in logprobs]
        return TokenLogprob(*own, [TokenLogprob(*each) for each in top])

    def unpredicted(self, token: int) -> TokenLogprob:
        """A prompt's first token."""
        return TokenLogprob(token, *self._spelling(token), None)

    def _spell(self, token: int) -> tuple[str, list[int]]:
        # This runs on the event loop. The batch call would give up the GIL for each token, and wait to get it back.
        text = self.backend.decode([*self._anchor, token], skip_special_tokens=False)
        data = self._bytes(token, text[self._anchor_length :])
        return data.decode(errors="replace"), list(data)

    def _bytes(self, token: int, text: str) -> bytes:
        return spelled_bytes(self.backend.id_to_token(token) or "", text)


def spelled_bytes(piece: str, text: str) -> bytes:
    """The bytes of a token, given its entry in the vocabulary and its decoding, which cannot show half a character."""
    if "\ufffd" not in text:
        return text.encode()
    if byte := BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else text.encode()
