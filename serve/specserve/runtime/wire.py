"""The public model's tensors, as plain arrays: reading a request, and writing a response."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidRequest, brief
from .options import MAX_INPUT_IDS, MAX_STOP_STRINGS, Options
from .results import Chunk

Tensors = dict[str, NDArray[Any]]

MAX_TEXT_BYTES = 16 * 2**20
HEALTH_CHECK_ID = "specserve-health"  # a request with this id is a probe

# Option -> its tensor and Triton data type. `stop` travels as `stop_words`.
SCALAR_OPTIONS = {
    "max_tokens": ("max_tokens", "INT32"),
    "min_tokens": ("min_tokens", "INT32"),
    "temperature": ("temperature", "FP32"),
    "top_k": ("top_k", "INT32"),
    "top_p": ("top_p", "FP32"),
    "seed": ("seed", "UINT64"),
    "repetition_penalty": ("repetition_penalty", "FP32"),
    "presence_penalty": ("presence_penalty", "FP32"),
    "frequency_penalty": ("frequency_penalty", "FP32"),
    "draft_tokens": ("num_draft_tokens", "INT32"),
    "end_id": ("end_id", "INT32"),
    "reuse_prefix": ("reuse_prefix", "BOOL"),
}

# Features of upstream's tensorrt_llm_bls that we lack, and the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "bad_words": b"",
    "beam_width": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "use_draft_logits": False,
    "return_log_probs": False,
    "return_context_logits": False,
    "return_generation_logits": False,
    "return_perf_metrics": False,
    "guided_decoding_guide_type": b"",
    "guided_decoding_guide": b"",
    "decoder_text_input": b"",
    "embedding_bias_words": b"",
    "image_url_input": b"",
    # Any value of these asks for something.
    **dict.fromkeys(("embedding_bias_weights", "lora_task_id", "lora_weights", "lora_config")),
    **dict.fromkeys(("image_input", "image_bytes_input", "image_sizes_input", "video_bytes_input")),
    **dict.fromkeys(("prompt_embedding_table", "prompt_vocab_size", "prompt_table_extra_id")),
}
_INSTEAD = {
    "return_perf_metrics": " The last response has total_draft_tokens and total_accepted_draft_tokens without it.",
}
# A request has one prompt and one answer, so upstream's outputs that tell them apart are always 0.
INDEX_OUTPUTS = {name: np.zeros((1, 1), np.int32) for name in ("batch_index", "sequence_index")}


@dataclass(frozen=True)
class WireRequest:
    prompt: Any  # raw text, or messages that are not yet checked
    options: Options
    stream: bool
    echo: bool
    count_input: bool
    count_output: bool
    timeout: float | None = None


def read_request(
    tensors: Tensors, parameters: Mapping[str, object], sampling_defaults: str = "specserve"
) -> WireRequest:
    _refuse_unsupported(tensors, parameters)
    values = {option: tensors[name].item() for option, (name, _) in SCALAR_OPTIONS.items() if name in tensors}
    if sampling_defaults == "tensorrt_llm":  # there, 0 is the same as leaving top_k or top_p out
        values = {"temperature": 1.0} | values | ({} if values.get("top_k") or values.get("top_p") else {"top_k": 1})
    # More than the limit is an error whatever they are, so a huge list is never decoded in full.
    words = tensors.get("stop_words", np.empty(0)).ravel()
    if len(words) > MAX_STOP_STRINGS:
        raise InvalidRequest(f"stop_words has {len(words)} strings; send at most {MAX_STOP_STRINGS}.")
    ids = tensors.get("input_ids", np.empty(0)).ravel()
    if len(ids) > MAX_INPUT_IDS:
        raise InvalidRequest(f"input_ids has {len(ids)} tokens; send at most {MAX_INPUT_IDS}.")
    timeout = tensors["timeout_seconds"].item() if "timeout_seconds" in tensors else None
    if timeout is not None and not 0 < timeout < np.inf:
        raise InvalidRequest(f"timeout_seconds is {timeout}, but must be a positive number.")
    stop = tuple(_text(word, "stop_words") for word in words if word)

    def flag(name: str, default: bool = False) -> bool:
        return bool(tensors[name].item()) if name in tensors else default

    return WireRequest(
        prompt=_prompt(tensors),
        options=Options(**values, stop=stop, input_ids=tuple(ids.tolist())),
        stream=flag("stream"),
        echo=not flag("exclude_input_in_output", default=True),
        count_input=flag("return_num_input_tokens"),
        count_output=flag("return_num_output_tokens"),
        timeout=timeout,
    )


def write_chunk(chunk: Chunk, request: WireRequest) -> Tensors:
    # Like upstream's, the strings have no batch dimension; Triton's OpenAI frontend relies on that.
    tensors: Tensors = {
        "text_output": np.array([chunk.text.encode()], dtype=object),
        "output_ids": np.array([chunk.token_ids], dtype=np.int32),
    }
    if request.count_input and chunk.prompt_tokens:
        tensors["num_input_tokens"] = np.array([[chunk.prompt_tokens]], dtype=np.int32)
    if chunk.round:
        tensors["round_draft_tokens"] = np.array([[chunk.round.drafted]], dtype=np.int32)
        tensors["round_accepted_draft_tokens"] = np.array([[chunk.round.accepted]], dtype=np.int32)
        tensors["round_accepted_characters"] = np.array([[chunk.round.accepted_characters]], dtype=np.int32)
        tensors["round_draft_source"] = np.array([chunk.round.source.encode()], dtype=object)
    if chunk.finish_reason and chunk.usage and chunk.speculation:
        counts = {
            "num_rounds": chunk.speculation.rounds,
            "total_draft_tokens": chunk.speculation.drafted,
            "total_accepted_draft_tokens": chunk.speculation.accepted,
        }
        if request.count_output:
            counts["num_output_tokens"] = chunk.usage.completion_tokens
        tensors |= {name: np.array([[count]], dtype=np.int32) for name, count in counts.items()}
        tensors["finish_reason"] = np.array([chunk.finish_reason.encode()], dtype=object)
        tensors["seed_used"] = np.array([[chunk.seed]], dtype=np.uint64)
    return tensors


def _refuse_unsupported(tensors: Tensors, parameters: Mapping[str, object]) -> None:
    # Triton's /generate routes turn every key that is not a tensor into a parameter.
    for name in parameters:
        if not name.startswith("triton_"):
            raise InvalidRequest(f"{brief(name)} is not an input of this model. Check its spelling.")
    if batched := [name for name, tensor in tensors.items() if len(tensor) != 1]:
        name = "text_input" if "text_input" in batched else batched[0]
        raise InvalidRequest(f"{name} is a batch of {len(tensors[name])}. Send one prompt in each request.")
    for name, tensor in tensors.items():
        if name in _NEUTRAL and any(value != _NEUTRAL[name] for value in tensor.flat):
            shown = brief(tensor.item() if tensor.size == 1 else tensor.flat[:8].tolist())
            raise InvalidRequest(f"{name} is {shown}, which is not supported. Leave it out.{_INSTEAD.get(name, '')}")


def _prompt(tensors: Tensors) -> Any:
    if "input_ids" in tensors and not tensors.keys() & {"text_input", "messages"}:
        return ""
    if ("text_input" in tensors) == ("messages" in tensors):
        raise InvalidRequest("Send exactly one of text_input (raw text) and messages (a JSON list).")
    if "text_input" in tensors:
        return _text(tensors["text_input"].item(), "text_input")
    try:
        messages = json.loads(_text(tensors["messages"].item(), "messages"))
    except RecursionError:
        raise InvalidRequest("messages is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise InvalidRequest(f"messages is not valid JSON: {error}.") from error
    if not isinstance(messages, list):
        raise InvalidRequest(f"messages is {brief(messages)}, but must be a JSON list of messages.")
    return messages


def _text(data: bytes, name: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidRequest(f"{name} has {len(data)} bytes; send at most {MAX_TEXT_BYTES}.")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} is not valid UTF-8 at byte {error.start}. Encode it as UTF-8.") from error
