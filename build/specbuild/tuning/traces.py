"""The target's answers, and how a draft model or a head would have fared at every position of them.

Up to its first wrong token, a draft model's context is exactly the target's answer. So one pass of the draft
over that answer shows how many of its tokens would be accepted from any position, at any draft length.
"""

from collections.abc import Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, replace

from specserve.runtime.api.tokens import TokenRequest, matching_prefix
from specserve.runtime.engine.head_session import HeadEngine
from specserve.runtime.engine.runner import Runner, Segment
from specserve.runtime.engine.scheduler import Scheduler
from specserve.runtime.engine.session import LocalEngine
from specserve.runtime.speculation.drafters.bridged_session import BridgedSession, draft_request
from specserve.runtime.speculation.drafters.coupling import Coupling
from specserve.runtime.speculation.drafters.model import abridged
from specserve.runtime.speculation.interfaces import HiddenStates
from specserve.runtime.speculation.tree import Tree
from specserve.runtime.text.bridge.pair import Bridge

_CHUNK = 256  # tokens in a pass, which bounds its memory


@dataclass(frozen=True)
class Answer:
    request: TokenRequest
    tokens: list[int]  # with the end token, which a draft may also guess

    @property
    def sequence(self) -> list[int]:
        return [*self.request.prompt, *self.tokens]


@dataclass(frozen=True)
class Trace:
    """For each position of an answer: the most tokens that a draft offers, and how many of them are right."""

    offered: list[int]
    right: list[int]
    # With another tokenizer, `offered` counts the draft's tokens. These are the target's right ones after each of them.
    by_step: Sequence[Sequence[int]] = ()

    def right_of(self, position: int, count: int) -> int:
        """How many tokens are accepted from a draft of so many steps."""
        if not self.by_step:
            return min(count, self.right[position])
        return (0, *self.by_step[position][:count])[-1]


def answer(target: Runner, request: TokenRequest) -> Answer:
    engine, tokens = LocalEngine(target, Scheduler(max_running=1)), list[int]()

    async def decode() -> None:
        with closing(engine.open(request)) as session:
            async with aclosing(session.decode(request.prompt, request.max_tokens)) as verdicts:
                async for verdict in verdicts:
                    tokens.extend(verdict.tokens)
                    if tokens[-1] in request.end_ids:
                        break

    engine.scheduler.complete(decode())
    return Answer(request, tokens)


def trace_model(draft: Runner, answer: Answer, shares_noise: bool) -> Trace:
    """In process, a draft samples with the target's own noise. Under TensorRT-LLM it is greedy."""
    request = abridged(answer.request, draft.draft_context)
    sequence = [*request.prompt, *answer.tokens[:-1]]
    options = request.options if shares_noise else replace(request.options, temperature=0)
    tokens = [token if token < draft.vocab_size else 0 for token in sequence][
        : max(0, draft.max_seq_len - 1 - request.omitted)
    ]
    rows = len(tokens) - len(request.prompt) + 1
    rest, hits = Segment(0, 0, tokens, rows, options=options, seed=request.seed, omitted=request.omitted), list[bool]()
    while rest.logit_rows > 0:
        chunk, rest = rest.split(min(_CHUNK, len(rest.tokens)))
        for row in draft.run([chunk])[0].rows:
            hits.append(row is not None and row.token == answer.tokens[len(hits)])
    right = [0] * (len(answer.tokens) + 1)
    for position in reversed(range(len(hits))):
        right[position] = hits[position] * (right[position + 1] + 1)
    return Trace([max(0, len(hits) - position) for position in range(len(answer.tokens))], right[:-1])


def trace_bridged(draft: Runner, bridge: Bridge, answer: Answer, longest: int, coupling: Coupling | None) -> Trace:
    """Such a draft's tokens do not line up with the answer's, so it drafts from each position, up to its first miss."""
    request, sequence = answer.request, answer.sequence
    engine = LocalEngine(draft, Scheduler(max_running=1))
    own, offered, by_step = draft_request(request, bridge, engine), list[int](), list[list[int]]()

    async def draft_from(session: BridgedSession, length: int) -> None:
        rest = sequence[length:]
        offered.append(max(0, min(longest, session.begin(sequence[:length]))))
        by_step.append(steps := list[int]())
        async with aclosing(session.guesses()) as guesses:
            while len(steps) < offered[-1] and (guess := await anext(guesses, None)):
                steps.append(matching_prefix(guess[0].text.tokens, rest))
                text = bridge.target.spell(guess[0].text.tokens)
                if not bridge.target.spell(rest[: len(text)]).startswith(text):
                    break

    async def draft_from_each_position() -> None:
        with closing(BridgedSession(engine, bridge, request, own, coupling)) as session:
            for length, token in enumerate(answer.tokens, len(request.prompt)):
                await draft_from(session, length)
                session.learn(session.pieces(session.transcript.continued([token])) or ())
                session.transcript.add([token])

    engine.scheduler.complete(draft_from_each_position())
    return Trace(offered, [max(steps, default=0) for steps in by_step], by_step)


def trace_head(head: Runner, target: Runner, answer: Answer, longest: int, shares_noise: bool) -> Trace:
    """A head's guess depends on where its draft began, so it drafts from each position, up to its first miss."""
    request, sequence, scheduler = answer.request, answer.sequence, Scheduler(max_running=1)
    asked = request if shares_noise else replace(request, options=replace(request.options, temperature=0))
    heads, targets = HeadEngine(head, scheduler), LocalEngine(target, scheduler)
    offered, right = [0] * len(answer.tokens), [0] * len(answer.tokens)

    async def draft_from_each_position() -> None:
        with closing(targets.open(request)) as reader, closing(heads.open(asked)) as session:
            states = (await reader.verify(sequence[:-1], Tree())).hidden_states
            assert states
            for length in range(len(request.prompt) + 1, min(len(sequence), head.max_seq_len)):
                position = length - len(request.prompt)  # The first token comes before any hidden states.
                session.follow(HiddenStates(states.pages, length - 1))
                room = min(len(sequence), head.max_seq_len) - length
                offered[position] = min(longest, session.reach(length), room)
                async with aclosing(session.guesses(sequence[:length], offered[position])) as guesses:
                    async for token, _ in guesses:
                        if token != sequence[length + right[position]]:
                            break
                        right[position] += 1

    scheduler.complete(draft_from_each_position())
    return Trace(offered, right)
