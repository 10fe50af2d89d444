"""The speculation loop: plan, propose, verify, commit. It is the same for every engine."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing, closing
from typing import cast

from ..api.errors import ServerError, UnsupportedOption
from ..api.manifest import Manifest
from ..api.tokens import Constraint, TokenChunk, TokenRequest
from .constrained import add_forced, legal_part
from .draft_head import DraftHead
from .draft_model import DraftModel, ModelDrafter
from .drafters import Drafter, DraftMethod
from .interfaces import Engine, RoundSession, ScoringSession, Session, Verdict
from .lookup import PromptLookup
from .plan import Plan
from .planner import Planner
from .policy import worth_verifying
from .sequence import OutputSequence
from .tree import Tree

_SEEDED_DRAFT_LENGTH = 4


class SpeculativeLoop:
    """It awaits nothing but its engines, so the in-process scheduler can run it without an event loop."""

    def __init__(
        self, target: Engine, methods: Sequence[DraftMethod], max_draft_tokens: int, replicas: int = 1
    ) -> None:
        """A request with a fixed draft length uses the first of `methods` that has something to propose."""
        self._target = target
        self._methods = methods
        self._planner = Planner(target, max_draft_tokens, replicas)

    @classmethod
    def for_repository(
        cls, manifest: Manifest, target: Engine, draft: Engine | None, on_fallback: Callable[[], None]
    ) -> "SpeculativeLoop":
        """`draft` runs the repository's draft model or its head."""
        methods: list[DraftMethod] = []
        if draft and manifest.head and manifest.head.shape:
            methods.append(DraftHead(draft, manifest.head.shape.block_tokens, on_fallback))
        elif draft:
            methods.append(DraftModel(draft, target.vocab_size, on_fallback))
        methods += [PromptLookup()] if manifest.prompt_lookup else []
        return cls(target, methods, manifest.max_draft_tokens, manifest.instances)

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenChunk, None]:
        """Check the request at once. Its rounds begin when the first chunk is asked for."""
        request.check_vocabulary(self._target.vocab_size)
        return self._rounds(request, self._fixed_length(request))

    async def _rounds(self, request: TokenRequest, length: int | None) -> AsyncGenerator[TokenChunk, None]:
        sequence, plan, options, constraint = OutputSequence(request), None, request.options, request.constraint
        jumps = constraint and length != 0 and options.logprobs is None  # A log probability needs its token's row.
        with ExitStack() as stack:
            drafters, target = self._open(request, self._methods if length != 0 else (), stack)
            if options.prompt_logprobs is not None:
                scores = cast(ScoringSession, target).score(request.prompt, options.prompt_logprobs)
                async with aclosing(scores):
                    async for logprobs in scores:
                        yield TokenChunk([], prompt_logprobs=logprobs)
            # A mask depends on the tokens before it, so under a grammar the host must see each draft as it is made.
            model = None if constraint else self._whole_round_drafter(drafters)
            whole, steps = cast(RoundSession, target), 0
            while True:
                if jumps and constraint and not constraint.is_slow:
                    sequence.take_forced()
                if sequence.finish_reason:  # It has ended without a pass.
                    yield sequence.commit(Verdict([]), Tree())
                    return
                if constraint and constraint.is_slow:
                    plan = Plan()
                elif not (plan and len(sequence.tokens) < plan.holds_until and self._planner.keeps(plan)):
                    plan = self._plan(drafters, sequence, length, plan)
                    steps = _whole_round_length(plan, model) if model else 0
                if model and steps:
                    if result := await model.speculate(whole, sequence.tokens, steps):
                        for drafter in drafters:
                            drafter.observe(result[1])
                        yield sequence.commit_chain(result[1], model.source, drafted=result[0])
                    else:
                        plan = None
                else:
                    proposal = await _propose(drafters, sequence.tokens, plan, constraint)
                    async with aclosing(_verify(target, sequence, proposal, plan)) as verdicts:
                        async for verdict in verdicts:
                            for drafter in drafters:
                                drafter.observe(verdict)
                            yield sequence.commit(verdict, proposal)
                            if sequence.finish_reason or (jumps and constraint and constraint.forced()):
                                break
                if sequence.finish_reason:
                    return

    def _open(
        self, request: TokenRequest, methods: Sequence[DraftMethod], stack: ExitStack
    ) -> tuple[list[Drafter], Session]:
        def leave() -> None:
            self._planner.running -= 1

        self._planner.running += 1
        stack.callback(leave)
        drafters = [stack.enter_context(closing(method.open(request))) for method in methods]
        return drafters, stack.enter_context(closing(self._target.open(request)))

    def _whole_round_drafter(self, drafters: Sequence[Drafter]) -> ModelDrafter | None:
        """The drafter whose rounds the two engines can run as one, if there is any."""
        models = [each for each in drafters if isinstance(each, ModelDrafter) and each.runs_rounds]
        return models[0] if models and self._target.runs_rounds else None

    def _plan(
        self, drafters: list[Drafter], sequence: OutputSequence, length: int | None, previous: Plan | None
    ) -> Plan:
        if length is None:
            return self._planner.adaptive(drafters, sequence.tokens, sequence.room, sequence.remaining, previous)
        return self._planner.fixed(drafters, sequence.tokens, sequence.room, length)

    def _fixed_length(self, request: TokenRequest) -> int | None:
        options, most = request.options, self._planner.max_draft_tokens
        if options.draft_tokens is None:
            # Where the draft length changes a seed's text, a seeded request must not depend on the load.
            must_repeat = options.seed is not None and not options.greedy and not self._target.seed_fixes_text
            return min(_SEEDED_DRAFT_LENGTH, most) if must_repeat else None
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


def _whole_round_length(plan: Plan, model: ModelDrafter) -> int:
    """The length of the model's chain, if that is the plan's only draft and all of it is to be verified. Else 0."""
    draft = plan.drafts.get(model.source)
    return draft.max_tokens if draft and len(plan.drafts) == 1 and draft.max_tokens <= plan.max_nodes else 0


async def _propose(
    drafters: Sequence[Drafter], tokens: Sequence[int], plan: Plan, constraint: Constraint | None
) -> Tree:
    tree = Tree()
    by_source = {drafter.source: drafter for drafter in drafters}
    for source, draft in plan.drafts.items():
        await by_source[source].propose(tree, tokens, draft)
        if constraint:
            tree = legal_part(tree, constraint)
            add_forced(tree, constraint, plan.max_depth or plan.max_nodes)
    return worth_verifying(tree, plan) if tree else tree


async def _verify(
    target: Session, sequence: OutputSequence, proposal: Tree, plan: Plan
) -> AsyncGenerator[Verdict, None]:
    """Verify the proposal and yield its verdict. If it is empty, decode plainly and yield verdicts as they come."""
    length = len(sequence.tokens)
    if proposal:
        yield await target.verify(sequence.tokens, proposal)
    else:
        async with aclosing(target.decode(sequence.tokens, min(plan.plain_run, sequence.room))) as verdicts:
            async for verdict in verdicts:
                yield verdict
    if len(sequence.tokens) == length:
        raise ServerError("The target engine returned no token. See the server's log.")
