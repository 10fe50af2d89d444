"""From tokens, one at a time, to text that never splits a character."""

import tokenizers
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"


class Detokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, continues: bool = True, skip_special_tokens: bool = True) -> None:
        """SentencePiece drops the space before a text's first word. Output that `continues` a text keeps it."""
        self._backend, self._skips = backend, skip_special_tokens
        self._restart(continues)

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        self._held.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # tokenizers raises no narrower type
            # With byte fallback, a stray byte turns the characters before it into U+FFFD too,
            # and the stream refuses to take back what it has already given out.
            text = self._decode_held()
            self._restart(continues=True)
        if text is None:
            return ""
        self._held.clear()
        return str(text)

    def flush(self, is_whole: bool = False) -> str:
        """Return what is held back at the end, without a character that was cut short, unless the text `is_whole`."""
        return self._decode_held().rstrip("" if is_whole else _REPLACEMENT)

    def _restart(self, continues: bool) -> None:
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids if continues else []
        self._held: list[int] = []
        self._stream = DecodeStream(skip_special_tokens=self._skips)
        for token in self._anchor:
            self._stream.step(self._backend, token)

    def _decode_held(self) -> str:
        anchor = self._backend.decode(self._anchor)
        return str(self._backend.decode(self._anchor + self._held, self._skips)[len(anchor) :])
