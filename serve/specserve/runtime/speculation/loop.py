"""The speculation loop: plan, propose, verify, commit. It is the same for every engine."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing
from typing import cast

from ..api.errors import ServerError, UnsupportedOption
from ..api.manifest import Manifest
from ..api.options import Options
from ..api.results import DraftSource, FinishReason
from ..api.tokens import Constraint, TokenChunk, TokenRequest
from ..text.bridge.pair import Bridge
from .drafters import Drafter, DraftMethod
from .drafters.bridged import BridgedModel
from .drafters.coupling import Noise
from .drafters.head import DraftHead
from .drafters.lookup import PromptLookup
from .drafters.model import DraftModel
from .drafters.prediction import Predictions
from .interfaces import Engine, Preempted, ScoringSession, Session, Verdict
from .planner import Planner
from .policy import RoundPlan, worth_verifying
from .tree import Tree, add_forced, legal_part

_LONGEST_JUMP = 32  # Each forced token takes a mask, and other requests wait for those.
_SEEDED_DRAFT_LENGTH = 4


class OutputSequence:
    def __init__(self, request: TokenRequest) -> None:
        self.tokens, self.options = list(request.prompt), request.options
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self.remaining = request.max_tokens
        self.scored = 0  # how many of the prompt's log probabilities have been sent
        self._banned, self._end_ids, self.constraint = request.options.min_tokens, request.end_ids, request.constraint
        self.may_jump = request.options.logprobs is None  # A log probability needs its token's row.
        self._forced: list[int] = []  # They are in `tokens` already, and go out with the next chunk.
        # How many tokens the next round may produce. End tokens are banned for a whole round or not at all, so no
        # round may cross `min_length`.
        self.room = min(self._banned or self.remaining, self.remaining)

    def take_forced(self) -> None:
        """Add the tokens whose masks allow nothing else. The target would choose them whatever its logits were.

        So they need no verifying, and the round's drafts go on from after them.
        """
        assert self.constraint
        if forced := self.constraint.forced(most=min(self.room, _LONGEST_JUMP)):
            self._forced += self._extend(Verdict(forced))[0]

    def commit(self, verdict: Verdict, proposal: Tree) -> TokenChunk:
        kept, used = self._extend(verdict)
        report = proposal.report(verdict.tokens, used, len(self._forced))
        if self._forced:
            kept, self._forced = self._forced + kept, []
        return TokenChunk(kept, self.finish_reason, report, verdict.logprobs[: len(kept)], (), verdict.cached_tokens)

    def _extend(self, verdict: Verdict) -> tuple[list[int], int]:
        """Return the tokens that join the sequence, and how many of the verdict's were used, with any end token."""
        kept = verdict.tokens[: self.room]
        used = len(kept)
        if not self._end_ids.isdisjoint(kept):
            used = next(count for count, token in enumerate(kept, 1) if token in self._end_ids)
            kept, self.finish_reason = kept[: used - 1], "stop"
        if self.constraint and kept:
            self.constraint.advance(kept)
            if self.constraint.is_complete:  # The end token would be forced, so no pass is spent on it.
                self.finish_reason = "stop"
        self.tokens += kept
        self.remaining -= len(kept)
        self._banned -= len(kept)
        self.room = self._banned if 0 < self._banned < self.remaining else self.remaining
        if not (self.remaining or self.finish_reason):
            self.finish_reason = "length"
        return kept, used


