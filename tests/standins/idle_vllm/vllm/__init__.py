"""vLLM's engine with its work left out, to time ours. The tests of the backend use the real one.

A step sleeps for STANDIN_STEP_US, and then gives each request three tokens, two of them accepted from a draft of four.
"""

import itertools
import os
import random
import sys
import time
from types import SimpleNamespace as Record

EngineArgs = dict
_MODULES = {
    "exceptions": Record(VLLMValidationError=ValueError),
    "inputs": Record(tokens_input=lambda tokens, cache_salt: tokens),
    "lora": Record(),
    "lora.request": Record(LoRARequest=None),
    "sampling_params": Record(RequestOutputKind=Record(DELTA=1), SamplingParams=Record, StructuredOutputsParams=None),
}
sys.modules |= {f"vllm.{name}": module for name, module in _MODULES.items()}


class LLMEngine:
    def __init__(self):
        self._requests, self._seconds = {}, int(os.environ["STANDIN_STEP_US"]) / 1e6
        draw = random.Random(0).paretovariate  # As in real text, a few tokens are common and most are rare.
        self._tokens = itertools.cycle([[200 + int(draw(0.3)) % 48_000 for _ in range(3)] for _ in range(2**16)])
        scheduler = Record(requests=self._requests, has_requests=self._requests.__len__, get_kv_cache_usage=float)
        core = Record(scheduler=scheduler, batch_queue=None, model_executor=Record(register_failure_callback=id))
        self.engine_core = Record(engine_core=core, last_step_model_executed=True)
        self.vllm_config = Record(cache_config=Record(kv_cache_size_tokens=2**20))

    @classmethod
    def from_engine_args(cls, arguments):
        return cls()

    def add_request(self, name, prompt, params, lora_request):
        output = Record(token_ids=[], finish_reason=None, logprobs=None)
        self._requests[name] = Record(
            sampling_params=Record(all_stop_token_ids=set()),
            spec_decode_metrics=Record(per_step_drafted=[], per_step_accepted=[]),
            result=Record(request_id=name, outputs=[output], prompt_logprobs=None, num_cached_tokens=0, finished=False),
            steps=params.max_tokens // 3,
        )
        return name

    def abort_request(self, names):
        del self._requests[names[0]]

    def step(self):
        time.sleep(self._seconds)
        results = []
        for name, request in list(self._requests.items()):
            counts, result = request.spec_decode_metrics, request.result
            counts.per_step_drafted.append(4)
            counts.per_step_accepted.append(2)
            result.outputs[0].token_ids = next(self._tokens)
            if len(counts.per_step_drafted) == request.steps:
                result.outputs[0].finish_reason, result.finished = "length", True
                del self._requests[name]
            results.append(result)
        return results
