"""Requests, chunks and errors cross the wire unchanged, and any tensors give a request or a refusal."""

import json
import math
from dataclasses import asdict
from functools import cache

import numpy as np
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import triton_to_np_dtype

from fuzz.draws import Draws
from specbuild.store.templates import read_config
from specserve.client._protocol import decode_response, encode_request
from specserve.runtime.api import errors, option_types
from specserve.runtime.api.errors import InvalidRequest, read_error, write_error
from specserve.runtime.api.options import OPTIONS, REASONING_EFFORTS, Options
from specserve.runtime.api.outputs import write_chunk
from specserve.runtime.api.results import Chunk, DraftNode, Round, Speculation, TokenLogprob, ToolCall, Usage
from specserve.runtime.api.wire import TASKS, read_request
from support.wire import input_arrays, response_message

_TEXT = ["a", " ", "\0", "\n", "é", "😀", "\u2028", '"', "\\", "\\ud800", "{", "}", "[", "]", ",", ":", "1"]
_ODD_JSON = ["[" * 3000, "9" * 5000, "NaN", "1e999", '"\\ud800"', '{"\\udfff": 1}', '{"1": 2}', "[]", "[[1]]", "null"]
_WORDS = ["", *TASKS, "json", "json_schema", "regex", "auto", "required", *REASONING_EFFORTS[:2]]
_INTEGERS = [1, 0, 2, 20, 21, 33, 256, -1, -2, 2**31 - 1]
_FLOATS = [1.0, 0.0, 0.7, -0.0, -1.5, 2**-10, 1e-5, 1e-50, 100.0, 100.000001, math.inf, math.nan]
_ERROR_TEXT = [*_TEXT, ": ", ' {"reason": "', "unsupported_option", '", "param": ', "null}", '"}', "cannot honour"]
_REFUSALS = [InvalidRequest, errors.ContextLengthExceeded, errors.UnsupportedOption]
_FAILURES = [errors.Unavailable, errors.Overloaded, errors.DeadlineExceeded, errors.ServerError]


def check(data):
    draws = Draws(data)
    draws.pick([_any_tensors, _any_tensors, _any_tensors, _options, _options, _chunk, _error])(draws)


def _any_tensors(draws):
    """Triton lets through only the declared names, types and shapes."""
    prompt = _declared("input")[draws.pick(["text_input", "text_input", "messages", "prompts", "input_ids"])]
    chosen = [prompt, *draws.several(3, lambda: draws.pick(list(_declared("input").values())))]
    tensors = {each.name: _tensor(each, draws) for each in chosen}
    parameters = {} if draws.below(16) < 15 else {draws.pick(["", "triton_"]) + draws.text(_TEXT): 1}
    try:
        request = read_request(tensors, parameters, draws.pick(["specserve", "tensorrt_llm"]))
        accepted = [options for _, options in request.each_prompt()]
    except InvalidRequest as error:
        _assert_short(error)
        _assert_arrives(error)
        return
    assert len(accepted) * request.num_choices == request.total_choices >= 1
    for options in accepted:  # The client has the same idea of what is valid, and sends the same request.
        _assert_same(received("", {name: value for name, value in vars(options).items() if value != ()}), options)


def _options(draws):
    given = {each.name: _value(each.type, draws) for each in draws.several(4, lambda: draws.pick([*OPTIONS.values()]))}
    prompt = draws.text(_TEXT) if draws.flag() else draws.several(3, lambda: draws.object(lambda: draws.text(_TEXT)))
    try:
        expected = Options(**{name: OPTIONS[name].type.from_caller(value) for name, value in given.items()})
    except InvalidRequest as error:
        _assert_arrives(error)
    else:
        _assert_same(received(prompt, given), expected)


def _chunk(draws):
    def text():
        return draws.text(_TEXT, 3)

    def count():
        return draws.pick([0, 1, 7, 2**31 - 1])

    def source():
        return draws.pick(["model", "lookup", "grammar"])

    def logprob(depth=1):
        value = draws.pick([None, 0.0, -1e-300, -0.1, -math.inf])
        top = draws.several(2 * depth, lambda: logprob(0))
        return TokenLogprob(count(), text(), list(draws.bytes(draws.below(3))), value, top)

    tree = draws.several(3, lambda: DraftNode(draws.below(3) - 1, source(), draws.flag(), count()))
    fields = {
        "round": Round(source(), count(), count(), count(), tuple(tree)) if draws.flag() else None,
        "prompt_tokens": count() or None,
        "reasoning": text(),
        "tool_calls": draws.several(2, lambda: ToolCall(text(), text(), text(), count())),
        "logprobs": draws.several(2, logprob),
        "prompt_logprobs": draws.several(2, logprob),
    }
    if draws.flag():
        fields |= {
            "finish_reason": draws.pick(["stop", "length", "tool_calls"]),
            "usage": Usage(fields["prompt_tokens"] or 0, count(), draws.pick([None, count()]), count()),
            "speculation": Speculation(count(), count(), count()),
            "seed": draws.pick([0, 2**63, 2**64 - 1]),
        }
    sent = Chunk(text(), draws.several(3, count), **fields)
    response = response_message(write_chunk(sent, _read(encode_request("", {}, stream=True)).flags))
    for tensor in response.infer_response.outputs:
        assert tensor.datatype == _datatype(_declared("output")[tensor.name])
    arrived = decode_response(response)
    assert asdict(arrived) == asdict(sent), f"{sent} arrives as {arrived}"  # `==` would skip some fields.


