"""Requests and responses as Triton's protobuf messages, for both clients."""

import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from ..runtime.api.errors import (
    AccessDenied,
    InvalidRequest,
    ServerError,
    SpecserveError,
    Unavailable,
    UnsupportedOption,
    brief,
)
from ..runtime.api.options import OPTIONS, Options
from ..runtime.api.results import Chunk, DraftNode, Round, Speculation, Usage
from ..runtime.api.wire import (
    DESCRIBE_ID,
    HEALTH_CHECK_ID,
    INDEX_OUTPUTS,
    read_logprobs,
    read_tool_calls,
    with_sampling_defaults,
)
from ..runtime.api.wire_errors import read_error

Prompt = str | Sequence[Mapping[str, Any]]

# On a gRPC stream, Triton's own errors have no code, so only their words tell them apart. These mean that
# the server is starting, stopping or dying.
_NOT_SERVING = ("Server not ready", "no available versions", "not at ready state", "Stub process", "CANCELLED")
_UNKNOWN_INPUT = re.compile(r"unexpected inference input '(\w+)'")
_LEAST_TOP_P = 2.0**-126  # In 32 bits a smaller one could become 0, which means no cut at all.


class GenerateOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`, for type checkers. None is the same as leaving one out."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    draft_tokens: int | None
    end_id: int | None
    reuse_prefix: bool | None
    input_ids: Sequence[int] | None
    min_p: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    penalize_prompt: bool | None
    stop_token_ids: Sequence[int] | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: dict[str, Any] | type | str | None
    regex: str | None
    grammar: str | None
    choice: Sequence[str] | None
    tools: Sequence[dict[str, Any]] | None
    tool_choice: str | dict[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: dict[str, Any] | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    cache_salt: str | None
    timeout: float | None


def encode_request(prompt: Prompt, options: GenerateOptions, stream: bool) -> Any:
    """Check a request and build its message, all but the model's name."""
    request = encode_options(options, stream)
    if isinstance(prompt, str):
        add_input(request, "text_input", "BYTES", [prompt])
    else:
        add_input(request, "messages", "BYTES", [_messages_json(prompt)])
    return request


def encode_options(options: GenerateOptions, stream: bool) -> Any:
    """A request that still lacks its prompt."""
    given = _given(options)
    checked = Options(**given)
    given["max_tokens"] = checked.max_tokens  # No server's own default may cut the answer.
    # These are sent explicitly, so that a server with TensorRT-LLM's sampling defaults reads them the same way.
    if given.keys() & {"temperature", "top_k", "top_p"}:
        given |= {"temperature": checked.temperature, "top_p": max(checked.nucleus, _LEAST_TOP_P)}
    request = service_pb2.ModelInferRequest()
    for name, value in given.items():
        option = OPTIONS[name]
        if values := value if option.type.max_items else [value]:
            add_input(request, option.tensor, option.type.datatype, values)
    add_input(request, "stream", "BOOL", [stream])
    add_input(request, "return_num_input_tokens", "BOOL", [True])
    add_input(request, "return_num_output_tokens", "BOOL", [True])
    return request


def task_request(task: str, prompt: Prompt, options: GenerateOptions) -> Any:
    """A request that only tokenizes or detokenizes."""
    request = encode_request(prompt, options, stream=False)
    add_input(request, "task", "BYTES", [task])
    return request


def health_request() -> Any:
    request = encode_request("Hello", {"max_tokens": 1, "end_id": -1}, stream=False)
    request.id = HEALTH_CHECK_ID
    return request


def describe_request() -> Any:
    request = health_request()
    request.id = DESCRIBE_ID
    return request


def check_request(
    prompt: Prompt, options: GenerateOptions, sampling_defaults: str = "specserve"
) -> tuple[Any, Options]:
    """Check and convert a request as a server would, for a client that runs the models itself."""
    encode_request(prompt, options, stream=False)
    values = with_sampling_defaults(_given(options), sampling_defaults)
    return prompt if isinstance(prompt, str) else json.loads(_messages_json(prompt)), Options(**values)


def denial(message: str) -> AccessDenied | None:
    if "is restricted, expecting header" not in message:
        return None
    return AccessDenied("The server refused the secret, or there was none. Pass secret=, or set SPECSERVE_SECRET.")


def is_last(response: Any) -> bool:
    """Whether it ends a choice.

    After a request's last response, the stream must be read to its end. Cancelling it can leak a descriptor in Triton.
    """
    if response.error_message:
        return read_error(response.error_message) is not None
    return any(tensor.name == "finish_reason" for tensor in response.infer_response.outputs)


def response_indexes(response: Any) -> tuple[int, int]:
    """Which prompt a response is for, and which of its choices. A request with one choice is not told."""
    message = response.infer_response
    found = {
        tensor.name: int.from_bytes(message.raw_output_contents[place], "little")
        for place, tensor in enumerate(message.outputs)
        if tensor.name in INDEX_OUTPUTS
    }
    prompt, choice = (found.get(name, 0) for name in INDEX_OUTPUTS)
    return prompt, choice


def decode_response(response: Any) -> Chunk:
    if response.error_message:
        raise _error_from(response.error_message)
    message = response.infer_response
    values = {
        tensor.name: _values(tensor.datatype, raw)
        for tensor, raw in zip(message.outputs, message.raw_output_contents, strict=True)
    }
    one = {name: items[0] for name, items in values.items() if items}
    chunk = Chunk(
        one["text_output"],
        values["output_ids"],
        prompt_tokens=one.get("num_input_tokens"),
        reasoning=one.get("reasoning_output", ""),
        tool_calls=read_tool_calls(one["tool_calls"]) if "tool_calls" in one else [],
        logprobs=read_logprobs(one["token_logprobs"]) if "token_logprobs" in one else [],
        prompt_logprobs=read_logprobs(one["prompt_token_logprobs"]) if "prompt_token_logprobs" in one else [],
    )
    if "round_draft_source" in one:
        counts = one["round_draft_tokens"], one["round_accepted_draft_tokens"], one.get("round_accepted_characters", 0)
        chunk = replace(chunk, round=Round(one["round_draft_source"], *counts, _tree(values)))
    if "finish_reason" not in one:
        return chunk
    return replace(
        chunk,
        finish_reason=one["finish_reason"],
        usage=Usage(
            one.get("num_input_tokens", 0),
            one["num_output_tokens"],
            one.get("num_cached_tokens"),
            one.get("num_reasoning_tokens", 0),
        ),
        speculation=Speculation(one["num_rounds"], one["total_draft_tokens"], one["total_accepted_draft_tokens"]),
        seed=one["seed_used"],
    )


def _tree(values: Mapping[str, Any]) -> tuple[DraftNode, ...]:
    numbers, sources = values.get("round_tree", []), values.get("round_tree_sources", [])
    return tuple(map(DraftNode, numbers[0::3], sources, map(bool, numbers[1::3]), numbers[2::3]))


def _given(options: GenerateOptions) -> dict[str, Any]:
    known = [*OPTIONS, "timeout"]
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(known)}."
            raise UnsupportedOption(f"{name} is not a supported option. {hint}", param=name)
    if isinstance(choice := options.get("choice"), (list, tuple)) and not choice:
        raise InvalidRequest("choice is empty, so no answer could fit. Give at least one string.", param="choice")
    return {
        name: OPTIONS[name].type.from_caller(value)
        for name, value in options.items()
        if value is not None and name != "timeout"
    }


def _messages_json(messages: object) -> str:
    if not isinstance(messages, (list, tuple)):
        raise InvalidRequest(
            f"The prompt is {brief(messages)}, but must be a str or a list of messages.", param="messages"
        )
    try:
        return json.dumps([dict(m) if isinstance(m, Mapping) else m for m in messages], ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"messages must hold only plain JSON data: {error}.", param="messages") from error


def add_input(request: Any, name: str, datatype: str, values: Sequence[Any]) -> None:
    request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
    if datatype != "BYTES":
        request.raw_input_contents.append(np.array(values, triton_to_np_dtype(datatype)).tobytes())
        return
    try:
        encoded = [value.encode() for value in values]
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} holds a lone surrogate, which is not valid Unicode.", param=name) from error
    request.raw_input_contents.append(serialize_byte_tensor(np.array(encoded, object)).item())


def _values(datatype: str, raw: bytes) -> list[Any]:
    if datatype == "BYTES":
        return [item.decode() for item in deserialize_bytes_tensor(raw)]
    return list(np.frombuffer(raw, triton_to_np_dtype(datatype)).tolist())


def _error_from(message: str) -> SpecserveError:
    if error := read_error(message) or denial(message):
        return error
    if "unknown model" in message and "not found" in message:
        return InvalidRequest(f"{message}. Check model=, or leave it out if the server holds only one.", param="model")
    if found := _UNKNOWN_INPUT.search(message):
        return UnsupportedOption(
            f"{found[1]} is newer than this server's repository. Build it again with this release.", param=found[1]
        )
    if any(words in message for words in _NOT_SERVING):
        return Unavailable(f"The server is starting or stopping ({message}). Try again.")
    return ServerError(message)
