"""One request's position in its grammar, and the token masks for the paths that drafts try from there."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...api.errors import InvalidRequest
from ...api.tokens import Mask, matching_prefix
from .compiler import CompiledGrammar, GrammarTokens, cause
from .lark import NO_FORCING

# Every other request waits while a mask is made, unless it is prepared on a thread. These limits are in CPU time.
_SLOW_MASK_SECONDS = 0.01
_COSTLY_MASK_SECONDS = 0.05  # After such a mask, the request counts as slow to its end.
_MAX_ROUND_SECONDS = 0.5  # for all the masks between two tokens of the output

Path = tuple[int, ...]


class GrammarConstraint:
    """A token is legal only if it is in the mask, although llguidance would consume forced text in any tokens."""

    def __init__(
        self, grammar: CompiledGrammar, lark: str, param: str, tokens: GrammarTokens, end_ids: frozenset[int]
    ) -> None:
        self.lark, self.param = lark, param
        self._grammar, self._tokens, self._size, self._end_ids = grammar, tokens, len(tokens.tokens), end_ids
        self._ends, self._narrows = [token for token in end_ids if token < self._size], NO_FORCING in lark
        self._matcher = grammar.matcher()
        self._output: list[int] = []
        self._ahead: Path = ()  # the path that the matcher has consumed beyond the output
        self._masks: dict[Path, Mask] = {}  # The draft's masks serve the target too.
        self._faults: dict[Path, str] = {}
        self._seconds, self.is_slow = 0.0, False
        self._is_costly, self._shares_lexer = False, True
        self.advance(())  # A grammar that cannot even begin fails here.

    def mask(self, path: Sequence[int] = ()) -> Mask:
        path = tuple(path)
        if path and path[-1] in self._end_ids:  # Nothing follows an end token, so its row is never used.
            path = path[:-1]
        if path not in self._masks:
            self._masks[path] = self._compute(path)
        return self._masks[path]

    def prepare(self, path: Sequence[int]) -> None:
        if self._is_costly and self._shares_lexer:  # A lexer is locked while it makes a mask.
            self._shares_lexer = False
            self._replace(self._grammar.own_matcher())
        self.mask(path)

    def legal_length(self, tokens: Sequence[int]) -> int:
        for count, token in enumerate(tokens):
            if not (0 <= token < self._size and self.mask(tokens[:count])[token]):
                return count
            if token in self._end_ids:
                return count + 1
        return len(tokens)

    def forced(self, path: Sequence[int] = (), most: int = 1) -> list[int]:
        found: list[int] = []
        while len(found) < most and self._end_ids.isdisjoint(path[-1:]):
            mask = self.mask([*path, *found])
            token = int(mask.argmax())
            if token in self._end_ids or mask[token + 1 :].any():
                break
            found.append(token)
            if self.is_slow:
                break
        return found

    def advance(self, tokens: Sequence[int]) -> None:
        path, count = tuple(tokens), len(tokens)
        self.mask(path)
        if path in self._faults:
            raise self._failure(self._faults[path])
        self._move_to(path)
        self._output += path
        self._ahead, self._seconds = (), 0.0
        self._masks = {key[count:]: mask for key, mask in self._masks.items() if key[:count] == path}
        self._faults = {key[count:]: fault for key, fault in self._faults.items() if key[:count] == path}

    @property
    def is_complete(self) -> bool:
        mask = self.mask()
        return bool(mask.argmax() in self._end_ids and np.count_nonzero(mask) == np.count_nonzero(mask[self._ends]))

    def _compute(self, path: Path) -> Mask:
        started, mask = time.thread_time(), self._mask_after(path)
        if self._matcher.is_error():
            # Other requests or rejected drafts may be the cause, so only a new lexer can tell.
            self._replace(self._grammar.renewed_matcher() if self._shares_lexer else self._grammar.own_matcher())
            mask = self._mask_after(path)
        matcher, seconds = self._matcher, time.thread_time() - started
        self._is_costly |= seconds > _COSTLY_MASK_SECONDS
        self._seconds, self.is_slow = self._seconds + seconds, self._is_costly or seconds > _SLOW_MASK_SECONDS
        if self._seconds > _MAX_ROUND_SECONDS:
            raise self._failure(f"the masks of one round took more than {_MAX_ROUND_SECONDS:g} s")
        if matcher.is_accepting() and not matcher.is_error():
            mask[self._ends] = True
        elif matcher.is_error() or not mask.any():
            # Only a draft may have gone this way, so the request fails only if its output does too.
            self._faults[path] = cause(matcher.get_error()) or "no token can follow"
            mask[:] = False
            mask[self._ends] = True
        return mask

    def _replace(self, matcher: Any) -> None:
        self._matcher, self._ahead = matcher, ()
        matcher.consume_tokens(self._output)

    def _mask_after(self, path: Path) -> Mask:
        mask = self._tokens.mask(matcher := self._move_to(path))
        if self._narrows:
            self._tokens.narrow(mask, matcher)
        return mask

    def _move_to(self, path: Path) -> Any:
        shared = matching_prefix(self._ahead, path)
        if shared < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - shared)
        for token in path[shared:]:
            self._matcher.consume_token(token)
        self._ahead = path
        return self._matcher

    def _failure(self, reason: str) -> InvalidRequest:
        return InvalidRequest(
            f"{self.param} could not be followed to its end: {reason}. Simplify it.", param=self.param
        )
