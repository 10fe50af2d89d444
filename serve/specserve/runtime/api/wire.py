"""Reads a request from the public model's input tensors. "Upstream" is TensorRT-LLM's tensorrt_llm_bls model."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidRequest, UnsupportedOption, brief
from .limits import MAX_CHOICES, MAX_TEXT_BYTES, MESSAGES_LIMIT, JsonLimit
from .options import MAX_INPUT_IDS, OPTIONS, Option, Options

Tensors = dict[str, NDArray[Any]]

HEALTH_CHECK_ID = "specserve-health"  # A request with this id is a health probe.
# A request with this id runs no model. It gets the `ModelInfo` fields that only a running server knows, as JSON.
DESCRIBE_ID = "specserve-describe"
# A request with such an id ends when a second one comes with the same id and the task `stop`.
STOPPABLE_PREFIX = "specserve-request-"
STOPPABLE_ID = re.compile(f"{STOPPABLE_PREFIX}[0-9a-f]{{32}}")
LOG_PREFIX = "specserve: "  # It marks our lines in Triton's log.
STOP_TASK = "stop"
TASKS = ("generate", "tokenize", "detokenize", STOP_TASK)

# Upstream's inputs for features that we lack, each with the value that turns the feature off.
_OFF_VALUES: dict[str, object] = {
    "bad_words": b"",
    "beam_width": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "use_draft_logits": False,
    "return_context_logits": False,
    "return_generation_logits": False,
    "return_perf_metrics": False,
    "decoder_text_input": b"",
    "embedding_bias_words": b"",
    "image_url_input": b"",
    # These have no such value, so they are always refused.
    **dict.fromkeys(("embedding_bias_weights", "lora_task_id", "lora_weights", "lora_config")),
    **dict.fromkeys(("image_input", "image_bytes_input", "image_sizes_input", "video_bytes_input")),
    **dict.fromkeys(("prompt_embedding_table", "prompt_vocab_size", "prompt_table_extra_id")),
}
_ADVICE = {
    "return_perf_metrics": " The last response has total_draft_tokens and total_accepted_draft_tokens without it.",
}
# Our option for each of upstream's kinds of guided decoding.
_GUIDES = {"json": "json_schema", "json_schema": "json_schema", "regex": "regex"}
_FLAGS = ("stream", "return_num_input_tokens", "return_num_output_tokens", "return_log_probs")
_PROMPTS_LIMIT = JsonLimit(values=MAX_INPUT_IDS, strings=MAX_CHOICES, containers=1 + MAX_CHOICES)


@dataclass(frozen=True)
class WireRequest:
    prompt: Any = ""  # raw text, or messages that are not yet checked
    options: Options = field(default_factory=Options)
    flags: frozenset[str] = frozenset()  # the names of the boolean inputs that are true
    echo: bool = False
    timeout: float | None = None
    task: str = "generate"
    prompts: tuple[str | list[int], ...] = ()  # If there are any of these texts or token ids, they replace `prompt`.
    num_choices: int = 1  # for each prompt

    @property
    def stream(self) -> bool:
        return "stream" in self.flags

    @property
    def total_choices(self) -> int:
        return self.num_choices * (len(self.prompts) or 1)

    def each_prompt(self) -> Iterator[tuple[Any, Options]]:
        if not self.prompts:
            yield self.prompt, self.options
        for each in self.prompts:
            yield (each, self.options) if isinstance(each, str) else ("", replace(self.options, input_ids=tuple(each)))


def with_sampling_defaults(given: dict[str, Any], sampling_defaults: str) -> dict[str, Any]:
    """Fill in the sampling options that a request leaves out, if the recipe asks for TensorRT-LLM's defaults."""
    if sampling_defaults != "tensorrt_llm":
        return given
    # For TensorRT-LLM, a top_k or top_p of 0 is the same as none.
    return {"temperature": 1.0} | given | ({} if given.get("top_k") or given.get("top_p") else {"top_k": 1})


def is_stop(tensors: Tensors) -> bool:
    """A stop is recognized before anything else is read, since it must never wait or be turned away."""
    return "task" in tensors and STOP_TASK.encode() in tensors["task"].flat[:1]


def read_request(
    tensors: Tensors, parameters: Mapping[str, object], sampling_defaults: str = "specserve"
) -> WireRequest:
    _refuse_unsupported(tensors, parameters)
    values = {name: _value(each, tensors[each.tensor]) for name, each in OPTIONS.items() if each.tensor in tensors}
    values = with_sampling_defaults(values, sampling_defaults)
    timeout = tensors["timeout_seconds"].item() if "timeout_seconds" in tensors else None
    if timeout is not None and not 0 < timeout < np.inf:
        raise InvalidRequest(f"timeout_seconds is {timeout}, but must be a positive number.", param="timeout_seconds")
    flags = frozenset(name for name in _FLAGS if name in tensors and tensors[name].item())
    if "return_log_probs" in flags:
        values.setdefault("logprobs", 0)
    task = _text(tensors["task"].item(), "task") if "task" in tensors else TASKS[0]
    if task not in TASKS:
        raise InvalidRequest(f"task is {brief(task)}, but must be one of {', '.join(TASKS)}.", param="task")
    prompts = _prompts(tensors)
    return WireRequest(
        prompt="" if prompts else _prompt(tensors),
        options=Options(**_guide(tensors) | values),
        flags=flags,
        echo="exclude_input_in_output" in tensors and not tensors["exclude_input_in_output"].item(),
        timeout=timeout,
        task=task,
        prompts=prompts,
        num_choices=_num_choices(tensors, len(prompts) or 1, task),
    )


