"""From tokens to bytes and to text. Grammars match a token's bytes, and log probabilities report them."""

import codecs
import functools
import re
from collections.abc import Sequence

import tokenizers

from ..api.results import TokenLogprob
from ..api.tokens import Logprobs

_REPLACEMENT = "\ufffd"
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI's API gives this for an impossible token.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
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
        is_byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        self._known: dict[bool, dict[int, bytes]] = {False: {}, True: {}} if is_byte_level else {}

    def detokenizer(self, continues: bool, skip_special_tokens: bool) -> "Detokenizer":
        return Detokenizer(self.backend, continues, skip_special_tokens, self._known.get(skip_special_tokens))

    def token_bytes(self, tokens: Sequence[int]) -> list[bytes]:
        """The bytes that each token adds to a text. An id that only pads the model's vocabulary adds none."""
        texts = self.backend.decode_batch([[*self._anchor, token] for token in tokens], skip_special_tokens=False)
        return [self._bytes(token, text[self._anchor_length :]) for token, text in zip(tokens, texts, strict=True)]

    def described(self, logprobs: Logprobs) -> TokenLogprob:
        own, *top = [(token, *self._spelling(token), max(value, _LOWEST_LOGPROB)) for token, value in logprobs]
        return TokenLogprob(*own, [TokenLogprob(*each) for each in top])

    def unpredicted(self, token: int) -> TokenLogprob:
        """The entry for a prompt's first token, which has no log probability."""
        return TokenLogprob(token, *self._spelling(token), None)

    def _spell(self, token: int) -> tuple[str, list[int]]:
        # This runs on the event loop. The batch call would give up the GIL for each token, and wait to get it back.
        text = self.backend.decode([*self._anchor, token], skip_special_tokens=False)
        data = self._bytes(token, text[self._anchor_length :])
        return data.decode(errors="replace"), list(data)

    def _bytes(self, token: int, text: str) -> bytes:
        return _spelled_bytes(self.backend.id_to_token(token) or "", text)


def _spelled_bytes(piece: str, text: str) -> bytes:
    """A token's bytes. They come from its decoded `text`, or from its vocabulary entry if it splits a character."""
    if "\ufffd" not in text:
        return text.encode()
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else text.encode()


class Detokenizer:
    """Decodes tokens one at a time, and never splits a character. The text is the tokenizer's own decoding.

    There is one exception. With byte fallback, a stray byte makes the tokenizer also replace the complete characters
    before it in the same run of byte tokens. Those have been sent already, so here they stay.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        continues: bool = True,
        skip_special_tokens: bool = True,
        known: dict[int, bytes] | None = None,
    ) -> None:
        """SentencePiece drops the space before a text's first word. Output that `continues` a text keeps it.

        If no token's bytes depend on the token before it, they may be kept in `known` for other answers.
        """
        self._known = known
        self._backend, self._skips = backend, skip_special_tokens
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._before = self._anchor if continues else []
        self._held = b""  # the first bytes of an incomplete character
        self._is_fallback = False  # whether the last token was a byte such as <0xC3>
        self._has_stray_byte = False  # whether the current run of such tokens is invalid UTF-8

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        if self._known and (data := self._known.get(token)):
            return self._complete(self._held + data)
        decode, piece = self._backend.decode, self._backend.id_to_token(token)
        text = decode([*self._before, token], self._skips)[len(decode(self._before, False)) :]
        if piece is None or (not text and decode([token], self._skips) != decode([token], False)):
            return ""  # Decoding first drops the special tokens, and those that only pad the vocabulary.
        is_fallback = bool(_BYTE_TOKEN.fullmatch(piece)) and text != piece
        ended = self.flush(is_whole=True) if is_fallback != self._is_fallback else ""
        self._before, self._is_fallback = self._anchor if _REPLACEMENT in text else [token], is_fallback
        data = _spelled_bytes(piece, text)
        if self._known is not None:
            self._known[token] = data
        return ended + self._complete(self._held + data)

    def flush(self, is_whole: bool = False) -> str:
        """End the text. A character that was cut short is left out, unless the text `is_whole`."""
        held, self._held, self._has_stray_byte = self._held if is_whole else b"", b"", False
        return _REPLACEMENT * len(held) if self._is_fallback else held.decode(errors="replace")

    def _complete(self, data: bytes) -> str:
        if not self._has_stray_byte:
            try:
                text, used = codecs.utf_8_decode(data, "strict" if self._is_fallback else "replace", False)
            except UnicodeDecodeError:
                self._held, self._has_stray_byte = b"", True
            else:
                self._held = data[used:]
                return text
        return _REPLACEMENT * len(data)
