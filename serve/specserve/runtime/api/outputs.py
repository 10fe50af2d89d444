"""The public model's outputs. One table gives their declarations in config.pbtxt, their writer and their reader."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .results import Chunk, DraftNode, Round, Speculation, TokenLogprob, ToolCall, Usage

MANY_LOGPROBS = 800  # More than this are too slow to write on the event loop.

_DTYPES = {"INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32}


@dataclass(frozen=True)
class Encoding:
    """How a value becomes the items of a tensor, and how the tensor's flattened items become the value again."""

    datatype: str
    dims: tuple[int, ...] = (1,)
    write: Callable[[Any], Sequence[Any]] = lambda value: [value]
    read: Callable[[list[Any]], Any] = lambda items: items[0]

    def array(self, value: Any) -> NDArray[Any]:
        # Like upstream's, the strings have no batch dimension. Triton's OpenAI frontend relies on that.
        if self.datatype == "BYTES":
            return np.array([text.encode() for text in self.write(value)], dtype=object)
        return np.array([self.write(value)], dtype=_DTYPES[self.datatype])


@dataclass(frozen=True)
class Output:
    name: str
    encoding: Encoding
    field: str = ""  # the attribute that it carries
    flag: str = ""  # If this names an input, the output is sent only when the request sets that input.
    skips_empty: bool = False  # None is never sent. With this, nor is a zero or an empty value.


def _json_list(kind: type) -> Encoding:
    """Encode a list of dataclasses as JSON. Both hooks are Python functions, so other threads can run meanwhile."""
    names = list(kind.__annotations__)
    return Encoding(
        "BYTES",
        write=lambda items: [json.dumps(items, default=lambda each: vars(each), separators=(",", ":"))],
        read=lambda texts: json.loads(texts[0], object_hook=lambda each: kind(*[each[name] for name in names])),
    )


class _Recurring(Encoding):
    """For an output that has the same few values in every round. Its arrays are shared, and so are their tensors."""

    def array(self, value: Any) -> NDArray[Any]:
        return _shared_array(self.datatype, value)


@functools.lru_cache(maxsize=128)
def _shared_array(datatype: str, value: str | int) -> NDArray[Any]:
    array = Encoding(datatype).array(value)
    array.flags.writeable = False
    return array


_TEXT, _COUNT = Encoding("BYTES"), Encoding("INT32")
_LOGPROBS = _json_list(TokenLogprob)
# A tree takes two tensors. One has a row of numbers for each node, and the other has each node's source.
_TREE_ROWS = Encoding("INT32", (-1, 3), lambda tree: [(n.parent, n.accepted, n.text_end) for n in tree], list)
_TREE_SOURCES = Encoding("BYTES", (-1,), lambda tree: [node.source for node in tree], list)
_COUNT_INPUT, _COUNT_OUTPUT = "return_num_input_tokens", "return_num_output_tokens"

# The outputs of the chunk itself are under "", and those of its parts are under each part's attribute.
_TABLE = {
    "": (
        Output("text_output", Encoding("BYTES", (-1,)), "text"),
        Output("output_ids", Encoding("INT32", (-1,), list, list), "token_ids"),
        Output("reasoning_output", _TEXT, "reasoning", skips_empty=True),
        Output("tool_calls", _json_list(ToolCall), "tool_calls", skips_empty=True),
        Output("token_logprobs", _LOGPROBS, "logprobs", skips_empty=True),
        Output("prompt_token_logprobs", _LOGPROBS, "prompt_logprobs", skips_empty=True),
        Output("num_input_tokens", _COUNT, "prompt_tokens", _COUNT_INPUT, skips_empty=True),
        Output("finish_reason", _TEXT, "finish_reason"),
        Output("seed_used", Encoding("UINT64"), "seed"),
    ),
    "round": (
        Output("round_draft_source", _Recurring("BYTES"), "source"),
        Output("round_draft_tokens", _Recurring("INT32"), "drafted"),
        Output("round_accepted_draft_tokens", _Recurring("INT32"), "accepted"),
        Output("round_accepted_characters", _Recurring("INT32"), "accepted_characters"),
        Output("round_tree", _TREE_ROWS, "tree", skips_empty=True),
        Output("round_tree_sources", _TREE_SOURCES, "tree", skips_empty=True),
    ),
    "usage": (
        Output("num_output_tokens", _COUNT, "completion_tokens", _COUNT_OUTPUT),
        Output("num_cached_tokens", _COUNT, "cached_tokens", _COUNT_INPUT),
        Output("num_reasoning_tokens", _COUNT, "reasoning_tokens", _COUNT_OUTPUT, skips_empty=True),
        Output("num_accepted_prediction_tokens", _COUNT, "accepted_prediction_tokens", _COUNT_OUTPUT, skips_empty=True),
        Output("num_rejected_prediction_tokens", _COUNT, "rejected_prediction_tokens", _COUNT_OUTPUT, skips_empty=True),
    ),
    "speculation": (
        Output("num_rounds", _COUNT, "rounds"),
        Output("total_draft_tokens", _COUNT, "drafted"),
        Output("total_accepted_draft_tokens", _COUNT, "accepted"),
    ),
}
_BY_NAME = {output.name: (part, output) for part, outputs in _TABLE.items() for output in outputs}

# These outputs of upstream's are no part of a chunk, so the responder writes them. The first two say which prompt a
# response is for, and which of that prompt's choices.
INDEX_OUTPUTS = (Output("batch_index", _COUNT), Output("sequence_index", _COUNT))
LOG_PROBS = Output("output_log_probs", Encoding("FP32", (-1, -1)))
TOTAL_LOG_PROB = Output("cum_log_probs", Encoding("FP32", (-1,)))
OUTPUTS = (*(output for _, output in _BY_NAME.values()), *INDEX_OUTPUTS, LOG_PROBS, TOTAL_LOG_PROB)


def write_chunk(chunk: Chunk, flags: Collection[str]) -> dict[str, NDArray[Any]]:
    """`flags` are the names of the request's inputs that are true."""
    tensors = {}
    for part, outputs in _TABLE.items():
        owner = getattr(chunk, part) if part else chunk
        for output in outputs if owner else ():
            value = getattr(owner, output.field)
            if (value or not (value is None or output.skips_empty)) and (not output.flag or output.flag in flags):
                tensors[output.name] = output.encoding.array(value)
    return tensors


def read_chunk(tensors: Mapping[str, list[Any]]) -> Chunk:
    """`tensors` has each output's flattened items. Outputs that are no part of a chunk are ignored."""
    parts: dict[str, dict[str, Any]] = {}
    for name, items in tensors.items():
        if name in _BY_NAME:
            part, output = _BY_NAME[name]
            parts.setdefault(part, {})[output.field] = output.encoding.read(items)
    fields = parts[""]
    if "round" in parts:
        rows, sources = tensors.get("round_tree", []), tensors.get("round_tree_sources", [])
        parts["round"]["tree"] = tuple(map(DraftNode, rows[0::3], sources, map(bool, rows[1::3]), rows[2::3]))
        fields["round"] = Round(**parts["round"])
    if "finish_reason" in fields:
        fields["usage"] = Usage(fields.get("prompt_tokens", 0), **parts["usage"])
        fields["speculation"] = Speculation(**parts["speculation"])
    return Chunk(**fields)


def count_logprobs(*chunks: Chunk) -> int:
    """Count the log probabilities, with their alternatives. No other part of an answer is slow to write."""
    lists = (each for chunk in chunks for each in (chunk.logprobs, chunk.prompt_logprobs) if each)
    return sum(len(each) * (1 + len(each[-1].top)) for each in lists)