class SpeculativeLoop:
    """It awaits nothing but its engines, so the in-process scheduler can run it without an event loop."""

    def __init__(
        self, target: Engine, methods: Sequence[DraftMethod], max_draft_tokens: int, replicas: int = 1
    ) -> None:
        """A request with a fixed draft length uses the first of `methods` that has something to propose."""
        self._target = target
        self._methods = methods
        self._predictions = Predictions() if any(isinstance(each, PromptLookup) for each in methods) else None
        self._planner = Planner(target, max_draft_tokens, replicas)

    @classmethod
    def for_repository(
        cls,
        manifest: Manifest,
        target: Engine,
        draft: Engine | None,
        on_fallback: Callable[[], None],
        bridge: Bridge | None = None,
        noise: Noise | None = None,
    ) -> "SpeculativeLoop":
        """`draft` runs the repository's draft model or its head. A model with another tokenizer needs the `bridge`."""
        methods: list[DraftMethod] = []
        if draft and manifest.head and manifest.head.shape:
            methods.append(DraftHead(draft, manifest.head.shape.block_tokens, on_fallback))
        elif draft and bridge:
            methods.append(BridgedModel(draft, bridge, noise, on_fallback))
        elif draft:
            methods.append(DraftModel(draft, target.vocab_size, on_fallback))
        methods += [PromptLookup()] if manifest.prompt_lookup else []
        return cls(target, methods, manifest.max_draft_tokens, manifest.instances)

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """Check the request at once. Its rounds begin when the first chunk is asked for."""
        request.check_vocabulary(self._target.vocab_size)
        length = self._fixed_length(request)
        return self._generate(request, length, self._methods_for(request) if length != 0 else ())

    async def _generate(
        self, request: TokenRequest, length: int | None, methods: Sequence[DraftMethod]
    ) -> AsyncGenerator[TokenChunk, None]:
        """A request that is preempted starts new sessions, and goes on from the tokens that it has.

        Its text is the same, because a token depends only on the seed and the tokens before it.
        """
        sequence = OutputSequence(request)
        while True:
            try:
                with ExitStack() as stack:
                    drafters, target = self._open(request, sequence, methods, stack)
                    for part in _score(target, request, sequence), self._rounds(drafters, target, sequence, length):
                        async with aclosing(part) as chunks:
                            async for chunk in chunks:
                                yield chunk
                return
            except Preempted as room:
                room.tokens = sequence.tokens
                await room

    async def _rounds(
        self, drafters: list[Drafter], target: Session, sequence: OutputSequence, length: int | None
    ) -> AsyncGenerator[TokenChunk, None]:
        def commit(verdict: Verdict) -> TokenChunk:
            for drafter in drafters:
                drafter.observe(verdict)
            return sequence.commit(verdict, proposal)

        plan, tokens, constraint = None, sequence.tokens, sequence.constraint
        by_source = {drafter.source: drafter for drafter in drafters}
        jumps = constraint if length != 0 and sequence.may_jump else None
        while True:
            if jumps and not jumps.is_slow:
                sequence.take_forced()
            if sequence.finish_reason:  # It has ended without a pass.
                yield sequence.commit(Verdict([]), Tree())
                return
            before = len(tokens)
            if constraint and constraint.is_slow:
                plan = RoundPlan()  # Each drafted token would need a mask.
            elif not (plan and before < plan.holds_until and self._planner.keeps(plan)):
                plan = self._plan(drafters, sequence, length, plan)
            proposal = await _propose(by_source, tokens, plan, constraint)
            if proposal:
                yield commit(await target.verify(tokens, proposal))
            else:
                plan.holds_until = 0
                async with aclosing(target.decode(tokens, min(plan.plain_run, sequence.room))) as verdicts:
                    async for verdict in verdicts:
                        yield commit(verdict)
                        if sequence.finish_reason or (jumps and jumps.forced()):
                            break
            if sequence.finish_reason:
                return
            if len(tokens) == before:
                raise ServerError("The target engine returned no token. See the server's log.")

    def _open(
        self, request: TokenRequest, sequence: OutputSequence, methods: Sequence[DraftMethod], stack: ExitStack
    ) -> tuple[list[Drafter], Session]:
        def leave() -> None:
            self._planner.running -= 1
            del self._planner.sequences[id(sequence)]

        self._planner.running += 1
        self._planner.sequences[id(sequence)] = sequence.tokens
        stack.callback(leave)
        drafters = [stack.enter_context(closing(method.open(request))) for method in methods]
        return drafters, stack.enter_context(closing(self._target.open(request)))

    def _plan(
        self, drafters: list[Drafter], sequence: OutputSequence, length: int | None, previous: RoundPlan | None
    ) -> RoundPlan:
        if drafters and previous is None and self._target.plain_run == 1:
            return RoundPlan()  # The prompt's own pass gives the first token, which so waits for no draft.
        if length is None:
            return self._planner.adaptive(
                drafters, sequence.tokens, sequence.room, sequence.remaining, previous, sequence.options
            )
        return self._planner.fixed(drafters, sequence.tokens, sequence.room, length)

    def _methods_for(self, request: TokenRequest) -> Sequence[DraftMethod]:
        """A prediction comes first, so a token that others propose as well counts as its own."""
        if not request.prediction:
            return self._methods
        if not self._predictions:
            raise UnsupportedOption(
                "prediction is set, but this server has no prompt lookup to follow it. "
                "Leave it out, or build with speculation.prompt_lookup: true.",
                param="prediction",
            )
        if self._drafts_change_text(request.options):
            raise UnsupportedOption(
                "prediction is set, but on this backend it would change the answer that a seed samples. "
                "Leave out prediction or seed.",
                param="prediction",
            )
        return [self._predictions, *self._methods]

    def _drafts_change_text(self, options: Options) -> bool:
        return options.seed is not None and not options.greedy and not self._target.seed_fixes_text

    def _fixed_length(self, request: TokenRequest) -> int | None:
        options, most = request.options, self._planner.max_draft_tokens
        if options.draft_tokens is None:
            # Where the draft length changes a seed's text, a seeded request must not depend on the load.
            return min(_SEEDED_DRAFT_LENGTH, most) if self._drafts_change_text(options) else None
        if options.draft_tokens > most:
            raise UnsupportedOption(
                f"draft_tokens is {options.draft_tokens}, but this server drafts at most {most}. "
                "Ask for fewer, or build with a larger speculation.max_draft_tokens.",
                param="draft_tokens",
            )
        if options.draft_tokens and not self._methods:
            raise UnsupportedOption(
                "draft_tokens is set, but this server has no draft model or prompt lookup. Leave it out.",
                param="draft_tokens",
            )
        return options.draft_tokens


async def _score(target: Session, request: TokenRequest, sequence: OutputSequence) -> AsyncGenerator[TokenChunk, None]:
    """Yield the prompt's log probabilities if they are wanted, but none that were sent before a preemption."""
    alternatives, computed = request.options.prompt_logprobs, 0
    if alternatives is None or sequence.scored == len(request.prompt) - 1:
        return
    async with aclosing(cast(ScoringSession, target).score(request.prompt, alternatives)) as scores:
        async for logprobs in scores:
            if (computed := computed + len(logprobs)) > sequence.scored:
                sequence.scored = computed
                yield TokenChunk([], prompt_logprobs=logprobs)


async def _propose(
    drafters: Mapping[DraftSource, Drafter], tokens: Sequence[int], plan: RoundPlan, constraint: Constraint | None
) -> Tree:
    tree = Tree()
    for source, draft in plan.drafts.items():
        tree = await drafters[source].propose(tree, tokens, draft)
        if constraint:
            tree = legal_part(tree, constraint)
            add_forced(tree, constraint, plan.max_depth or plan.max_nodes)
    return worth_verifying(tree, plan) if tree.nodes else tree
