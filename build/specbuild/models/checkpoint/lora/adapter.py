"""An adapter's config, and its tensors sorted by what they do. Only the header of its weights is read."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from specserve.runtime.api.errors import brief

from ....errors import RecipeError
from ....recipe import ModelName, is_hub_id
from ..sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from ..tensors import shapes_in
from .config import MERGE_ELSEWHERE, read_config
from .names import plain_name

PREFIX = "base_model.model."

_PARTS = {
    "a": r"lora_A\.weight|lora_embedding_A",
    "b": r"lora_B\.weight|lora_embedding_B",
    "bias": r"lora_B\.bias",
    "magnitude": r"lora_magnitude_vector(\.weight)?",
    "tokens": r"token_adapter\.trainable_tokens_delta",
}
_PART = re.compile(r"(?P<module>.+)\.(" + "|".join(f"(?P<{part}>{text})" for part, text in _PARTS.items()) + ")")
_FROZEN = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_TRAINED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_HUB_DOWNLOAD = re.compile(r"models--(?P<id>[^/\\]+)[/\\]snapshots[/\\](?P<commit>[0-9a-f]{40})[/\\]?$")


@dataclass(frozen=True)
class Pair:
    """The names of one module's tensors. A is [rank, inputs] and B is [outputs, rank]."""

    module: str
    a: str
    b: str
    bias: str | None = None
    magnitude: str | None = None  # DoRA's

    @property
    def is_embedding(self) -> bool:
        return self.a.endswith("lora_embedding_A")


@dataclass(frozen=True)
class TrainedTokens:
    tensor: str  # Its rows replace those of the tokens, whatever its name says.
    ids: list[int]


class Adapter:
    def __init__(self, source: Source) -> None:
        self.source, self.name = source, source.name
        self.config = read_config(source.read_json(ADAPTER_CONFIG), self.name)
        if ADAPTER_WEIGHTS not in source.files:
            advice = "A pickle is not read, so load it with PEFT and save_pretrained it to a folder."
            raise source.lacks(ADAPTER_WEIGHTS, advice if "adapter_model.bin" in source.files else "Save it again.")
        self.shapes = source.shapes([ADAPTER_WEIGHTS]) or shapes_in([self.fetch()])
        self.pairs: list[Pair] = []
        # These three are by the plain name of the base's tensor.
        self.trained: dict[str, str] = {}  # whole tensors of `modules_to_save`
        self.frozen: dict[str, str] = {}  # the base's own tensors as the trainer had them, which may be resized
        self.tokens: dict[str, TrainedTokens] = {}
        self._sort_tensors()

    def fetch(self) -> Path:
        return self.source.fetch(ADAPTER_WEIGHTS)

    def fault(self, text: str, advice: str = MERGE_ELSEWHERE) -> RecipeError:
        return RecipeError(f"The adapter {self.name} {text}. {advice}")

    @property
    def base(self) -> ModelName | None:
        """The base that the config names, if it can be reached from here.

        Only a folder's adapter may name a folder, so that a stranger's cannot choose files of this machine.
        A relative path starts where the trainer ran, which is taken to be the nearest folder above the adapter.
        """
        named = self.config.base_model_name_or_path
        for folder in Path(self.source.name).resolve().parents if named and self.source.commit is None else ():
            if os.path.isdir(folder / named):
                return ModelName.model_construct(model=str(folder / named))
        if found := _HUB_DOWNLOAD.search(named):
            return ModelName.model_construct(model=found["id"].replace("--", "/"), revision=found["commit"])
        return ModelName.model_construct(model=named, revision=self.config.revision) if is_hub_id(named) else None

    def check_rank(self, pair: Pair, name: str, experts: int = 1) -> None:
        """`name` is what the config's patterns are matched against."""
        rank, found = self.config.rank_of(name) * experts, (self.shapes[pair.a][0], self.shapes[pair.b][1])
        if found != (rank, rank):
            text = f"has matrices of ranks {found[0]} and {found[1]} for {name}, but its config implies {rank}"
            raise self.fault(text, f"Check that its {ADAPTER_CONFIG} is its own.")

    def _sort_tensors(self) -> None:
        if not self.shapes or any(0 in shape for shape in self.shapes.values()):
            raise self.fault("has empty weights", "Under DeepSpeed or FSDP, gather the shards before you save it.")
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self.shapes):
            name = key.removeprefix(PREFIX)
            if found := _PART.fullmatch(name):
                modules[found["module"]][next(part for part in _PARTS if found[part])] = key
            elif ".lora_" in name:
                raise self.fault(f"has the tensor {brief(key, 200)}, which is no part of a LoRA that PEFT has saved")
            else:
                self._add_whole(name, key)
        for module, parts in modules.items():
            if tensor := parts.pop("tokens", None):
                self.tokens[plain_name(f"{module}.weight")] = TrainedTokens(tensor, self.config.trained_tokens(module))
            if parts:
                self.pairs.append(self._pair(module, parts))
        if self.config.trainable_token_indices and not self.tokens:
            raise self.fault("sets trainable_token_indices, but has no rows for them", "Save it again.")

    def _add_whole(self, name: str, key: str) -> None:
        steps = name.split(".")
        modules = (".".join(steps[:end]) for end in range(1, len(steps)))
        is_listed = any(module.endswith(tuple(self.config.modules_to_save)) for module in modules)
        is_trained = _TRAINED.search(name) or (is_listed and ".original_module." not in name)
        # Beside resized embeddings, PEFT saves a trained tensor under two names.
        (self.trained if is_trained else self.frozen)[plain_name(_TRAINED.sub("", _FROZEN.sub("", name)))] = key

    def _pair(self, module: str, parts: dict[str, str]) -> Pair:
        config = self.config
        has_bias = config.lora_bias and "lora_embedding" not in parts.get("a", "")
        expected = {"a", "b", *["magnitude"] * config.use_dora, *["bias"] * has_bias}
        if parts.keys() != expected or any(len(self.shapes[parts[part]]) != 2 for part in "ab"):
            shown = ", ".join(f"{key.rpartition(module)[2][1:]} {list(self.shapes[key])}" for key in parts.values())
            raise self.fault(
                f"has {shown} for {module}, which is not a LoRA of a matrix with use_dora = {config.use_dora} "
                f"and lora_bias = {config.lora_bias}"
            )
        return Pair(module, **parts)
