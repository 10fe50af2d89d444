"""Requests and responses as Triton's protobuf messages, for both clients."""

import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from ..runtime.errors import (
    AccessDenied,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    ServerError,
    SpecserveError,
    Unavailable,
    brief,
)
from ..runtime.options import Options
from ..runtime.results import Chunk, Round, Speculation, Usage
from ..runtime.wire import HEALTH_CHECK_ID, SCALAR_OPTIONS

Prompt = str | Sequence[Mapping[str, Any]]

_ERRORS = {kind.code: kind for kind in (InvalidRequest, Unavailable, Overloaded, DeadlineExceeded, ServerError)}
# Triton's own words for a server that is starting, stopping or dying.
_NOT_SERVING = ("Server not ready", "no available versions", "not at ready state", "Stub process", "CANCELLED")


class GenerateOptions(TypedDict, total=False):
    """Keywords of `generate` and `stream`. None is the same as leaving one out."""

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
    timeout: float | None


def encode_request(prompt: Prompt, options: GenerateOptions, stream: bool) -> Any:
    """Check a request and build its message, all but the model's name."""
    given = _given(options)
    checked = Options(**given)
    # Said outright, these mean the same on a server with TensorRT-LLM's sampling defaults.
    if given.keys() & {"temperature", "top_k", "top_p"}:
        given |= {"temperature": checked.temperature, "top_p": checked.nucleus}
    request = service_pb2.ModelInferRequest()
    if isinstance(prompt, str):
        _add(request, "text_input", "BYTES", [prompt])
    else:
        _add(request, "messages", "BYTES", [_messages_json(prompt)])
    if checked.stop:
        _add(request, "stop_words", "BYTES", checked.stop)
    if checked.input_ids:
        _add(request, "input_ids", "INT32", checked.input_ids)
    for option, (name, datatype) in SCALAR_OPTIONS.items():
        if option in given:
            _add(request, name, datatype, [given[option]])
    _add(request, "stream", "BOOL", [stream])
    _add(request, "return_num_input_tokens", "BOOL", [True])
    _add(request, "return_num_output_tokens", "BOOL", [True])
    return request


def health_request() -> Any:
    request = encode_request("Hello", {"max_tokens": 1, "end_id": -1}, stream=False)
    request.id = HEALTH_CHECK_ID
    return request


def check_request(prompt: Prompt, options: GenerateOptions) -> tuple[Any, Options]:
    """A request as a server would read it, for a client that has none."""
    encode_request(prompt, options, stream=False)
    return prompt if isinstance(prompt, str) else json.loads(_messages_json(prompt)), Options(**_given(options))


def denial(message: str) -> AccessDenied | None:
    if "is restricted, expecting header" not in message:
        return None
    return AccessDenied("The server refused the secret, or there was none. Pass secret=, or set SPECSERVE_SECRET.")


def is_last(response: Any) -> bool:
    """Such a stream is then read to its end. Cancelled just as it ends, it can leak a descriptor in Triton."""
    if response.error_message:
        return response.error_message.partition(": ")[0] in _ERRORS
    return any(tensor.name == "finish_reason" for tensor in response.infer_response.outputs)


def decode_response(response: Any) -> Chunk:
    if response.error_message:
        raise _error_from(response.error_message)
    message = response.infer_response
    values = {
        tensor.name: _values(tensor.datatype, raw)
        for tensor, raw in zip(message.outputs, message.raw_output_contents, strict=True)
    }
    one = {name: items[0] for name, items in values.items() if items}
    chunk = Chunk(one["text_output"], values["output_ids"], prompt_tokens=one.get("num_input_tokens"))
    if "round_draft_source" in one:
        counts = one["round_draft_tokens"], one["round_accepted_draft_tokens"], one.get("round_accepted_characters", 0)
        chunk = replace(chunk, round=Round(one["round_draft_source"], *counts))
    if "finish_reason" not in one:
        return chunk
    return replace(
        chunk,
        finish_reason=one["finish_reason"],
        usage=Usage(one["num_input_tokens"], one["num_output_tokens"]),
        speculation=Speculation(one["num_rounds"], one["total_draft_tokens"], one["total_accepted_draft_tokens"]),
        seed=one["seed_used"],
    )


def _given(options: GenerateOptions) -> dict[str, Any]:
    known = list(GenerateOptions.__annotations__)
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(known)}."
            raise InvalidRequest(f"{name} is not a supported option. {hint}")
    given: dict[str, Any] = {k: value for k, value in options.items() if value is not None and k != "timeout"}
    stop = given.get("stop", ())
    given["stop"] = tuple(stop) if isinstance(stop, (list, tuple, set, frozenset)) else (stop,)
    ids = given.get("input_ids", ())
    given["input_ids"] = tuple(ids) if isinstance(ids, Iterable) and not isinstance(ids, (str, bytes)) else (repr(ids),)
    return given


def _messages_json(messages: object) -> str:
    if not isinstance(messages, (list, tuple)):
        raise InvalidRequest(f"The prompt is {brief(messages)}, but must be a str or a list of messages.")
    try:
        return json.dumps([dict(m) if isinstance(m, Mapping) else m for m in messages], ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"messages must hold only plain JSON data: {error}.") from error


def _add(request: Any, name: str, datatype: str, values: Sequence[Any]) -> None:
    request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
    if datatype != "BYTES":
        request.raw_input_contents.append(np.array(values, triton_to_np_dtype(datatype)).tobytes())
        return
    try:
        encoded = [value.encode() for value in values]
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} holds a lone surrogate, which is not valid Unicode.") from error
    request.raw_input_contents.append(b"".join(len(item).to_bytes(4, "little") + item for item in encoded))


def _values(datatype: str, raw: bytes) -> list[Any]:
    if datatype == "BYTES":
        return [item.decode() for item in deserialize_bytes_tensor(raw)]
    return list(np.frombuffer(raw, triton_to_np_dtype(datatype)).tolist())


def _error_from(message: str) -> SpecserveError:
    code, _, text = message.partition(": ")
    if code in _ERRORS:
        return _ERRORS[code](text)
    if denied := denial(message):
        return denied
    if "unknown model" in message and "not found" in message:
        return InvalidRequest(f"{message}. Check model=, or leave it out if the server holds only one.")
    if any(words in message for words in _NOT_SERVING):
        return Unavailable(f"The server is starting or stopping ({message}). Try again.")
    return ServerError(message)
