"""A request's options, each declared once.

The checks, the public model's tensors, the clients' keywords, the command-line flags and the gateway's
fields are all made from these declarations.
"""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from .errors import InvalidRequest
from .option_types import INT32_MAX, Biases, Json, Number, OptionType, Strings, Switch, Text, TokenIds, Whole, Word

AS_MUCH_AS_FITS = INT32_MAX  # This `max_tokens` sets no limit, since every answer is cut to fit the context.
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_INPUT_IDS = 2**21
MAX_GRAMMAR_LENGTH = 2**17  # in characters, for a schema, a regular expression, a grammar or all the choices
MAX_JSON_LENGTH = 2**20  # for tools, and for a template's variables
MAX_CHOICE_STRINGS = 4096
MAX_LOGPROBS = 20
MAX_BIASES = 1024
MAX_SALT_LENGTH = 1024
MAX_NAME_LENGTH = 64
MAX_PREDICTION_LENGTH, MAX_PREDICTION_TOKENS = 2**18, 2**16  # The first is in characters.
MAX_DRAFT_TOKENS = 32  # the most that a recipe may allow
GRAMMAR_OPTIONS = ("json_schema", "regex", "grammar", "choice")
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MIN_TEMPERATURE = 1e-5  # A lower temperature could overflow the logits, so it counts as greedy.


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    type: OptionType
    help: str
    tensor: str
    advanced: bool  # An advanced option has no command-line flag and no field in the OpenAI API.


def _option(default: Any, kind: OptionType, help: str, tensor: str = "", advanced: bool = False) -> Any:
    """The tensor has the option's own name, unless TensorRT-LLM's clients call it something else."""
    return field(
        default=default, metadata={"declare": lambda name: Option(name, default, kind, help, tensor or name, advanced)}
    )


