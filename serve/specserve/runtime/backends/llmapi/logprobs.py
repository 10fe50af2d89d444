"""Log probabilities from the LLM API, for the requests where they are the model's own."""

from collections.abc import Mapping
from typing import Any

from tensorrt_llm import SamplingParams

from ...api.errors import ServerError, UnsupportedOption
from ...api.tokens import Logprobs, TokenRequest
from .speculation import Speculation


def check_logprobs(request: TokenRequest, speculation: Speculation) -> None:
    if request.options.logprobs is not None and (obstacle := _obstacle(request, speculation)):
        raise UnsupportedOption(
            f"logprobs is {request.options.logprobs}, but on the llmapi backend {obstacle}", param="logprobs"
        )


def read_logprobs(token: int, entries: Mapping[int, Any], alternatives: int, greedy: bool) -> Logprobs:
    """`entries` has the likeliest tokens, and from 1.3 on also the chosen one."""
    ranked = sorted(((each, float(entry.logprob)) for each, entry in entries.items()), key=lambda p: (-p[1], p[0]))
    if token in entries:
        return [(token, float(entries[token].logprob)), *ranked[:alternatives]]
    if greedy and ranked:  # It tied with the best, and the two searches broke the tie differently.
        return [(token, ranked[0][1]), *ranked[:alternatives]]
    raise ServerError(f"TensorRT-LLM gave no log probability for token {token}. Leave logprobs out.")


def _obstacle(request: TokenRequest, speculation: Speculation) -> str | None:
    options = request.options
    if speculation.in_one_engine:
        return (
            "this TensorRT-LLM gives none while it speculates. "
            "Leave it out, or build with no draft and with prompt_lookup: false."
        )
    # Both of these change the logits in place, before even the "raw" log probabilities are taken.
    if request.constraint:
        return f"they would come after the mask of {request.constraint.param}. Leave one of the two out."
    if options.penalized:
        return "they would come after the penalties. Leave it out, or the penalties."
    # Rejection sampling replaces the token whose log probability was recorded.
    with_draft = speculation.source == "model"
    if not options.greedy and (with_draft or not hasattr(SamplingParams, "logprobs_mode")):
        return "this TensorRT-LLM gives none for a sampled token. Use temperature 0, or another backend."
    return None
