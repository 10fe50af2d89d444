"""Keeps a user's text from becoming a control token, such as one that ends a turn or opens a tool call.

Before the chat template runs, a secret mark goes inside each control token that the user's text spells. So the only
whole ones in the prompt are the template's. If there is a mark, those are replaced by secret names, the marks are
taken out again, and the prompt is read by a copy of the tokenizer that knows its control tokens only by those names.
The prompt is still read in one piece, so all other text gets the ids that it would have had.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import tokenizers

from ..api.errors import InvalidRequest

_SLICE = 2**14


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, template_text: str = "") -> None:
        """The control tokens are the special tokens, and any other added tokens that the template writes as markup."""
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special = {each.content for each in added.values() if each.special}
        self.ids = {
            each.content: token
            for token, each in added.items()
            if each.special or (re.fullmatch(r"[<\[].+[>\]]", each.content) and each.content in template_text)
        }
        self.pattern = re.compile(_any_of(self.ids))
        # It takes only a token's first character, so that it finds tokens that overlap.
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(self.ids)]
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._longest = max(map(len, self.ids), default=0)
        self._beginnings = {text[:size] for text in self.ids for size in range(1, len(text))}
        self._firsts = re.compile(_any_of({text[0] for text in self.ids}))
        self.mark = f"{secrets.randbits(80):025}"  # Digits come unchanged through any of a template's filters.
        self._names = {text: f"\ue000{self.mark[::-1]}-{token}\ue001" for text, token in self.ids.items()}

    def starts(self, text: str) -> Iterable[int]:
        """The position of each control token that the text spells."""
        return self._find(text) if len(text) > _SLICE or self._starts.search(text) else ()

    def _find(self, text: str) -> Iterator[int]:
        for start in range(0, len(text), _SLICE):  # A search holds the GIL, and every other request waits.
            for match in self._starts.finditer(text, start, start + _SLICE + self._longest):
                if match.start() < start + _SLICE:
                    yield match.start()

    def seal(self, text: str) -> str:
        """If the text ends with the start of a control token, add the mark, so that the next text cannot finish it."""
        body = text.rstrip()
        firsts = self._firsts.finditer(body, max(0, len(body) - self._longest))
        is_open = any(body[match.start() :] in self._beginnings for match in firsts)
        return body + self.mark + text[len(body) :] if is_open else text

    def warm_up(self) -> None:
        """Copying a large tokenizer holds the GIL for up to seconds, so a server does it before it serves."""
        _ = self._renamed

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.mark not in text:
            return token_ids(self._backend, text, add_special_tokens)
        named = self.pattern.sub(lambda match: self._names[match[0]], text)
        return token_ids(self._renamed, named.replace(self.mark, ""), add_special_tokens)

    @cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        data, names = json.loads(self._backend.to_str()), self._names
        model = data["model"]
        for token in data["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        # A control token may be in the model's own vocabulary too, where ordinary text could reach it.
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): token for piece, token in model["vocab"].items()}
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        return tokenizers.Tokenizer.from_str(json.dumps(data))


class Escaper:
    """Marks the texts of one request. A mark is longer than most tokens, so the number of marks is limited."""

    def __init__(self, controls: ControlTokens, most: int) -> None:
        self._controls, self._most = controls, most
        self._spelled = 0
        self.added = 0  # how many characters the marks have added

    def escape(self, value: Any, param: str, keep: tuple[str, ...] = ()) -> Any:
        """Put the mark inside each control token that any string of this data spells, apart from those to `keep`."""
        if isinstance(value, str):
            return self._marked(value, starts, param, keep) if (starts := self._controls.starts(value)) else value
        if isinstance(value, list):
            return [self.escape(item, param, keep) for item in value]
        if isinstance(value, dict):
            return {self.escape(key, param): self.escape(item, param, keep) for key, item in value.items()}
        return value

    def seal(self, text: str) -> str:
        self.added += len(sealed := self._controls.seal(text)) - len(text)
        return sealed

    def _marked(self, text: str, starts: Iterable[int], param: str, keep: tuple[str, ...]) -> str:
        cuts = []
        for start in starts:
            self._spelled += 1
            if self._spelled > self._most:
                raise InvalidRequest(
                    f"With {param}, the request's text spells control tokens more than {self._most} times. Shorten it.",
                    param=param,
                )
            if not text.startswith(keep, start):
                cuts.append(start + 1)
        self.added += len(cuts) * len(self._controls.mark)
        return self._controls.mark.join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))


def token_ids(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch calls are the ones that release the GIL, and the fast one works out no offsets.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these. It is a trie, since a search would try thousands of alternatives in turn."""
    texts = set(texts)
    if len(texts) <= 1:
        return re.escape(texts.pop()) if texts else "(?!)"
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(texts - {""})]
    return f"(?:{'|'.join(branches)}{'|' * ('' in texts)})"


def _by_first(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each first character, with what follows it in the texts."""
    return [(first, [text[1:] for text in group]) for first, group in groupby(sorted(texts), lambda text: text[0])]
