"""A request in vLLM's terms. Options that vLLM would take in another sense are converted, or refused."""

from typing import Any

from ...api.errors import UnsupportedOption
from ...api.options import Options
from ...api.tokens import TokenRequest

_COLDEST, _HOTTEST = 0.01, 2.0  # vLLM raises a lower temperature to the first, and refuses one above the second.
_LARGEST_PENALTY = 2.0


def vllm_request(request: TokenRequest) -> dict[str, Any]:
    """The keywords of `host.Stepper._add`, apart from the grammar."""
    options = request.options
    if options.logprobs is not None and request.constraint:
        param = request.constraint.param
        raise _refusal("logprobs", options, f"vLLM takes them after the mask of {param}. Leave one of the two out.")
    skips_cache = request.is_probe or not options.reuse_prefix or options.prompt_logprobs is not None
    return {
        "prompt": list(request.prompt),
        "salt": options.cache_salt,
        "adapter": options.adapter,
        "max_tokens": max(request.max_tokens, 1),  # A request for the prompt's log probabilities may ask for none.
        "min_tokens": min(options.min_tokens, request.max_tokens),
        "stop_token_ids": sorted(request.end_ids),
        "logit_bias": options.biases or None,
        "logprobs": options.logprobs,
        "prompt_logprobs": options.prompt_logprobs,
        "skip_reading_prefix_cache": skips_cache,
        **_draw(options, request.seed),
        **_penalties(options),
    }


def _draw(options: Options, seed: int) -> dict[str, Any]:
    if options.greedy:
        return {"temperature": 0.0}
    if options.temperature > _HOTTEST:
        raise _refusal("temperature", options, f"vLLM takes at most {_HOTTEST:g}. Lower it.")
    cuts = {"top_k": options.top_k, "top_p": options.nucleus, "min_p": options.min_p}
    # One seed in a step turns vLLM's fused sampler off for all of it, so only a caller's own is passed on.
    given = None if options.seed is None else seed % 2**63
    return {"temperature": max(options.temperature, _COLDEST), "seed": given, **cuts}


def _penalties(options: Options) -> dict[str, float]:
    """vLLM subtracts a penalty before it divides by the temperature, and every other backend does so afterwards."""
    temperature = options.effective_temperature if options.greedy else max(options.temperature, _COLDEST)
    penalties = {name: getattr(options, name) * temperature for name in ("presence_penalty", "frequency_penalty")}
    for name, value in penalties.items():
        if value and options.penalize_prompt:
            raise _refusal(name, options, "vLLM counts only the answer's tokens in it. Set penalize_prompt to false.")
        if abs(value) > _LARGEST_PENALTY:
            most = _LARGEST_PENALTY / temperature
            raise _refusal(
                name, options, f"at this temperature vLLM takes only {-most:g} to {most:g}. Keep within that."
            )
    return penalties | {"repetition_penalty": options.repetition_penalty}


def _refusal(name: str, options: Options, reason: str) -> UnsupportedOption:
    return UnsupportedOption(f"{name} is {getattr(options, name):g}, but {reason}", param=name)
