"""A request's whole path: a prompt goes in, and chunks of text come out."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing

from ..api.errors import ContextLengthExceeded, InvalidRequest, ServerError
from ..api.options import Options
from ..api.results import Chunk, Speculation, Usage
from ..api.tokens import TokenChunk, TokenRequest, TokenSource
from .detokenizer import Detokenizer
from .messages import Message
from .stop import StopScanner
from .tokenizer import Tokenizer


class TextGenerator:
    exact = False  # whether rounding can never change its greedy answers

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: TokenSource,
        max_seq_len: int,
        end_ids: Iterable[int],
        check_options: Callable[[Options], None] = lambda _: None,
    ) -> None:
        self._check_options = check_options
        self._tokenizer = tokenizer
        self._source = source
        self._max_seq_len = max_seq_len
        self._end_ids = frozenset(end_ids)

    async def generate(
        self, prompt: str | list[Message], options: Options, echo: bool = False, is_probe: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a chunk for each round. With `echo`, the text starts with the prompt."""
        self._check_options(options)
        ids = await asyncio.to_thread(self._encode, prompt, options.input_ids)
        request = TokenRequest(
            prompt=ids,
            options=options,
            max_tokens=min(options.max_tokens, self._max_seq_len - len(ids)),
            end_ids=self._end_ids_for(options),
            # A fresh seed fits a double, so that it survives being read from JSON.
            seed=secrets.randbits(53) if options.seed is None else options.seed,
            is_probe=is_probe,
        )
        lead = ""
        if echo:
            lead = prompt if isinstance(prompt, str) and not options.input_ids else self._tokenizer.backend.decode(ids)
        writer = _ChunkWriter(request, Detokenizer(self._tokenizer.backend), lead)
        last = None
        async with aclosing(self._source.generate(request)) as rounds:
            async for tokens in rounds:
                last = writer.add(tokens)
                if last.finish_reason:
                    break
                yield last
        if last is None or not last.finish_reason:
            raise ServerError("The engine stopped before the answer was complete. See the server's log.")
        yield last  # The source is closed first, so its request has already finished or been cancelled.

    def close(self) -> None:
        self._source.close()

    def _encode(self, prompt: str | list[Message], input_ids: Sequence[int]) -> list[int]:
        limit = self._max_seq_len - 1
        ids = [] if input_ids and prompt == "" else self._tokenizer.encode(prompt, limit)
        if len(ids) + len(input_ids) > limit:
            raise ContextLengthExceeded(
                f"With input_ids the prompt has {len(ids) + len(input_ids)} tokens, "
                f"but this server takes 1 to {limit}. "
                "Shorten it, or build with a larger limits.max_seq_len.",
                param="input_ids",
            )
        return [*ids, *map(int, input_ids)]

    def _end_ids_for(self, options: Options) -> frozenset[int]:
        if options.end_id is None:
            return self._end_ids
        if options.end_id == -1:
            return frozenset()
        if self._tokenizer.backend.id_to_token(options.end_id) is None:
            raise InvalidRequest(
                f"end_id is {options.end_id}, which is not a token of this model. "
                f"Leave it out to stop at the model's own end tokens, {sorted(self._end_ids)}.",
                param="end_id",
            )
        return frozenset([options.end_id])


class _ChunkWriter:
    """Turns rounds into chunks, as if their tokens had come one at a time."""

    def __init__(self, request: TokenRequest, detokenizer: Detokenizer, lead: str) -> None:
        self._request = request
        self._detokenizer = detokenizer
        self._stops = StopScanner(request.options.stop)
        self._lead = lead
        self._length = 0
        self._speculation = Speculation()

    def add(self, chunk: TokenChunk) -> Chunk:
        if chunk.round:
            self._speculation += Speculation(1, chunk.round.drafted, chunk.round.accepted)
        first, text, self._lead = not self._length, self._lead, ""
        kept, ends = [], []
        for token in chunk.tokens:
            kept.append(token)
            text += self._stops.add(self._detokenizer.add(token))
            ends.append(len(text))
            if self._stops.stopped:
                break
        self._length += len(kept)
        checked = chunk.round and chunk.round.with_text(ends)
        if chunk.finish_reason and not self._stops.stopped:
            text += self._stops.add(self._detokenizer.flush()) + self._stops.flush()
        reason = "stop" if self._stops.stopped else chunk.finish_reason
        if reason is None:
            return Chunk(text, kept, round=checked, prompt_tokens=len(self._request.prompt) if first else None)
        usage = Usage(len(self._request.prompt), self._length)
        return Chunk(text, kept, reason, usage, self._speculation, self._request.seed, checked, usage.prompt_tokens)