def _guide(tensors: Tensors) -> dict[str, Any]:
    """The option that upstream's two inputs for guided decoding stand for."""
    names = "guided_decoding_guide_type", "guided_decoding_guide"
    kind, guide = (_text(tensors[name].item(), name) if name in tensors else "" for name in names)
    if not (kind or guide):
        return {}
    if kind not in _GUIDES:
        raise UnsupportedOption(
            f"{names[0]} is {brief(kind)}, but must be one of {', '.join(_GUIDES)}. Or send Lark as grammar.",
            param=names[0],
        )
    return {_GUIDES[kind]: '{"type": "object"}' if kind == "json" else guide}


def _value(option: Option, tensor: NDArray[Any]) -> Any:
    name, most = option.tensor, option.type.max_items
    if most is None:
        return _text(tensor.item(), name) if option.type.datatype == "BYTES" else tensor.item()
    if tensor.size > most:  # This comes first, so that a huge list is never decoded.
        raise InvalidRequest(f"{name} has {tensor.size} {option.type.items}; send at most {most}.", param=name)
    if option.type.datatype == "BYTES":  # TensorRT-LLM's clients send an empty string to mean none.
        _check_bytes(sum(map(len, tensor.flat)), name)
        return tuple(_text(item, name) for item in tensor.flat if item)
    return tuple(tensor.ravel().tolist())


def _refuse_unsupported(tensors: Tensors, parameters: Mapping[str, object]) -> None:
    # Triton's /generate routes turn every key that is not a tensor into a parameter.
    for name in parameters:
        if not name.startswith("triton_"):
            raise UnsupportedOption(
                f"{brief(name)} is not an input of this model. Check its spelling.", param=name[:60]
            )
    if batched := [name for name, tensor in tensors.items() if len(tensor) != 1]:
        name = "text_input" if "text_input" in batched else batched[0]
        raise InvalidRequest(f"{name} is a batch of {len(tensors[name])}. Send one prompt in each request.", param=name)
    for name, tensor in tensors.items():
        if name in _OFF_VALUES and any(value != _OFF_VALUES[name] for value in tensor.flat):
            shown = brief(tensor.item() if tensor.size == 1 else tensor.flat[:8].tolist())
            raise UnsupportedOption(
                f"{name} is {shown}, which is not supported. Leave it out.{_ADVICE.get(name, '')}", param=name
            )


def _prompt(tensors: Tensors) -> Any:
    if "input_ids" in tensors and not tensors.keys() & {"text_input", "messages"}:
        return ""
    if ("text_input" in tensors) == ("messages" in tensors):
        raise InvalidRequest("Send exactly one of text_input (raw text) and messages (a JSON list).")
    if "text_input" in tensors:
        return _text(tensors["text_input"].item(), "text_input")
    return _json_list(tensors, "messages", MESSAGES_LIMIT)


def _prompts(tensors: Tensors) -> tuple[str | list[int], ...]:
    if "prompts" not in tensors:
        return ()
    if others := sorted(tensors.keys() & {"text_input", "messages", "input_ids"}):
        raise InvalidRequest(f"prompts and {others[0]} are both set. Send only one of them.", param="prompts")
    prompts = _json_list(tensors, "prompts", _PROMPTS_LIMIT)
    if not prompts or not all(isinstance(prompt, (str, list)) for prompt in prompts):
        raise InvalidRequest(
            f"prompts is {brief(prompts)}, but must hold texts or lists of token ids.", param="prompts"
        )
    try:
        "".join(prompt for prompt in prompts if isinstance(prompt, str)).encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest("prompts holds a lone surrogate, which is not valid Unicode.", param="prompts") from error
    return tuple(prompts)


def _num_choices(tensors: Tensors, prompts: int, task: str) -> int:
    each = int(tensors["num_choices"].item()) if "num_choices" in tensors else 1
    most = MAX_CHOICES if task == "generate" else 1
    if not 1 <= each * prompts <= most:
        raise InvalidRequest(
            f"num_choices is {each} for {prompts} prompts, but a request to {task} makes 1 to {most} choices.",
            param="num_choices",
        )
    return each


def _json_list(tensors: Tensors, name: str, limit: JsonLimit) -> list[Any]:
    text = _text(data := tensors[name].item(), name)
    if excess := limit.excess(data):
        raise InvalidRequest(f"{name} has {excess}. Send less.", param=name)
    try:
        items = json.loads(text)
    except RecursionError:
        raise InvalidRequest(f"{name} is nested too deeply. Flatten it.", param=name) from None
    except ValueError as error:
        raise InvalidRequest(f"{name} is not valid JSON: {error}.", param=name) from error
    if not isinstance(items, list):
        raise InvalidRequest(f"{name} is {brief(items)}, but must be a JSON list of {name}.", param=name)
    return items


def _check_bytes(count: int, name: str) -> None:
    if count > MAX_TEXT_BYTES:
        raise InvalidRequest(f"{name} has {count} bytes; send at most {MAX_TEXT_BYTES}.", param=name)


def _text(data: bytes, name: str) -> str:
    _check_bytes(len(data), name)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"{name} is not valid UTF-8 at byte {error.start}. Encode it as UTF-8.", param=name
        ) from error
