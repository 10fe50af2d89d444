"""Runs in vLLM's Python. For each case it has vLLM validate the arguments and, if it has prompts, answer them.

Importing vLLM is most of the cost of a start, so each case is a fork of this process.
"""

import json
import multiprocessing
import sys
import traceback

from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

from vllm import LLM, EngineArgs, SamplingParams


def attempt(case):
    try:
        config = EngineArgs(**json.loads(json.dumps(case["arguments"]))).create_engine_config()
        speculation = config.speculative_config
        result = {"drafter": speculation and speculation.draft_model_config.architecture}
        result["quantization"] = config.model_config.quantization
        return result | ({"answers": answers(case)} if case.get("batches") else {})
    except Exception:
        return {"error": traceback.format_exc()}


def answers(case):
    engine = LLM(**case["arguments"])
    settings = SamplingParams(temperature=0, max_tokens=case["count"], logprobs=0, detokenize=False)
    batches = ([{"prompt_token_ids": prompt} for prompt in batch] for batch in case["batches"])
    return [summary(output) for batch in batches for output in engine.generate(batch, settings, use_tqdm=False)]


def summary(output):
    (answer,) = output.outputs
    return {
        "tokens": list(answer.token_ids),
        "logprobs": [row[token].logprob for token, row in zip(answer.token_ids, answer.logprobs, strict=True)],
        "cached": output.num_cached_tokens,
        "drafted": sum(answer.spec_decode_metrics.per_step_drafted),
        "accepted": sum(answer.spec_decode_metrics.per_step_accepted),
    }


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    load_general_plugins()
    import vllm.v1.worker.cpu_worker  # noqa: F401

    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM again for each architecture.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps({name: pool.apply_async(attempt, [case]).get(300) for name, case in cases.items()}))
