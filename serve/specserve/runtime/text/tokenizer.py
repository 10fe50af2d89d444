"""From a prompt to token ids, using a checkpoint's tokenizer files as they are."""

import json
import re
import secrets
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers

from ..api.errors import ContextLengthExceeded, InvalidRequest, UnsupportedOption
from .chat import ChatTemplate
from .messages import Message, check_messages

_CHARACTERS_PER_TOKEN = 8  # a first guess, generous for prose
_SLICE = 2**14
_SHORTEN = "Shorten it, or build with a larger limits.max_seq_len."


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self.backend = self._load()
        source = read_chat_template(folder)
        self._template = ChatTemplate(source, read_special_tokens(folder)) if source else None
        added = self.backend.get_added_tokens_decoder().values()
        controls = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._control = "|".join(map(re.escape, controls)) or "(?!)"
        self._starts = re.compile(f"(?={self._control})")
        self._longest_token = max(map(len, self.backend.get_vocab()))
        self._mark = f"\ue000{secrets.token_hex(8)}\ue001"

    def encode(self, prompt: str | list[Message], limit: int) -> list[int]:
        """Tokenize raw text, or messages under the chat template, into at most `limit` tokens."""
        field = "text_input" if isinstance(prompt, str) else "messages"
        text = prompt if isinstance(prompt, str) else self._render(prompt, limit)
        if not text:
            raise InvalidRequest(f"{field} is empty. Send the text that the model should continue.", param=field)
        # Tokenize a prefix and keep doubling it, so that a huge prompt is refused without tokenizing all of it.
        size = _CHARACTERS_PER_TOKEN * (limit + 64)
        while True:
            ids = self._encode_raw(text[:size]) if isinstance(prompt, str) else self._encode_chat(text[:size])
            if size >= len(text) or len(ids) > limit + 64:
                break
            size *= 2
        if not 0 < len(ids) <= limit:
            raise (ContextLengthExceeded if ids else InvalidRequest)(
                f"{field} has {'about ' * (size < len(text))}{len(ids) * max(len(text), size) // size} tokens, "
                f"but this server takes 1 to {limit}. {_SHORTEN}",
                param=field,
            )
        return ids

    def _render(self, messages: list[Message], limit: int) -> str:
        if self._template is None:
            raise UnsupportedOption(
                "messages needs a chat template, and this model has none. "
                "Send raw text instead (a str to the client, or --raw).",
                param="messages",
            )
        messages = check_messages(messages)
        if (size := sum(len(message["content"]) for message in messages)) > max(limit * self._longest_token, 2**20):
            raise ContextLengthExceeded(
                f"messages has {size} characters, but this server takes 1 to {limit} tokens. {_SHORTEN}",
                param="messages",
            )
        return self._template.render(self._break_controls(messages))

    def _break_controls(self, value: Any) -> Any:
        """Put a mark inside each control token that a message spells out, so that it cannot forge a turn."""
        if isinstance(value, str):
            # A slice at a time, since a search holds the GIL and every other request waits.
            cuts = [
                match.start() + 1
                for start in range(0, len(value), _SLICE)
                for match in self._starts.finditer(value, start, start + _SLICE + self._longest_token)
                if match.start() < start + _SLICE
            ]
            return self._mark.join(value[a:b] for a, b in pairwise([0, *cuts, len(value)]))
        if isinstance(value, list):
            return [self._break_controls(item) for item in value]
        if isinstance(value, dict):
            return {self._break_controls(key): self._break_controls(item) for key, item in value.items()}
        return value

    def _encode_raw(self, text: str) -> list[int]:
        return _ids(self.backend, text, add_special_tokens=True)

    def _encode_chat(self, text: str) -> list[int]:
        if self._mark not in text:
            return _ids(self.backend, text)
        ids: list[int] = []
        for index, piece in enumerate(re.split(f"({self._control})", text)):
            ids += _ids(self.backend if index % 2 else self._literal, piece.replace(self._mark, ""))
        return ids

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """The same tokenizer, reading control tokens as ordinary text."""
        literal = self._load()
        literal.encode_special_tokens = True
        return literal

    def _load(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._path.read_text(encoding="utf-8-sig"))
        backend.no_truncation()  # fine-tuned checkpoints often keep their training settings
        backend.no_padding()
        return backend


def _ids(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL.
    return list(backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def read_chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    template = _read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return str(template) if template else None


def read_special_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, by name."""
    found = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in _read_json(folder / name).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
    return found


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
