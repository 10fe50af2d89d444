"""The real loop, policy and engine adapter, on engines that are scheduled as TensorRT-LLM's are.

The clock is simulated. Run it to print the table in docs/planning.md: PYTHONPATH=tests python -m benchmarks.engine_load
"""

import asyncio
import time
from unittest import mock

import numpy as np

from specserve.runtime.api.manifest import EngineEntry, TensorRtEngine
from specserve.runtime.backends.tensorrt.engine import BlsEngine
from specserve.runtime.speculation.drafters.model import DraftModel
from specserve.runtime.speculation.loop import SpeculativeLoop
from standins.inflight import InflightEngine, SimulatedLoop
from support.scripted import request

RIGHT, WRONG = 1, 2
DRAWS = np.random.default_rng(0).random(8192)
STEP_TOKENS, LONG, SHORT = 16384, 7000, 200


class Server:
    """Like a 70B target in FP8 on two H100s, with a 1B draft."""

    def __init__(self, shares_gpu=True, target_ms=14, acceptance=0.8):
        self.clock, gpu = SimulatedLoop(), asyncio.Lock()
        self.target = InflightEngine(lambda _: RIGHT, target_ms, 0.07, STEP_TOKENS, gpu)
        drafts_on = gpu if shares_gpu else asyncio.Lock()
        self.draft = InflightEngine(
            lambda at: RIGHT if DRAWS[at] < acceptance else WRONG, 1.1, 0.005, STEP_TOKENS, drafts_on
        )
        self.engine = connect(self.target, [0, 1])
        draft = connect(self.draft, [1 if shares_gpu else 2])
        self.loop = SpeculativeLoop(self.engine, [DraftModel(draft, 4)], max_draft_tokens=6)

    def rates(self, lengths, tokens=400, **options):
        """Each request's tokens a second, when all start together."""
        clock, start = self.clock, self.clock.time()

        async def answer(number, length):
            async for _ in self.loop.generate(request([0] * (length + 37 * number), max_tokens=tokens, **options)):
                pass
            return tokens / (clock.time() - start)

        async def together():
            return await asyncio.gather(*(answer(*each) for each in enumerate(lengths)))

        with mock.patch.object(time, "perf_counter", clock.time):
            return np.array(clock.run_until_complete(together()))

    def __del__(self):
        self.clock.close()


def connect(model, gpus):
    details = TensorRtEngine("engine", "1.2.1", None, gpus, 4, "float32", int(model.step_ms * 2.5e9))
    entry = EngineEntry("model", None, ".", "none", 4, 8192, details, {"max_num_tokens": STEP_TOKENS})
    return BlsEngine(entry, model, 1)


def speedup(lengths, draft_tokens=None, options=None, waves=1, **hardware):
    """Against plain decoding, on a new server that is sent these requests `waves` times."""

    def rate(drafts):
        server = Server(**hardware)
        return np.mean([server.rates(lengths, draft_tokens=drafts, **options or {}) for _ in range(waves)])

    return rate(draft_tokens) / rate(0)


if __name__ == "__main__":
    for length, load in ((SHORT, 1), (SHORT, 2), (SHORT, 8), (LONG, 4), (LONG, 8), (LONG, 16)):
        figures = [speedup([length] * load, k, waves=3, shares_gpu=gpu) for gpu in (True, False) for k in (4, None)]
        print(f"| {load} | {length:,} |", *(f"{figure:.2f}x |" for figure in figures))
