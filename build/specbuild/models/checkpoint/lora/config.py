"""adapter_config.json. Each of PEFT's settings is followed, has no effect once training is over, or is refused."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from specserve.runtime.api.errors import brief

from ....errors import RecipeError, listed
from ..sources import ADAPTER_CONFIG

MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload, and name the saved model."

_Value = TypeVar("_Value")

# These describe the training or the starting values. Where one matters, `init_lora_weights` or another key shows it.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "layers_pattern"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
_VARIANTS = {
    "alora_invocation_tokens": "Activated LoRA, which applies to only some tokens. Train an ordinary LoRA.",
    "arrow_config": "Arrow, which routes each token among several adapters. Name one of those adapters.",
    "use_qalora": "QA-LoRA, whose matrices read pooled inputs. Train an ordinary LoRA.",
    "layer_replication": f"repeated layers, which make another architecture. {MERGE_ELSEWHERE}",
    "megatron_config": f"Megatron's parallel layers. {MERGE_ELSEWHERE}",
    "use_bdlora": f"block-diagonal LoRA. {MERGE_ELSEWHERE}",
    "kasa_config": f"KaSA, which changes the base's own weights. {MERGE_ELSEWHERE}",
    "velora_config": f"VeLoRA. {MERGE_ELSEWHERE}",
    "monteclora_config": f"MonteCLoRA. {MERGE_ELSEWHERE}",
}
# The other methods, such as PiSSA, OLoRA, CorDA, LoftQ and LoRA-GA, change the base's weights before training starts.
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
        return pattern
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from error


def _suffix(pattern: str) -> str:
    return rf"(.*\.)?({pattern})$"


_Whole = Annotated[str, AfterValidator(_compiles)]
_Suffix = Annotated[str, AfterValidator(lambda pattern: _compiles(_suffix(pattern)) and pattern)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel):
    """The defaults are PEFT's."""

    peft_type: str = "LORA"
    task_type: str = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: _Alpha = 8
    rank_pattern: dict[_Suffix, PositiveInt] = {}
    alpha_pattern: dict[_Suffix, _Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"  # The adapter's file holds the biases that were trained.
    init_lora_weights: bool | str = True
    target_modules: list[str] | _Whole | None = None
    exclude_modules: list[str] | _Whole = []
    layers_to_transform: list[int] | int = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []
    ensure_weight_tying: bool = False

    def rank_of(self, name: str) -> int:
        return _first_match(self.rank_pattern, name, self.r)

    def alpha_of(self, name: str) -> float:
        return _first_match(self.alpha_pattern, name, self.lora_alpha)

    def scale_of(self, name: str) -> float:
        rank = self.rank_of(name)
        return self.alpha_of(name) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, name: str) -> bool:
        return _is_named(name, self.target_parameters)

    def targets_module(self, name: str) -> bool:
        """Whether PEFT would load this module's matrices. It drops those of a module that the config leaves out."""
        targets, given = self.target_modules, self.layers_to_transform
        layers = [given] if isinstance(given, int) else given
        if _is_named(name, self.exclude_modules):
            return False
        if targets is None or targets == "all-linear" or (isinstance(targets, list) and name in targets):
            return True
        numbers = {int(part) for part in name.split(".") if part.isdecimal()}
        is_in_other_layer = layers and numbers and numbers.isdisjoint(layers)
        return not is_in_other_layer and _is_named(name, targets)

    def trained_tokens(self, module: str) -> list[int]:
        tokens = self.trainable_token_indices
        if isinstance(tokens, list):
            return tokens
        return next((ids for name, ids in tokens.items() if module.endswith(name)), [])


def read_config(data: Mapping[str, Any], name: str) -> LoraConfig:
    given = {key: value for key, value in data.items() if value is not None}
    if (kind := given.get("peft_type", "LORA")) != "LORA":
        raise RecipeError(f"{name} is a PEFT adapter of the type {brief(kind)}, and not a LoRA. {MERGE_ELSEWHERE}")
    try:
        config = LoraConfig.model_validate(given)
    except ValidationError as error:
        key, reason = error.errors()[-1]["loc"][0], error.errors()[-1]["msg"]
        message = f"{ADAPTER_CONFIG} of {name} has {key} = {brief(given[str(key)])}: {reason}. Mend that file."
        raise RecipeError(message) from error
    if problems := list(_refusals(config, given)):
        raise RecipeError(listed(f"{ADAPTER_CONFIG} of {name} {problem}" for problem in problems))
    return config


def _refusals(config: LoraConfig, given: Mapping[str, Any]) -> Iterator[str]:
    if config.task_type != "CAUSAL_LM":
        yield f"has task_type = {brief(config.task_type)}, so it does not generate text. Name a CAUSAL_LM adapter."
    if isinstance(start := config.init_lora_weights, str) and start.lower() not in _PLAIN_STARTS:
        yield (
            f"has init_lora_weights = {brief(start)}, so it was trained on weights that differ from its base's. "
            "Save it again with PEFT's path_initial_model_for_weight_conversion. "
            "If its base is the changed model itself, set init_lora_weights to true."
        )
    for key, value in given.items():
        if key in _VARIANTS and value:
            yield f"sets {key}, so it uses {_VARIANTS[key]}"
        elif value and key not in LoraConfig.model_fields and key not in _WITHOUT_EFFECT:
            yield (
                f"sets {brief(key)} to {brief(value)}, which this release does not know. "
                "Upgrade specserve, or remove the key if it does not change what the adapter computes."
            )


def _first_match(patterns: Mapping[str, _Value], name: str, default: _Value) -> _Value:
    return next((value for pattern, value in patterns.items() if re.match(_suffix(pattern), name)), default)


def _is_named(name: str, names: Iterable[str] | str) -> bool:
    """A string is a regular expression for the whole name, and a list holds the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, name))
    return any(f".{name}".endswith(f".{each}") for each in names)
