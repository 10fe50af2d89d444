"""A request's options, each declared once.

The checks, the public model's tensors, the clients' keywords, the command-line flags and the gateway's
fields are all made from these declarations.
"""

from dataclasses import dataclass, field, fields
from typing import Any

from .errors import InvalidRequest
from .option_types import Number, OptionType, Strings, Switch, TokenIds, Whole

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_INPUT_IDS = 2**21
_COLDEST = 1e-5  # A lower temperature could overflow the logits, so it counts as greedy.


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
    max_tokens: int = _option(256, Whole(1), "The most tokens to generate.  [default: 256]")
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

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value is not option.default and (fault := option.type.fault(value)):
                raise InvalidRequest(f"{name} {fault}", param=name)
        if self.min_tokens > self.max_tokens:
            raise InvalidRequest(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}). "
                "Lower the first or raise the second.",
                param="min_tokens",
            )

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1

    @property
    def effective_temperature(self) -> float:
        """What logits are divided by, before the penalties. At temperature 0 they are left as they are."""
        return 1.0 if self.temperature < _COLDEST else self.temperature

    divisor = effective_temperature  # its name in release 0.1

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def nucleus(self) -> float:
        """The top-p mass. A top_p of 0 means no cut, as it does for TensorRT-LLM's example clients."""
        return self.top_p or 1.0


OPTIONS: dict[str, Option] = {item.name: item.metadata["declare"](item.name) for item in fields(Options)}
