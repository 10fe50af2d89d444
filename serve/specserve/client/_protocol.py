"""Requests and responses as Triton's protobuf messages, for both clients."""

import difflib
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
    read_error,
)
from ..runtime.api.options import OPTIONS, Options
from ..runtime.api.outputs import INDEX_OUTPUTS, read_chunk
from ..runtime.api.results import Chunk
from ..runtime.api.wire import HEALTH_CHECK_ID, STOP_TASK, STOPPABLE_PREFIX, with_sampling_defaults

Prompt = str | Sequence[Mapping[str, Any]]

# On a gRPC stream, Triton's own errors have no code, so only their words tell them apart. These mean that
# the server is starting, stopping or dying.
_NOT_SERVING = ("Server not ready", "no available versions", "not at ready state", "Stub process", "CANCELLED")
_UNKNOWN_INPUT = re.compile(r"unexpected inference input '(\w+)'")
_MIN_TOP_P = 2.0**-126  # In 32 bits a smaller one could become 0, which means no cut at all.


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
    adapter: str | None
    prediction: str | None
    timeout: float | None


def encode_request(prompt: Prompt, options: GenerateOptions, stream: bool) -> Any:
    """Check a request and build its message, all but the model's name."""
    request = encode_options(options, stream)
    if isinstance(prompt, str):
        add_input(request, "text_input", "BYTES", [prompt])
    else:
        add_input(request, "messages", "BYTES", [_messages_json(prompt)])
    return request


def encode_choices(
    prompts: Sequence[Prompt | tuple[int, ...]], num_choices: int, options: GenerateOptions, stream: bool
) -> Any:
    """Build one message for several choices, so that one server admits, drains and cancels them together.

    A tuple is token ids. A prompt can be messages only if it is the only prompt.
    """
    if len(prompts) > 1:
        request = encode_options(options, stream)
        add_input(request, "prompts", "BYTES", [json.dumps(prompts, ensure_ascii=False, separators=(",", ":"))])
    elif isinstance(prompts[0], tuple):
        request = encode_request("", {**options, "input_ids": prompts[0]}, stream)
    else:
        request = encode_request(prompts[0], options, stream)
    if num_choices > 1:
        add_input(request, "num_choices", "INT32", [num_choices])
    return request


def encode_options(options: GenerateOptions, stream: bool) -> Any:
    """Build a message that still lacks its prompt."""
    given = _given(options)
    checked = Options(**given)
    given["max_tokens"] = checked.max_tokens  # Otherwise a server's own default could cut the answer short.
    # These are sent explicitly, so that a server with TensorRT-LLM's sampling defaults reads them the same way.
    if given.keys() & {"temperature", "top_k", "top_p"}:
        given |= {"temperature": checked.temperature, "top_p": max(checked.nucleus, _MIN_TOP_P)}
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


def probe_request(deadline: float, request_id: str = HEALTH_CHECK_ID) -> Any:
    """A request for one token, whose id tells the server what it is for. Such an id cannot be stopped."""
    request = encode_request("Hello", {"max_tokens": 1, "end_id": -1}, stream=False)
    add_input(request, "timeout_seconds", "FP32", [deadline + 1])  # The client gives up first, with its own message.
    request.id = request_id
    return request


def address_request(request: Any, model: str) -> Callable[[], Any] | None:
    """Give a request its model and a new id, for one try. Return a function that makes its stop, if it has one."""
    request.model_name = model
    if request.id and not request.id.startswith(STOPPABLE_PREFIX):
        return None
    request.id = STOPPABLE_PREFIX + secrets.token_hex(16)
    return partial(stop_request, model, request.id)


def stop_request(model: str, request_id: str) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    add_input(request, "task", "BYTES", [STOP_TASK])
    return request


def check_request(
    prompt: Prompt, options: GenerateOptions, sampling_defaults: str = "specserve"
) -> tuple[Any, Options]:
    """Check and convert a request as a server would, for a client that runs the models itself."""
    encode_request(prompt, options, stream=False)
    values = with_sampling_defaults(_given(options), sampling_defaults)
    return prompt if isinstance(prompt, str) else json.loads(_messages_json(prompt)), Options(**values)


def denial(message: str) -> AccessDenied | None:
    """The error for Triton's refusal of a secret, if that is what the message is."""
    if "is restricted, expecting header" not in message:
        return None
    return AccessDenied("The server refused the secret, or there was none. Pass secret=, or set SPECSERVE_SECRET.")


def decode_response(response: Any) -> Chunk:
    return read_chunk(_tensors(response))


def decode_choice(response: Any, num_choices: int) -> tuple[int, Chunk]:
    """Also return the chunk's choice, numbered over all prompts. A request with one choice is sent no indexes."""
    tensors = _tensors(response)
    prompt, choice = (tensors.get(output.name, [0])[0] for output in INDEX_OUTPUTS)
    return prompt * num_choices + choice, read_chunk(tensors)


def _tensors(response: Any) -> dict[str, list[Any]]:
    if response.error_message:
        raise _error_from(response.error_message)
    message = response.infer_response
    pairs = zip(message.outputs, message.raw_output_contents, strict=True)
    return {tensor.name: _values(tensor.datatype, raw) for tensor, raw in pairs}


def _given(options: GenerateOptions) -> dict[str, Any]:
    """The options that are set, in the form that `Options` holds. An unknown one is refused."""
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
