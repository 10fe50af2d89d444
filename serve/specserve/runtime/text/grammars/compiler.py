"""Compiles grammars with llguidance, for one vocabulary."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...api.errors import ServerError
from ...api.tokens import Mask
from ..vocabulary import Vocabulary

_CANONICAL_BYTES = 256  # Only the first forced token is used each time, so later bytes need no real tokenizing.
_SEPARATOR = "\x02"  # No vocabulary joins it to what follows.
_LOOK_AHEAD = 24  # bytes
MAX_TRIAL_SECONDS = 0.75  # Then even the refusal of a slow grammar comes within a second.
_MAX_TRIAL_BYTES = 2**29
# This bounds the work of one mask, which is done between two passes. llguidance's other limits keep their defaults.
_LIMITS: dict[str, Any] = {"max_lexer_states": 50_000}
TOO_COSTLY = "is too costly"
_REFUSED_ATTRIBUTES = {
    "stop": "cannot be rolled back after a draft. Use [lazy]",
    "max_tokens": "cannot be rolled back after a draft. Bound the length in a regular expression",
    "temperature": "applies to the whole answer here. Set it in the request",
}
# As one pattern, these two would read the rest of a line again for each bracket that is opened in it.
_ATTRIBUTES = re.compile(r"(?m)(?:^|%lark\s*\{)[ \t]*[\w?!-]+[ \t]*\[([^\]\n]*)")
_REFUSED = re.compile(rf"\b({'|'.join(_REFUSED_ATTRIBUTES)})[ \t]*=")


class GrammarTokens:
    """The vocabulary as llguidance takes it. Its own reading of tokenizer.json differs between its releases."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, reserved: set[int], end_id: int) -> None:
        """No text can match a `reserved` token. llguidance knows one end token, which is `end_id`."""
        self.eos_token_id, self.tokens = end_id, vocabulary.token_bytes(range(size))
        self.special_token_ids = [token for token in sorted(reserved) if token < size]
        self._backend, self._reserved = vocabulary.backend, reserved
        self._by_byte = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1 and i not in reserved}
        self._single_bytes = np.array(list(self._by_byte.values()), int)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes. Where possible, they are the ones that the tokenizer would choose."""
        head = data[:_CANONICAL_BYTES].decode(errors="ignore")
        wanted = head.encode()
        for prefix in ("", _SEPARATOR):  # SentencePiece puts a space before a text's first word.
            ids = self._backend.encode(prefix + head, add_special_tokens=False).ids
            spelled = b""
            for count, token in enumerate(reversed(ids), 1):
                if token in self._reserved or token >= len(self.tokens):
                    break
                if (spelled := self.tokens[token] + spelled) == wanted:
                    return [*ids[-count:], *self._one_by_one(data[len(wanted) :])]
        return self._one_by_one(data)

    def mask(self, matcher: Any) -> Mask:
        """The tokens that the matcher allows next, apart from the end token."""
        if matcher.is_stopped():
            return np.zeros(len(self.tokens), np.bool_)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=len(self.tokens), bitorder="little").view(np.bool_)
        mask[self.eos_token_id] = False
        return mask

    def narrow(self, mask: Mask, matcher: Any) -> None:
        """If every token in the mask begins the same forced text, keep only the tokenizer's own choice.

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


class _Trial:
    """Compiles each new grammar in a child process first, to find those that the server must not compile.

    llguidance's own limits do not cover all of compiling. A long chain of references overflows its stack, which would
    end the server, and some short schemas take minutes. A child can be lost to either, and replaced. It ends by itself
    when the server does, since its input closes. Only one thread may use this object.
    """

    def __init__(self, size: int, controls: Iterable[str], limits: Mapping[str, int]) -> None:
        self._settings = {"size": size, "controls": list(controls), "limits": limits}
        self._settings |= {"seconds": MAX_TRIAL_SECONDS, "bytes": _MAX_TRIAL_BYTES, "path": list(map(str, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None

    def fault(self, grammar: str) -> str | None:
        """Return a clause that says why the server must not compile this grammar, or None."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        if self._ask(grammar):
            return None
        if self.close() == -signal.SIGPROF:
            return f"compiling it takes more than {MAX_TRIAL_SECONDS:g} s"
        return "its rules or references are nested too deeply, or it needs too much memory"

    def close(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(OSError):
            process.communicate()
        return process.wait()

    def _start(self) -> None:
        self.close()
        command = [_python(), "-I", "-S", str(Path(__file__).with_name("trial_process.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not self._ask(self._settings):
            raise ServerError(f"The process that checks grammars did not start (exit status {self.close()}).")

    def _ask(self, message: object) -> bool:
        assert self._process and self._process.stdin and self._process.stdout  # noqa: PT018
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        return bool(self._process.stdout.readline())


def _python() -> str:
    """Inside Triton, `sys.executable` is only a guess, and may be of another version."""
    own = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return str(own) if own.is_file() else sys.executable


class BadGrammar(Exception):
    """Its message is the rest of a sentence about the grammar."""


class CompiledGrammar:
    """Copies of a matcher share one lexer, whose number of states is limited. At that limit, all of them fail."""

    def __init__(self, build: Callable[[], Any], newline: list[int]) -> None:
        self._build, self._start = build, build()
        if not self._start.is_error():
            self._start.compute_bitmask()
        if self._start.is_error():
            raise BadGrammar(f"cannot be used: {cause(self._start.get_error())}. Mend it, or leave that part out.")
        self.may_begin_with_newline = bool(self.matcher().validate_tokens(newline))

    def matcher(self) -> Any:
        """A matcher at the grammar's start."""
        return self._start.deep_copy()

    def accepts(self, tokens: list[int]) -> bool:
        matcher = self.own_matcher()
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    def own_matcher(self) -> Any:
        """A matcher with a lexer that no other request shares."""
        return self._build()

    def renewed_matcher(self) -> Any:
        """A matcher with a new lexer, which later requests will share."""
        self._start = self._build()
        return self.matcher()


class Compiler:
    """Only one thread may use this object."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, reserved: Mapping[str, int], end_ids: Collection[int]
    ) -> None:
        """No text can match a `reserved` token or an end token."""
        self.tokens = GrammarTokens(vocabulary, size, {*reserved.values(), *end_ids}, min(end_ids, default=0))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.tokens))
        self._trial = _Trial(size, reserved, _LIMITS)

    def compile(self, lark: str) -> CompiledGrammar:
        grammar = LLMatcher.grammar_from_lark(lark)
        if fault := self._trial.fault(grammar):
            raise BadGrammar(f"{TOO_COSTLY}: {fault}. Simplify it.")
        build = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=LLParserLimits(**_LIMITS))
        compiled = CompiledGrammar(build, self.tokens(b"\n"))
        for attributes in _ATTRIBUTES.finditer(lark):
            if found := _REFUSED.search(attributes[1]):
                raise BadGrammar(f"uses {found[1]}=, which {_REFUSED_ATTRIBUTES[found[1]]}.")
        return compiled

    def close(self) -> None:
        self._trial.close()


def cause(error: str) -> str:
    """Shorten llguidance's message, which goes on to quote the grammar and its own state."""
    first = error.partition("\n")[0].replace("failed to compile JSON schema: ", "")
    first = first.replace("NoExtensionBias", "no token can follow")
    return first.rstrip(".")[:300] + (f" ({found[1]})" if (found := re.search("\nerror: (.{1,300})", error)) else "")
