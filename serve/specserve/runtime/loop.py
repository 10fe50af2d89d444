"""The speculation loop: propose, verify, commit. It is the same for every engine."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing

from .drafting import Drafter, DraftModel, FixedDrafter
from .errors import InvalidRequest, ServerError
from .interfaces import Engine, Proposal, Session, TokenChunk, TokenRequest, matching_prefix
from .policy import AdaptiveDrafter, Policy
from .results import FinishReason, Round

_SEEDED_DRAFT_LENGTH = 4


class SpeculativeLoop:
    """A token source over a target engine and, if there is one, a draft engine."""

    def __init__(
        self, policy: Policy, draft: Engine | None, max_batch_size: int, on_fallback: Callable[[], None] = lambda: None
    ) -> None:
        self._on_fallback = on_fallback
        self._policy = policy
        self._target = policy.target
        self._draft = draft
        self._slots = asyncio.Semaphore(max_batch_size)

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        request.check_vocabulary(self._target.vocab_size)
        length = self._fixed_length(request)
        async with self._slots, AsyncExitStack() as stack:
            self._policy.running += 1
            stack.callback(self._leave)
            target = await stack.enter_async_context(self._target.open(request))
            drafter = await self._open_drafter(request, length, stack)
            stack.callback(drafter.close)
            async for chunk in await stack.enter_async_context(aclosing(_rounds(request, drafter, target))):
                yield chunk

    def close(self) -> None:
        """Its engines hold nothing that outlives them."""

    def _leave(self) -> None:
        self._policy.running -= 1

    def _fixed_length(self, request: TokenRequest) -> int | None:
        options, most = request.options, self._policy.max_draft_tokens
        if options.draft_tokens is None:
            must_repeat = options.seed is not None and not options.greedy
            if must_repeat and not self._target.seed_fixes_text:
                return min(_SEEDED_DRAFT_LENGTH, most)
            return None
        if options.draft_tokens > most:
            raise InvalidRequest(
                f"draft_tokens is {options.draft_tokens}, but this server drafts at most {most}. "
                "Ask for fewer, or build with a larger speculation.max_draft_tokens."
            )
        if options.draft_tokens and not (self._draft or self._policy.prompt_lookup):
            raise InvalidRequest(
                "draft_tokens is set, but this server has no draft model or prompt lookup. Leave it out."
            )
        return options.draft_tokens

    async def _open_drafter(self, request: TokenRequest, length: int | None, stack: AsyncExitStack) -> Drafter:
        model = None
        if self._draft and length != 0:
            session = await stack.enter_async_context(self._draft.open(request))
            model = DraftModel(self._draft, session, request, self._target.vocab_size, self._on_fallback)
        if length is None:
            return AdaptiveDrafter(self._policy, request, model)
        return FixedDrafter(length, model, self._policy.prompt_lookup, self._target.plain_run)


async def _rounds(request: TokenRequest, drafter: Drafter, target: Session) -> AsyncGenerator[TokenChunk, None]:
    sequence = _Sequence(request)
    while not sequence.finish_reason:
        # The target adds a token of its own to every proposal, so leave room for it.
        proposal = await drafter.propose(sequence.tokens, sequence.room - 1)
        before = len(sequence.tokens)
        if proposal.tokens:
            produced = await target.verify(sequence.tokens, proposal.tokens)
            drafter.observe(produced)
            yield sequence.commit(produced, proposal)
        else:
            count = min(drafter.plain_run(sequence.room), sequence.room)
            async with aclosing(target.stream(sequence.tokens, count)) as steps:
                async for produced in steps:
                    drafter.observe(produced)
                    yield sequence.commit(produced, proposal)
                    if sequence.finish_reason:
                        break
        if len(sequence.tokens) == before and not sequence.finish_reason:
            raise ServerError("The target engine returned no token. See the server's log.")


class _Sequence:
    """The prompt and the output so far, and the rules that end it."""

    def __init__(self, request: TokenRequest) -> None:
        self.tokens = list(request.prompt)
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._max_length = len(request.prompt) + request.max_tokens

    @property
    def room(self) -> int:
        """Tokens that the next call may produce. No call spans the point where end tokens are allowed."""
        banned = len(self.tokens) < self._request.min_length
        limit = min(self._request.min_length, self._max_length) if banned else self._max_length
        return limit - len(self.tokens)

    def commit(self, produced: Sequence[int], proposal: Proposal) -> TokenChunk:
        kept = list(produced[: self.room])
        end = next((i for i, token in enumerate(kept) if token in self._request.end_ids), None)
        accepted = matching_prefix(proposal.tokens, kept if end is None else kept[: end + 1])
        kept = kept[:end]
        self.tokens.extend(kept)
        if end is not None:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._max_length:
            self.finish_reason = "length"
        checked = Round(proposal.source, len(proposal.tokens), accepted) if proposal.tokens else None
        return TokenChunk(kept, self.finish_reason, checked)
