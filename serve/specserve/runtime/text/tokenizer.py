"""From a prompt to token ids, within a limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..api.errors import ContextLengthExceeded, InvalidRequest, UnsupportedOption
from ..api.manifest import ChatSettings
from ..api.options import OPTIONS, Options
from .controls import ControlTokens, token_ids
from .conversation import ChatFormat
from .formats import Stage
from .messages import Message, read_messages, text_of
from .tokenizer_files import load_tokenizer, read_chat_template, read_chat_templates, read_special_tokens
from .tools import ToolUse, read_tools

__all__ = ["EncodedPrompt", "Tokenizer", "read_chat_template", "read_special_tokens"]

_CHARACTERS_PER_TOKEN = 8  # a first guess, generous for prose
_SHORTEN = "Shorten it, or build with a larger limits.max_seq_len."
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    tools: ToolUse
    chat: ChatFormat | None = None  # None for raw text, whose answer is never parsed
    stage: Stage = "answer"
    continues: bool = True  # whether the answer goes on from other text


class Tokenizer:
    def __init__(
        self, folder: Path, settings: ChatSettings | None = None, templates: Mapping[str, str] | None = None
    ) -> None:
        """`templates` take the place of the folder's own."""
        self.backend = load_tokenizer(folder)
        self.chat: ChatFormat | None = None
        if sources := templates or read_chat_templates(folder):
            self.chat = ChatFormat(sources, read_special_tokens(folder), self.backend, settings or ChatSettings())
        self.controls = self.chat.controls if self.chat else ControlTokens(self.backend)
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def encode(self, prompt: str | list[Message], limit: int) -> list[int]:
        """Tokenize raw text, or messages under the chat template, into at most `limit` tokens."""
        return self.encode_request(prompt, Options(), limit).ids

    def encode_request(self, prompt: str | list[Message], options: Options, limit: int) -> EncodedPrompt:
        """The same, with the options that shape a prompt."""
        tools, more = read_tools(options), list(map(int, options.input_ids))
        if isinstance(prompt, str):
            return EncodedPrompt(_extended(self._raw(prompt, options, limit), more, limit), tools)
        if (chat := self.chat) is None:
            raise UnsupportedOption(
                "messages needs a chat template, and this model has none. "
                "Send raw text instead (a str to the client, or --raw).",
                param="messages",
            )
        messages = read_messages(prompt)
        if (size := sum(len(text_of(message)) for message in messages)) > max(limit * self._longest_token, 2**20):
            raise ContextLengthExceeded(
                f"messages has {size} characters, but this server takes 1 to {limit} tokens. {_SHORTEN}",
                param="messages",
            )
        text, stage = chat.render(messages, options, tools)
        ids = _within(
            limit, text, "messages", lambda part: chat.controls.encode(part, bool(options.add_special_tokens))
        )
        ids = _extended(ids, more, limit)
        stage = chat.stage_after(self.backend.decode(more, skip_special_tokens=False), stage)
        continues = bool(more or (options.continue_final_message and text_of(messages[-1])))
        return EncodedPrompt(ids, tools, chat, stage, continues)

    def _raw(self, text: str, options: Options, limit: int) -> list[int]:
        for name in _CHAT_OPTIONS:
            if getattr(options, name) not in (OPTIONS[name].default, "[]", "{}", "none"):
                raise InvalidRequest(f"{name} needs the chat template. Send messages, and not raw text.", param=name)
        if options.input_ids and not text:
            return []
        if options.add_special_tokens is False:
            return _within(limit, text, "text_input", lambda part: token_ids(self.backend, part))
        return _within(limit, text, "text_input", self._encode_raw)

    def _encode_raw(self, text: str) -> list[int]:
        return token_ids(self.backend, text, add_special_tokens=True)


def _within(limit: int, text: str, field: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenize a prefix and keep doubling it, so that a huge prompt is refused without tokenizing all of it."""
    if not text:
        raise InvalidRequest(f"{field} is empty. Send the text that the model should continue.", param=field)
    size = _CHARACTERS_PER_TOKEN * (limit + 64)
    while len(ids := encode(text[:size])) <= limit + 64 and size < len(text):
        size *= 2
    if not 0 < len(ids) <= limit:
        raise (ContextLengthExceeded if ids else InvalidRequest)(
            f"{field} has {'about ' * (size < len(text))}{len(ids) * max(len(text), size) // size} tokens, "
            f"but this server takes 1 to {limit}. {_SHORTEN}",
            param=field,
        )
    return ids


def _extended(ids: list[int], input_ids: list[int], limit: int) -> list[int]:
    if len(ids) + len(input_ids) > limit:
        raise ContextLengthExceeded(
            f"With input_ids the prompt has {len(ids) + len(input_ids)} tokens, "
            f"but this server takes 1 to {limit}. {_SHORTEN}",
            param="input_ids",
        )
    return ids + input_ids
