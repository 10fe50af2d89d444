"""From tokens, one at a time, to text that never splits a character."""

import codecs

import tokenizers

from .vocabulary import BYTE_TOKEN, spelled_bytes

_REPLACEMENT = "\ufffd"


class Detokenizer:
    """Gives the tokenizer's own decoding, and decodes each token after only the one before it.

    There is one difference. With byte fallback, a stray byte makes the tokenizer replace the whole characters before it
    in the same run of byte tokens too. Those have been given out already, so here they stay.
    """

    def __init__(self, backend: tokenizers.Tokenizer, continues: bool = True, skip_special_tokens: bool = True) -> None:
        """SentencePiece drops the space before a text's first word. Output that `continues` a text keeps it."""
        self._backend, self._skips = backend, skip_special_tokens
        self._anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._before = self._anchor if continues else []
        self._held = b""  # the start of a character
        self._is_fallback = False  # whether the last token was a byte such as <0xC3>
        self._has_stray_byte = False  # in the current run of such tokens

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        decode, piece = self._backend.decode, self._backend.id_to_token(token)
        text = decode([*self._before, token], self._skips)[len(decode(self._before, False)) :]
        if piece is None or (not text and decode([token], self._skips) != decode([token], False)):
            return ""  # Decoding first drops the special tokens, and those that only pad the vocabulary.
        is_fallback = bool(BYTE_TOKEN.fullmatch(piece)) and text != piece
        ended = self.flush(is_whole=True) if is_fallback != self._is_fallback else ""
        self._before, self._is_fallback = self._anchor if _REPLACEMENT in text else [token], is_fallback
        return ended + self._complete(self._held + spelled_bytes(piece, text))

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
