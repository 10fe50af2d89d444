"""Models that fail or hang, under the in-process engine."""

import asyncio
import threading

import numpy as np
import pytest

from specserve.runtime.errors import ServerError
from specserve.runtime.local.engine import LocalEngine
from specserve.runtime.local.scheduler import Scheduler
from specserve.runtime.loop import SpeculativeLoop
from specserve.runtime.policy import Policy
from support.scripted import ScriptedModel, chaotic, greedy_oracle, request, tokens_of

RULE, REQUEST = chaotic(1), request([1, 2, 3], max_tokens=20, draft_tokens=3)
EXPECTED = greedy_oracle(RULE, REQUEST)[0]


class Faulty(ScriptedModel):
    """It goes wrong from its fourth pass on, until it is mended."""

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


def loop_over(target, draft, fallbacks):
    scheduler = Scheduler()
    drafting, verifying = (
        LocalEngine(model, scheduler, 0.5 if isinstance(model, Faulty) else None) for model in (draft, target)
    )
    return SpeculativeLoop(Policy(verifying, 8, False), drafting, 4, lambda: fallbacks.append(1))


@pytest.mark.parametrize("fault", ["error", "nan", "hang"])
def test_a_faulty_draft_leaves_the_same_text_and_is_counted(fault):
    draft, fallbacks = Faulty(fault), []

    async def scenario():
        loop = loop_over(ScriptedModel(RULE), draft, fallbacks)
        return [
            *await asyncio.gather(tokens_of(loop, REQUEST), tokens_of(loop, REQUEST)),
            await tokens_of(loop, REQUEST),
        ]

    try:
        assert asyncio.run(scenario()) == [EXPECTED] * 3
    finally:
        draft.mended.set()
    assert len(fallbacks) == 3


@pytest.mark.parametrize(
    ("fault", "message"), [("error", "out of memory"), ("nan", "not finite"), ("hang", "no answer in 0.5 s")]
)
def test_a_faulty_target_is_an_error_and_the_engine_recovers(fault, message):
    target = Faulty(fault)

    async def scenario():
        loop = loop_over(target, ScriptedModel(RULE), [])
        for _ in range(2):
            with pytest.raises((ServerError, RuntimeError), match=message):
                await tokens_of(loop, REQUEST)
        target.mended.set()
        for _ in range(500):
            try:
                return await tokens_of(loop, REQUEST)
            except ServerError:  # the overdue pass has yet to return
                await asyncio.sleep(0.01)
        return None

    assert asyncio.run(scenario()) == EXPECTED
