"""From a prompt to token ids, within a limit."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path

from ..api.errors import ContextLengthExceeded, InvalidRequest, UnsupportedOption
from ..api.manifest import ChatSettings
from ..api.options import MAX_PREDICTION_TOKENS, OPTIONS, Options
from .chat.conversation import ChatFormat
from .chat.messages import Message, read_messages, text_of
from .chat.template import Clock
from .chat.tools import ToolUse, read_tools
from .controls import ControlTokens, Escaper, token_ids
from .formats import Stage
from .tokenizer_files import load_tokenizer, read_chat_templates, read_special_tokens

_CHARACTERS_PER_TOKEN = 8  # Prose has fewer than this.
_PIECE_CHARACTERS = 2**14
_CUT_TOKENS = 64  # Cutting a piece out of a text adds fewer tokens than this.
_SAMPLED_SHARE = 8  # One part in this many is sampled before a text is taken to fit.
_FEW_TURNS = 1024  # This many turns are rendered even if the context is shorter, since a template may merge them.
_SPARE_CHARACTERS = 2**16  # A prompt that is only a little too long is tokenized, so that the error has its length.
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
        self,
        folder: Path,
        settings: ChatSettings | None = None,
        templates: Mapping[str, str] | None = None,
        now: Clock = datetime.now,
    ) -> None:
        """`templates` take the place of the folder's own."""
        self.backend = load_tokenizer(folder)
        self.chat: ChatFormat | None = None
        if sources := templates or read_chat_templates(folder):
            self.chat = ChatFormat(sources, read_special_tokens(folder), self.backend, settings or ChatSettings(), now)
        self.controls = self.chat.controls if self.chat else ControlTokens(self.backend)
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def warm_up(self) -> None:
        self.controls.warm_up()

    def end_ids(self, named: Sequence[int], vocab_size: int) -> list[int]:
        return self.chat.end_ids(named, vocab_size) if self.chat else list(named)

    def encode(self, prompt: str | list[Message], limit: int) -> list[int]:
        """Tokenize raw text, or messages under the chat template, into at most `limit` tokens."""
        return self.encode_request(prompt, Options(), limit).ids

    def encode_request(self, prompt: str | list[Message], options: Options, limit: int) -> EncodedPrompt:
        """Like `encode`, but with the options that shape a prompt."""
        tools, more = read_tools(options), options.input_ids
        if isinstance(prompt, str):
            return EncodedPrompt(_extended(self._raw(prompt, options, limit), more, limit), tools)
        if (chat := self.chat) is None:
            raise UnsupportedOption(
                "messages needs a chat template, and this model has none. "
                "Send raw text instead (a str to the client, or --raw).",
                param="messages",
            )
        messages = read_messages(prompt)
        text, stage = chat.render(messages, options, tools, limit, self._most_characters(messages, limit))
        ids = _within(
            limit, text, "messages", lambda part: chat.controls.encode(part, bool(options.add_special_tokens))
        )
        ids = _extended(ids, more, limit)
        if more:  # The batch call is the one that releases the GIL.
            said = self.backend.decode_batch([ids[-len(more) :]], skip_special_tokens=False)[0]
            stage = chat.stage_after(said, stage)
        continues = bool(more or (options.continue_final_message and text_of(messages[-1])))
        return EncodedPrompt(ids, tools, chat, stage, continues)

    def encode_prediction(self, options: Options) -> list[int]:
        """A control token that it spells stays text, as in a user's message."""
        if not (text := options.prediction):
            return []
        marked = Escaper(self.controls, MAX_PREDICTION_TOKENS).escape(text, "prediction")
        if len(ids := self.controls.encode(marked, add_special_tokens=False)) > MAX_PREDICTION_TOKENS:
            raise InvalidRequest(
                f"prediction has {len(ids)} tokens; send at most {MAX_PREDICTION_TOKENS}.", param="prediction"
            )
        return ids

    def _most_characters(self, messages: list[Message], limit: int) -> int:
        """Return how much the template may write. Messages that cannot fit are refused here, before it runs.

        Only their content is sure to be in the prompt, so the rest of a request is counted as the template writes it.
        """
        fitting, size = limit * self._longest_token, sum(len(text_of(message)) for message in messages)
        for count, unit, most in (
            (len(messages), "messages", max(limit, _FEW_TURNS)),
            (sum(len(message.get("tool_calls", ())) for message in messages), "tool calls", max(limit, _FEW_TURNS)),
            (size, "characters", max(fitting, 2**20)),
        ):
            if count > most:
                raise ContextLengthExceeded(
                    f"messages has {count} {unit}, but this server takes 1 to {limit} tokens. {_SHORTEN}",
                    param="messages",
                )
        return fitting + size + _SPARE_CHARACTERS  # A tokenizer may drop some of the content, such as its spaces.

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
    if not text:
        raise InvalidRequest(f"{field} is empty. Send the text that the model should continue.", param=field)
    if estimate := _estimate_beyond(limit, text, encode):
        raise ContextLengthExceeded(
            f"{field} has about {estimate} tokens, but this server takes 1 to {limit}. {_SHORTEN}", param=field
        )
    if not 0 < len(ids := encode(text)) <= limit:
        raise (ContextLengthExceeded if ids else InvalidRequest)(
            f"{field} has {len(ids)} tokens, but this server takes 1 to {limit}. {_SHORTEN}", param=field
        )
    return ids


def _estimate_beyond(limit: int, text: str, encode: Callable[[str], list[int]]) -> int | None:
    """Estimate the text's tokens if a sample of its pieces proves that it has too many, or else return None.

    Tokenizing takes over a hundred bytes for each character, so this spares a huge text one whole call. The pieces
    come in a random order, so that a few of them show that an ordinary prompt will fit.
    """
    usual = _CHARACTERS_PER_TOKEN * (limit + _CUT_TOKENS)
    if len(text) <= (size := min(usual, _PIECE_CHARACTERS)):
        return None
    starts = range(0, len(text), size)
    count_in = cache(lambda piece: len(encode(piece)))  # A run of spaces is slow to tokenize, and has few tokens.
    count = characters = 0
    for pieces, start in enumerate(random.Random(len(text)).sample(starts, len(starts)), 1):
        count, characters = count + count_in(piece := text[start : start + size]), characters + len(piece)
        estimate = count * len(text) // characters
        if count - pieces * _CUT_TOKENS > limit:
            return estimate
        if len(text) <= min(usual, characters * _SAMPLED_SHARE) and estimate <= limit:
            break
    return None


def _extended(ids: list[int], input_ids: Sequence[int], limit: int) -> list[int]:
    if len(ids) + len(input_ids) > limit:
        raise ContextLengthExceeded(
            f"With input_ids the prompt has {len(ids) + len(input_ids)} tokens, "
            f"but this server takes 1 to {limit}. {_SHORTEN}",
            param="input_ids",
        )
    return ids + list(map(int, input_ids))