def _error(draws):
    message, param = draws.text(_ERROR_TEXT, 12), draws.pick([None, draws.text(_ERROR_TEXT)])
    _assert_arrives(draws.pick(_REFUSALS)(message, param=param))
    _assert_arrives(draws.pick(_FAILURES)(message))
    # A server of release 0.1 adds no fields, so its message may end in anything that a caller sent.
    for text in (message, f'{message} {{"reason": "other", "param": "{param}"}}'):
        error = read_error(f"{InvalidRequest.code}: {text}")
        assert isinstance(error, InvalidRequest)
        assert text.startswith(str(error))


def _assert_short(error):
    assert len(str(error)) < 400, f"A refusal has {len(str(error))} characters: {str(error)[:400]}"


def _assert_arrives(sent):
    arrived = read_error(write_error(sent).encode().decode())
    assert (type(arrived), str(arrived), vars(arrived)) == (type(sent), str(sent), vars(sent))


def _assert_same(arrived, sent):
    """Numbers travel in 32 bits, which must not turn an option off."""
    for name in OPTIONS:
        found, expected = (getattr(each, "nucleus" if name == "top_p" else name) for each in (arrived, sent))
        is_near = isinstance(expected, float) and math.isclose(found, expected, rel_tol=1e-7, abs_tol=1e-37)
        assert found == expected or is_near, f"{name} is sent as {expected!r}, and arrives as {found!r}"


def received(prompt, given):
    request = _read(encode_request(prompt, given, stream=False))
    assert (request.prompt, request.stream) == (prompt, False)
    return request.options


def _read(message):
    for tensor in message.inputs:
        assert tensor.datatype == _datatype(_declared("input")[tensor.name])
    return read_request(input_arrays(message), {})


@cache
def _declared(side):
    return {tensor.name: tensor for tensor in getattr(read_config("public"), side)}


def _datatype(declared):
    return model_config_pb2.DataType.Name(declared.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")


def _tensor(declared, draws):
    dims = declared.reshape.shape if declared.HasField("reshape") else declared.dims
    shape = [1 if draws.below(32) < 31 else 2, *(draws.below(4) if size < 0 else size for size in dims)]
    dtype = np.dtype(triton_to_np_dtype(_datatype(declared)))

    def item():
        if dtype.kind == "O":
            return _string(draws)
        if draws.below(4) == 3:
            return np.frombuffer(draws.bytes(dtype.itemsize), dtype)[0]
        return np.array(draws.pick(_FLOATS if dtype.kind == "f" else _INTEGERS)).astype(dtype)

    return np.array([item() for _ in range(math.prod(shape))], dtype).reshape(shape)


def _string(draws):
    kind = draws.below(6)
    if kind == 0:
        return draws.pick(_WORDS).encode()
    if kind == 1:
        return draws.bytes(draws.below(8))
    if kind == 2:
        return json.dumps(draws.json(lambda: draws.text(_TEXT, 3))).encode()
    around = draws.pick(["%s", "[%s]", "[[%s]]", '{"1": %s}', "{%s: 1}"])
    return (around % draws.text([*_ODD_JSON, *_ODD_JSON, *_TEXT], kind - 2)).encode()


def _value(kind, draws):
    """As a caller gives it. It has the right type, and may be out of range."""

    def text():
        return draws.text(_TEXT, 3)

    match kind:
        case option_types.Whole():
            return draws.pick([*_INTEGERS, kind.low, kind.high, kind.high + 1])
        case option_types.Number():
            return draws.pick([*_FLOATS, kind.low, kind.high])
        case option_types.Switch():
            return draws.flag()
        case option_types.Strings():
            return [text(), *draws.several(2, text)]
        case option_types.TokenIds():
            return draws.several(3, lambda: draws.pick(_INTEGERS))
        case option_types.Word():
            return draws.pick(kind.words)
        case option_types.Biases():
            return dict(draws.several(2, lambda: (draws.pick(_INTEGERS), draws.pick(_FLOATS))))
        case option_types.Json():
            return draws.pick([*kind.words, draws.object(text) if kind.kind is dict else [draws.json(text)]])
    return text()
