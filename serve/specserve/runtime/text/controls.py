"""Keeps a user's text from becoming a control token, such as one that ends a turn or opens a tool call.

Before the chat template runs, a secret mark goes inside each control token that the user's text spells. So the only
whole ones in the prompt are the template's. If there is a mark, those are replaced by secret names, the marks are
taken out again, and the prompt is read by a copy of the tokenizer that knows its control tokens only by those names.
The prompt is still read in one piece, so all other text gets the ids that it would have had.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import tokenizers

_SLICE = 2**14


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, template_text: str = "") -> None:
        """They are the special tokens, and the other added tokens that the template writes as markup."""
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special = {each.content for each in added.values() if each.special}
        self.ids = {
            each.content: token
            for token, each in added.items()
            if each.special or (re.fullmatch(r"[<\[].+[>\]]", each.content) and each.content in template_text)
        }
        self.pattern = re.compile(_any_of(self.ids))
        self._starts = re.compile(f"(?={self.pattern.pattern})")
        self._longest = max(map(len, self.ids), default=0)
        self._beginnings = {text[:size] for text in self.ids for size in range(1, len(text))}
        self.mark = f"{secrets.randbits(80):025}"  # Digits come unchanged through any of a template's filters.
        self._names = {text: f"\ue000{self.mark[::-1]}-{token}\ue001" for text, token in self.ids.items()}

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Put the mark inside each control token that any string of this data spells, apart from those to `keep`."""
        if isinstance(value, list):
            return [self.escape(item, keep) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, keep) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        # A slice at a time, since a search holds the GIL and every other request waits.
        cuts = [
            match.start() + 1
            for start in range(0, len(value), _SLICE)
            for match in self._starts.finditer(value, start, start + _SLICE + self._longest)
            if match.start() < start + _SLICE and not value.startswith(tuple(keep), match.start())
        ]
        return self.mark.join(value[a:b] for a, b in pairwise([0, *cuts, len(value)]))

    def seal(self, text: str) -> str:
        """Put the mark after an ending that the next text could complete to a control token."""
        body = text.rstrip()
        is_open = any(body[-size:] in self._beginnings for size in range(1, self._longest))
        return body + self.mark + text[len(body) :] if is_open else text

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


def token_ids(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL.
    return list(backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
