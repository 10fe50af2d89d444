"""Runs a request from its prompt to chunks of text, over any backend's source of tokens."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from ..api.errors import ContextLengthExceeded, InvalidRequest, ServerError
from ..api.limits import MAX_TEXT_BYTES
from ..api.options import Options
from ..api.results import Chunk, Speculation, Usage
from ..api.tokens import TokenRequest, TokenSource
from .chat.messages import Message
from .grammars.service import Grammars
from .parsing.answer import AnswerLayout
from .tokenizer import EncodedPrompt, Tokenizer
from .vocabulary import Vocabulary
from .writer import ChunkWriter

MAX_TOKENIZED = 2**18  # The tokenize task accepts this many tokens even if the context is shorter.


@dataclass(frozen=True)
class PreparedPrompt:
    """A prompt that has been checked and tokenized. All of its choices share it."""

    encoded: EncodedPrompt
    options: Options
    end_ids: frozenset[int]
    echoed_prompt: str  # The answer's text starts with this.
    prediction: list[int]
    draft_prompt: list[int]
    grammar_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Its choices take turns to set up a grammar.


class TextGenerator:
    exact = False  # whether rounding can never change its greedy answers
    # With a draft model that has another tokenizer, this makes its prompt from the request and the target's ids.
    draft_prompt: Callable[[str | list[Message], Options, list[int]], list[int]] | None = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: TokenSource,
        max_seq_len: int,
        end_ids: Iterable[int],
        check_options: Callable[[Options], None] = lambda _: None,
        vocab_size: int | None = None,
    ) -> None:
        """`vocab_size` is the model's, which may be padded beyond the tokenizer's."""
        self._check_options = check_options
        self.tokenizer = tokenizer
        self.source = source
        self._max_seq_len = max_seq_len
        self._end_ids = frozenset(end_ids)
        self._vocabulary = Vocabulary(tokenizer.backend)
        self._vocab_size = size = vocab_size or tokenizer.backend.get_vocab_size()
        markers = tokenizer.chat.markers if tokenizer.chat else []
        self.grammars = Grammars(self._vocabulary, size, tokenizer.controls, markers, self._end_ids)

    async def generate(
        self, prompt: str | list[Message], options: Options, echo: bool = False, is_probe: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a chunk for each round. With `echo`, the text starts with the prompt."""
        prepared = await asyncio.to_thread(self.prepare, prompt, options, echo)
        async with aclosing(self.answer(prepared, is_probe=is_probe)) as chunks:
            async for chunk in chunks:
                yield chunk

    def prepare(self, prompt: str | list[Message], options: Options, echo: bool = False) -> PreparedPrompt:
        """This takes time in proportion to the request, so it is called off the event loop."""
        self._check_options(options)
        encoded = self.tokenizer.encode_request(prompt, options, self._max_seq_len - 1)
        echoed = ""
        if echo:
            is_text = isinstance(prompt, str) and not options.input_ids
            echoed = str(prompt) if is_text else self._decode(encoded.ids, options)
        # A tokenizer may have ids that its model lacks. Without them, the prediction is only wrong at those places.
        prediction = [token for token in self.tokenizer.encode_prediction(options) if token < self._vocab_size]
        drafts = self.draft_prompt(prompt, options, encoded.ids) if self.draft_prompt else []
        return PreparedPrompt(encoded, options, self._end_ids_for(options, encoded), echoed, prediction, drafts)

    async def answer(
        self, prompt: PreparedPrompt, choice: int = 0, is_probe: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a chunk for each round. A choice's seed is the request's, plus its number among the prompt's."""
        encoded, options = prompt.encoded, prompt.options
        async with prompt.grammar_lock:
            constraint, layout = await self.grammars.constrain(options, _layout(encoded), prompt.end_ids)
        request = TokenRequest(
            prompt=encoded.ids,
            options=options,
            max_tokens=min(options.max_tokens, self._max_seq_len - len(encoded.ids)),
            end_ids=prompt.end_ids,
            # A fresh seed fits a double, so that it survives being read from JSON.
            seed=secrets.randbits(53) if options.seed is None else (options.seed + choice) % 2**64,
            is_probe=is_probe,
            constraint=constraint,
            prediction=prompt.prediction,
            draft_prompt=prompt.draft_prompt,
        )
        # An output format may require a leading space, so the first token then keeps its space.
        continues = encoded.continues or bool(options.grammar_options)
        writer = ChunkWriter(
            request, self._vocabulary, self.tokenizer.controls, layout, continues, prompt.echoed_prompt
        )
        last = None
        async with aclosing(self.source.generate(request)) as rounds:
            async for tokens in rounds:
                if (last := writer.add(tokens)) and last.finish_reason:
                    break
                if last:
                    yield last
        if last is None or not last.finish_reason:
            raise ServerError("The engine stopped before the answer was complete. See the server's log.")
        if constraint:
            await self.grammars.check(constraint, options, layout, writer.answer())
        yield last  # The source is closed first, so its request has already finished or been cancelled.

    def run_task(self, task: str, prompt: str | list[Message], options: Options) -> Chunk:
        """Tokenize the prompt, or detokenize `input_ids`. No model runs."""
        text, ids = self._tokenize(prompt, options) if task == "tokenize" else (self._detokenize(options), [])
        return Chunk(text, ids, "stop", Usage(len(ids), 0), Speculation(), 0, prompt_tokens=len(ids))

    def close(self) -> None:
        self.source.close()
        self.grammars.close()

    def _tokenize(self, prompt: str | list[Message], options: Options) -> tuple[str, list[int]]:
        limit = max(MAX_TOKENIZED, self._max_seq_len)
        if prompt == "" and not options.input_ids:
            adds = options.add_special_tokens is not False
            return "", list(self.tokenizer.backend.encode("", add_special_tokens=adds).ids)
        try:
            return "", self.tokenizer.encode_request(prompt, options, limit).ids
        except ContextLengthExceeded as error:
            raise InvalidRequest(
                f"{error.param} has more than {limit} tokens. Tokenize it in parts.", param=error.param
            ) from error

    def _detokenize(self, options: Options) -> str:
        size = 0
        for token, count in Counter(options.input_ids).items():
            size += count * len(self._check_token(token, "input_ids holds", "Remove it."))
        if size > MAX_TEXT_BYTES:
            raise InvalidRequest(
                f"input_ids spells more than {MAX_TEXT_BYTES} bytes. Detokenize it in parts.", param="input_ids"
            )
        return self._decode(list(options.input_ids), options)

    def _decode(self, ids: list[int], options: Options) -> str:
        # The batch call is the one that releases the GIL.
        return str(self.tokenizer.backend.decode_batch([ids], options.skip_special_tokens)[0])

    def _end_ids_for(self, options: Options, prompt: EncodedPrompt) -> frozenset[int]:
        for token in options.stop_token_ids:
            self._check_token(token, "stop_token_ids holds", "Remove it.")
        ends = set(map(int, options.stop_token_ids))
        if options.end_id is None:
            calls = prompt.chat.calls if prompt.chat and prompt.tools.functions else None
            after_call = self.tokenizer.controls.ids.get(calls.end_token) if calls else None
            ends |= self._end_ids if after_call is None else {*self._end_ids, after_call}
        elif options.end_id != -1:
            advice = f"Leave it out to stop at the model's own end tokens, {sorted(self._end_ids)}."
            self._check_token(options.end_id, "end_id is", advice)
            ends.add(options.end_id)
        return frozenset(ends)

    def _check_token(self, token: int, subject: str, advice: str) -> str:
        """Refuse an id that is not in the vocabulary, and return the spelling of one that is."""
        if (spelling := self.tokenizer.backend.id_to_token(token)) is None:
            raise InvalidRequest(
                f"{subject} {token}, which is not a token of this model. {advice}", param=subject.split()[0]
            )
        return str(spelling)


def _layout(prompt: EncodedPrompt) -> AnswerLayout:
    chat = prompt.chat
    calls = chat.calls if chat and prompt.tools.functions else None
    return AnswerLayout(chat.reasoning if chat else None, calls, prompt.tools, prompt.stage)