@dataclass(frozen=True)
class Options:
    max_tokens: int = _option(AS_MUCH_AS_FITS, Whole(0), "The most tokens to generate. By default, as many as fit.")
    min_tokens: int = _option(0, Whole(0), "Ban end tokens until this many are generated.")
    temperature: float = _option(0.0, Number(0, 100), "0 is greedy.  [default: 0]")
    top_k: int = _option(0, Whole(0), "Sample from this many of the likeliest tokens.")
    top_p: float = _option(1.0, Number(0, 1), "Sample from the likeliest tokens with this much probability.")
    seed: int | None = _option(None, Whole(0, 2**64 - 1, "UINT64"), "Makes a sampled answer repeatable.")
    stop: tuple[str, ...] = _option(
        (), Strings(MAX_STOP_STRINGS, MAX_STOP_LENGTH), "End before this text. May be repeated.", "stop_words"
    )
    repetition_penalty: float = _option(1.0, Number(2**-10, 100), "Above 1 discourages tokens seen before.")
    presence_penalty: float = _option(0.0, Number(-100, 100), "Subtracted from the score of each token seen before.")
    frequency_penalty: float = _option(0.0, Number(-100, 100), "The same, once for each time that it was seen.")
    draft_tokens: int | None = _option(
        None, Whole(0), "A fixed draft length; 0 turns speculation off.", "num_draft_tokens"
    )
    end_id: int | None = _option(None, Whole(-1), "The only end token, or -1 for none.", advanced=True)
    reuse_prefix: bool = _option(True, Switch(), "Start from a prefix that is in the KV cache.", advanced=True)
    input_ids: tuple[int, ...] = _option((), TokenIds(MAX_INPUT_IDS), "Tokens that follow the prompt.", advanced=True)

    min_p: float = _option(0.0, Number(0, 1), "Leave out tokens with less than this share of the top probability.")
    logit_bias: str | None = _option(
        None, Biases(2**16, max_tokens=MAX_BIASES, largest=100), "JSON that maps token ids to what their logits gain."
    )
    penalize_prompt: bool = _option(
        True, Switch(), "Count the prompt in the presence and frequency penalties.", advanced=True
    )
    stop_token_ids: tuple[int, ...] = _option((), TokenIds(MAX_STOP_STRINGS), "A further end token. May be repeated.")
    add_special_tokens: bool | None = _option(
        None, Switch(), "Let the tokenizer add its start token. By default only raw text gets one."
    )
    skip_special_tokens: bool = _option(True, Switch(), "Leave control tokens out of the text, which is the default.")
    logprobs: int | None = _option(
        None, Whole(0, MAX_LOGPROBS), "Give each token's log probability, with this many alternatives."
    )
    prompt_logprobs: int | None = _option(None, Whole(0, MAX_LOGPROBS), "The same for the prompt's tokens.")

    json_schema: str | None = _option(None, Json(MAX_GRAMMAR_LENGTH), "A JSON Schema that the answer must fit.")
    regex: str | None = _option(None, Text(MAX_GRAMMAR_LENGTH), "A regular expression that the answer must match.")
    grammar: str | None = _option(None, Text(MAX_GRAMMAR_LENGTH), "A Lark grammar that the answer must follow.")
    choice: tuple[str, ...] = _option(
        (), Strings(MAX_CHOICE_STRINGS, MAX_GRAMMAR_LENGTH), "One of the answers to choose from. May be repeated."
    )

    tools: str | None = _option(None, Json(MAX_JSON_LENGTH, list), "The functions that the model may call, as JSON.")
    tool_choice: str | None = _option(
        None, Json(2**16, dict, ("auto", "none", "required")), "auto, none, required, or JSON that names a function."
    )
    parallel_tool_calls: bool = _option(True, Switch(), "Allow several calls in one answer, which is the default.")
    chat_template_kwargs: str | None = _option(None, Json(MAX_JSON_LENGTH), "The chat template's variables, as JSON.")
    reasoning_effort: str | None = _option(
        None, Word(REASONING_EFFORTS), f"How much the model reasons: {', '.join(REASONING_EFFORTS)}."
    )
    add_generation_prompt: bool | None = _option(None, Switch(), "Open a turn for the assistant.", advanced=True)
    continue_final_message: bool = _option(False, Switch(), "Go on with the last message.", advanced=True)

    cache_salt: str | None = _option(
        None, Text(MAX_SALT_LENGTH), "Share cached prompts only with requests that have the same salt."
    )
    adapter: str | None = _option(None, Text(MAX_NAME_LENGTH), "Answer with this one of the recipe's `adapters`.")
    prediction: str | None = _option(
        None, Text(MAX_PREDICTION_LENGTH), "Text that much of the answer will repeat. It changes only the speed."
    )

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is not option.default and (fault := option.type.fault(value)):
                raise InvalidRequest(f"{name} {fault}", param=name)
        if not self.max_tokens and self.prompt_logprobs is None:
            raise InvalidRequest(
                "max_tokens is 0, but must be a whole number from 1, unless the prompt's log probabilities are wanted.",
                param="max_tokens",
            )
        if self.cache_salt == "":  # This is most likely a variable that was never set.
            raise InvalidRequest(
                "cache_salt is empty, which would keep no callers apart. Give some text, or leave it out.",
                param="cache_salt",
            )
        if len(grammars := self.grammar_options) > 1:
            raise InvalidRequest(
                f"{' and '.join(grammars)} are set, but an answer can have only one format.", param=grammars[1]
            )
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt are both true. Set only one of them.",
                param="continue_final_message",
            )
        if self.min_tokens > self.max_tokens:
            raise InvalidRequest(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}). "
                "Lower the first or raise the second.",
                param="min_tokens",
            )

    @property
    def grammar_options(self) -> list[str]:
        """The names of the structured output options that are set."""
        return [name for name in GRAMMAR_OPTIONS if getattr(self, name) not in (None, ())]

    @cached_property
    def biases(self) -> dict[int, float]:
        """`logit_bias`, by token id."""
        return {int(token): bias for token, bias in json.loads(self.logit_bias or "{}").items()}

    @property
    def greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE or self.top_k == 1

    @property
    def effective_temperature(self) -> float:
        """The divisor of the logits, before the penalties apply. At temperature 0 it is 1."""
        return 1.0 if self.temperature < _MIN_TEMPERATURE else self.temperature

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def nucleus(self) -> float:
        """The top-p mass. A top_p of 0 means no cut, as it does for TensorRT-LLM's example clients."""
        return self.top_p or 1.0


OPTIONS: dict[str, Option] = {item.name: item.metadata["declare"](item.name) for item in fields(Options)}
