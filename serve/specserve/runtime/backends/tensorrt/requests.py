"""The tensors of one call to a `tensorrtllm` model.

No end id is sent. The backend takes only one, leaves it out of its answer and gives no finish reason, so the loop looks
for the end tokens instead.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...api.errors import UnsupportedOption, brief
from ...api.manifest import TensorRtEngine
from ...api.options import Options
from ...api.tokens import Mask, TokenRequest

_TEMPERATURE_GUARD = 1e-6  # The engine adds this to any temperature but 1.
Tensors = dict[str, NDArray[Any]]
Ids = NDArray[np.int32]  # a whole sequence
SEQUENCE = ("input_ids", "input_lengths")
OUTPUTS = ["output_ids", "sequence_length"]  # The backend fails a request that does not ask for both.
_MAX_TOP_K = 1024  # The engine clips a larger top_k, with only a line in its log.
_IMPOSSIBLE = -1e4  # a logit whose probability is exactly 0, and which fits in float16
_spare_logits: defaultdict[tuple[int, str], list[NDArray[Any]]] = defaultdict(list)  # by width and type


def check_options(options: Options, vocab_size: int) -> None:
    if not options.greedy and _MAX_TOP_K < options.top_k < vocab_size:
        raise UnsupportedOption(
            f"top_k is {options.top_k}, but this server takes at most {_MAX_TOP_K}, or 0 for all.", param="top_k"
        )


def generation(request: TokenRequest, engine: TensorRtEngine, tokens: Ids, count: int, greedy: bool) -> Tensors:
    """Ask for `count` tokens after `tokens`."""
    options = request.options
    tensors: Tensors = {
        "input_ids": tokens[None],
        "input_lengths": np.array([[len(tokens)]], np.int32),
        "request_output_len": scalar(count, np.int32),
    }
    if greedy:
        tensors["runtime_top_k"] = scalar(1, np.int32)
    else:
        tensors["seed"] = _round_seed(request.seed, engine.triton_model, len(tokens))
        tensors |= _truncation(options, engine.padded_vocab_size)
    if options.effective_temperature != 1:
        tensors["temperature"] = scalar(options.effective_temperature, np.float32)
    if options.penalized:
        counting_the_prompt = () if request.penalty_start else ("presence_penalty", "frequency_penalty")
        for name in ("repetition_penalty", *counting_the_prompt):
            tensors[name] = scalar(getattr(options, name), np.float32)
    if options.cache_salt:
        tensors |= _scope(options.cache_salt, len(tokens))
    # The engine's own min_tokens would restart in each round, and knows only one end token.
    ends = request.end_ids if len(tokens) < request.min_length else ()
    if ends and (known := sorted(token for token in ends if token < engine.padded_vocab_size)):
        tensors |= ban(known)
    return tensors


def has_nucleus(options: Options) -> bool:
    return not options.greedy and options.nucleus < 1


def one_token(request: TokenRequest, engine: TensorRtEngine, tokens: Ids) -> Tensors:
    """Ask for the next token, which will be the first in the engine's response.

    Without drafts, the engine gives the token that crosses top_p only the part of its probability that lies below the
    threshold. A verification gives it all, and has the right distribution whatever is proposed.
    """
    if has_nucleus(request.options):
        return verification(request, engine, tokens, tokens[-1:].tolist())
    return generation(request, engine, tokens, 1, request.options.greedy)


def masked_token(request: TokenRequest, engine: TensorRtEngine, tokens: Ids) -> Tensors:
    """Ask for one token, which may replace one that a grammar did not allow.

    The seed that drew that one would give the same random number, which is known to have chosen an illegal token.
    """
    seed = _round_seed(request.seed, f"{engine.triton_model} masked", len(tokens))
    return one_token(request, engine, tokens) | {"seed": seed}


def ban(tokens: ArrayLike) -> Tensors:
    return {"bad_words_list": _words(tokens)}


def endings(request: TokenRequest) -> Tensors:
    """End a stream at an end token, which as a stop word is still sent. The backend leaks memory at each `stop`."""
    return {"stop_words_list": _words(sorted(request.end_ids))} if request.end_ids else {}


def _words(tokens: ArrayLike) -> NDArray[np.int32]:
    """Each token is a word. The second row says where each word ends."""
    words = np.asarray(tokens)
    return np.array([[words, np.arange(1, len(words) + 1)]], np.int32)


def verification(request: TokenRequest, engine: TensorRtEngine, tokens: Ids, proposal: Sequence[int]) -> Tensors:
    tensors = generation(request, engine, tokens, len(proposal) + 1, request.options.greedy)
    tensors["draft_input_ids"] = np.array([proposal], np.int32)
    return tensors


@contextmanager
def with_draft_logits(tensors: Tensors, engine: TensorRtEngine) -> Iterator[Tensors]:
    """Complete a verification that samples, for the length of its call.

    Given ids alone, the engine redraws from its whole distribution after a rejection, which favours the draft. Our
    drafts are deterministic, so their distribution is one-hot. The rows take megabytes, so they are used again
    instead of being filled for each round.
    """
    proposal, spares = tensors["draft_input_ids"][0], _spare_logits[engine.padded_vocab_size, engine.logits_dtype]
    try:
        logits = spares.pop()
    except IndexError:
        logits = None
    if logits is None or len(logits) < len(proposal):
        logits = np.full((len(proposal), engine.padded_vocab_size), _IMPOSSIBLE, engine.logits_dtype)
    hot = np.arange(len(proposal)), proposal
    logits[hot] = 0
    try:
        yield tensors | {"draft_logits": logits[None, : len(proposal)]}
    finally:
        logits[hot] = _IMPOSSIBLE
        spares.append(logits)


def is_sampled_verification(tensors: Tensors) -> bool:
    return "draft_input_ids" in tensors and "seed" in tensors


def stop() -> Tensors:
    """Stop the request that has the same id. Triton requires the other two tensors, but they are not read."""
    zero = scalar(0, np.int32)
    return {"stop": scalar(True, np.bool_), "input_lengths": zero, "request_output_len": zero}


def tokens_in(outputs: Tensors) -> list[int]:
    """The tokens of one response. The answer to a stop has no outputs."""
    return list(outputs["output_ids"].ravel()[: outputs["sequence_length"].item()].tolist()) if outputs else []


@functools.lru_cache(maxsize=256)
def scalar(value: float, dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.array([[value]], dtype)
    array.flags.writeable = False  # It is shared, and so is the tensor that is made of it.
    return array


def _truncation(options: Options, width: int) -> Tensors:
    # If a call has neither top_k nor top_p, the engine is greedy whatever the temperature.
    if 0 < options.top_k <= _MAX_TOP_K:
        top_k = scalar(options.top_k, np.int32)
        return {"runtime_top_k": top_k, "runtime_top_p": scalar(options.nucleus, np.float32)}
    # If its running sum never reaches top_p, the kernel writes one entry past a row whose width is
    # not a multiple of its block size, and that entry is another request's.
    return {"runtime_top_p": scalar(min(options.nucleus, 0.9999 if width % 256 else 1.0), np.float32)}


def _scope(salt: str, length: int) -> Tensors:
    """Keep a call's cached blocks apart from those of other salts. The backend has no input for upstream's salt.

    A block is found by its tokens' ids and extra ids, and only through the blocks before it, so marking the first token
    is enough. The others must have 0, which the engine gives to the tokens that it generates. Extra ids are read only
    beside a prompt table, and an engine that was built without room for such a table never looks into it.
    """
    extra_ids = np.zeros((1, length), np.uint64)
    extra_ids[0, 0] = _hashed(salt) or 1
    return {"prompt_embedding_table": np.zeros((1, 1, 1), np.float16), "prompt_table_extra_ids": extra_ids}


def _round_seed(seed: int, model: str, position: int) -> NDArray[Any]:
    """The engine resets its generator for every call, so one seed would repeat the same draws."""
    return np.array([[_hashed(f"{seed} {model} {position}")]], np.uint64)


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def check_bias(request: TokenRequest, engine: TensorRtEngine, takes_bias: bool) -> None:
    """Refuse options that need a bias which the target cannot take. A draft can run without the bias."""
    options, penalty = request.options, _sparing_penalty(request)
    if not takes_bias and (name := "logit_bias" if options.biases else penalty):
        raise UnsupportedOption(
            f"{name} is {brief(getattr(options, name))}, which needs a bias on the logits, and TensorRT-LLM takes none "
            f"where {len(engine.gpus)} GPUs do not split the vocabulary evenly. "
            "Leave it out, or build with another tensor_parallel.",
            param=name,
        )
    # The repetition penalty would scale the bias up or down, by the sign of a logit that we never see.
    if penalty and options.repetition_penalty != 1:
        raise UnsupportedOption(
            f"repetition_penalty is {options.repetition_penalty:g}, which the tensorrt backend cannot combine with a "
            f"{penalty} that does not count the prompt. Leave one of the two out.",
            param="repetition_penalty",
        )


def bias_tensors(request: TokenRequest, width: int, takes_bias: bool, tokens: Ids, mask: Mask | None) -> Tensors:
    """The bias for a call that continues `tokens`. `width` is the engine's padded vocabulary size.

    It carries logit_bias, a grammar's mask, and penalties that spare the prompt. The engine adds the bias, divides by
    the temperature, applies the repetition penalty, and then subtracts the other two. Those count the whole input,
    because the Triton backend has no tensor for the executor's `prompt_ignore_length`. So where they must count only
    the output, the bias takes their place.
    """
    options, penalty = request.options, _sparing_penalty(request)
    if mask is not None:  # An engine's vocabulary may be wider than its model's.
        mask = np.pad(mask, (0, width - len(mask)))
    if not takes_bias:
        return {} if mask is None else ban(np.flatnonzero(~mask))
    if mask is None and not options.biases and not penalty:
        return {}
    bias = np.zeros(width, np.float32)
    for token, gain in options.biases.items():
        if token < width:  # A draft's vocabulary may be narrower.
            bias[token] = gain
    if penalty:
        written, counts = np.unique(tokens[request.penalty_start :], return_counts=True)
        temperature = options.effective_temperature
        divisor = temperature + _TEMPERATURE_GUARD * (temperature != 1)
        bias[written] -= (options.presence_penalty + options.frequency_penalty * counts) * divisor
    if mask is not None:
        bias[~mask] = -np.inf  # Infinity survives any temperature. The engine clamps it to its type's minimum.
    return {"embedding_bias": bias[None]}


def _sparing_penalty(request: TokenRequest) -> str | None:
    """The name of a penalty that is set and must not count the prompt."""
    names = ("presence_penalty", "frequency_penalty") if request.penalty_start else ()
    return next((name for name in names if getattr(request.options, name)), None)
