"""Runs in vLLM's environment. For each case, it starts an engine and returns the logits of the head's first draft.

A case has the engine's `arguments`, a `prompt`, and the tokens that `follow` it. The target is made to choose the first
of those and the head the others, so that the logits can be compared with those that a trainer gives for a fixed text.
"""

import json
import sys

import torch

from vllm import LLM, SamplingParams


def first_draft(arguments, prompt, follow):
    llm = LLM(**arguments | {"kernel_config": {"enable_jit_warmup": False}})
    speculator = llm.llm_engine.model_executor.driver_worker.worker.model_runner.speculator
    seen, wanted = [], follow[1:]

    def recorded(logits):
        seen.extend(row[row.isfinite()].tolist() for row in logits)  # Tokens beyond a trimmed vocabulary have -inf.
        if not wanted:
            return logits
        return torch.zeros_like(logits).index_fill(1, torch.tensor(wanted.pop(0)), 1)

    if arguments["speculative_config"]["method"] == "dspark":
        sample = speculator._sample_logits
        speculator._sample_logits = lambda logits, *more, **keys: sample(recorded(logits), *more, **keys)
    else:
        compute = speculator.compute_draft_logits
        speculator.compute_draft_logits = lambda *more, **keys: recorded(compute(*more, **keys))
    sampling = SamplingParams(temperature=0, max_tokens=16, allowed_token_ids=follow[:1], detokenize=False)
    llm.llm_engine.add_request("only", {"prompt_token_ids": prompt}, sampling)
    llm.llm_engine.step()
    llm.llm_engine.engine_core.shutdown()
    return seen


if __name__ == "__main__":
    print(json.dumps({name: first_draft(**case) for name, case in json.load(sys.stdin).items()}))
