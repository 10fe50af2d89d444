"""The in-process engine on an event loop, with runners that fail or hang and callers that leave."""

import asyncio
import threading
from contextlib import aclosing

import numpy as np
import pytest

from specserve.runtime.api.errors import ServerError
from support.scripted import ScriptedRunner, Stack, chaotic, greedy_oracle, request

RULE, REQUEST = chaotic(1), request([1, 2, 3], max_tokens=20, draft_tokens=3)
EXPECTED = greedy_oracle(RULE, REQUEST)[0]


class Faulty(ScriptedRunner):
    """It goes wrong from its fourth pass on, until it is mended."""

    timeout = 0.5

    def __init__(self, fault):
        super().__init__(RULE)
        self.fault, self.mended = fault, threading.Event()

    def forward(self, segments):
        if len(self.passes) >= 3 and not self.mended.is_set():
            if self.fault == "error":
                raise RuntimeError("out of memory")
            if self.fault == "nan":
                return [np.full_like(rows, np.nan) for rows in super().forward(segments)]
            self.mended.wait(60)
        return super().forward(segments)


@pytest.mark.parametrize("fault", ["error", "nan", "hang"])
def test_a_faulty_draft_leaves_the_same_text_and_is_counted(fault):
    stack = Stack(ScriptedRunner(RULE), draft := Faulty(fault))

    async def scenario():
        return [
            *await asyncio.gather(stack.served(REQUEST), stack.served(REQUEST)),
            await stack.served(REQUEST),
        ]

    try:
        assert asyncio.run(scenario()) == [EXPECTED] * 3
    finally:
        draft.mended.set()
    assert len(stack.fallbacks) == 3


@pytest.mark.parametrize(
    ("fault", "message"), [("error", "out of memory"), ("nan", "not finite"), ("hang", "no answer in 0.5 s")]
)
def test_a_faulty_target_is_an_error_and_the_engine_recovers(fault, message):
    target = Faulty(fault)

    async def scenario():
        stack = Stack(target, ScriptedRunner(RULE))
        for _ in range(2):
            with pytest.raises((ServerError, RuntimeError), match=message):
                await stack.served(REQUEST)
        target.mended.set()
        for _ in range(500):
            try:
                return await stack.served(REQUEST)
            except ServerError:  # the overdue pass has yet to return
                await asyncio.sleep(0.01)
        return None

    assert asyncio.run(scenario()) == EXPECTED


def test_logits_that_are_not_finite_fail_only_their_own_request():
    target = ScriptedRunner(lambda context: RULE(context) * (np.nan if context[0] == 9 else 1))
    stack = Stack(target)
    sound, faulty = (stack.scheduler.add(stack.chunks(asked)) for asked in (REQUEST, request([9])))
    stack.scheduler.complete()
    assert len(target.passes[0]) == 2
    assert [token for chunk in sound.result() for token in chunk.tokens] == EXPECTED
    assert "not finite" in str(faulty.exception())


def test_leaving_a_stream_stops_the_work_and_frees_the_slot():
    target = ScriptedRunner(RULE, slots=1)
    stack = Stack(target, ScriptedRunner(RULE, slots=1))

    async def scenario():
        async with aclosing(stack.source.generate(request([1], max_tokens=200, draft_tokens=2))) as chunks:
            await anext(chunks)
        await asyncio.sleep(0.02)
        assert len(target.passes) == 1
        return await stack.served(REQUEST)

    assert asyncio.run(scenario()) == EXPECTED


def test_a_caller_that_stops_reading_does_not_hold_up_the_others():
    stack = Stack(ScriptedRunner(RULE), ScriptedRunner(RULE))

    async def scenario():
        async with aclosing(stack.source.generate(request([1], max_tokens=200))) as stalled:
            await anext(stalled)
            return await stack.served(REQUEST)

    assert asyncio.run(scenario()) == EXPECTED


def test_a_request_that_is_cancelled_during_a_pass_keeps_its_slot_until_the_pass_ends():
    target = Faulty("hang")
    target.timeout, target.slots = None, 1
    stack = Stack(target)

    async def scenario():
        doomed = asyncio.create_task(stack.served(request([5], max_tokens=50, draft_tokens=0)))
        while len(target.passes) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        doomed.cancel()
        waiting = asyncio.create_task(stack.served(REQUEST))
        await asyncio.sleep(0.05)
        assert stack.scheduler._waiting
        target.mended.set()
        return await waiting

    assert asyncio.run(scenario()) == EXPECTED
