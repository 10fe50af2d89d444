"""From tokens, one at a time, to text that never splits a character."""

import tokenizers
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
# Tokens that complete no character are decoded again at each step. So only the two ends of a long run of them are kept:
# its start says whether byte fallback takes the run for invalid, and its end may yet become a character.
_LONGEST_RUN, _RUN_END = 48, 12


class Detokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, continues: bool = True, skip_special_tokens: bool = True) -> None:
        """SentencePiece drops the space before a text's first word. Output that `continues` a text keeps it."""
        self._backend, self._skips = backend, skip_special_tokens
        self._restart(continues)

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        if self._held and self._is_left_out(token):
            return ""
        self._held.append(token)
        if self._settled or len(self._held) >= _LONGEST_RUN:
            return self._add_to_run()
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
        # The text of a long run, which takes the place of the first `_replaced` characters.
        self._settled: list[str] = []
        self._replaced = 0
        self._stream = DecodeStream(skip_special_tokens=self._skips)
        for token in self._anchor:
            self._stream.step(self._backend, token)

    def _is_left_out(self, token: int) -> bool:
        """Whether decoding drops the token first, as it does a special one or one that only pads the vocabulary."""
        if self._backend.id_to_token(token) is None:
            return True
        return self._skips and not self._backend.decode([token]) and bool(self._backend.decode([token], False))

    def _add_to_run(self) -> str:
        text = self._decode()[self._replaced :]
        if text and not text.endswith(_REPLACEMENT):
            text = self._decode_held()
            self._restart(continues=True)
            return text
        if len(self._held) >= _LONGEST_RUN:
            self._settled.append(text[:-1])
            del self._held[_RUN_END:-_RUN_END]
            self._replaced = len(self._decode()) - len(text[-1:])
        return ""

    def _decode_held(self) -> str:
        return "".join([*self._settled, self._decode()[self._replaced :]])

    def _decode(self) -> str:
        anchor = self._backend.decode(self._anchor)
        return str(self._backend.decode(self._anchor + self._held, self._skips)[len(anchor) :])
