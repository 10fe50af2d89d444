"""The keys of a recipe. Rules that need only the recipe live here; `specbuild.models.plan` has the rest."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from specserve.machine.gpu_catalog import KNOWN_GPUS, gpu_named, nearest_gpu
from specserve.runtime.api.errors import brief
from specserve.runtime.api.options import MAX_DRAFT_TOKENS
from specserve.runtime.backends import BACKENDS

from .chat import Chat
from .sections import (
    ModelName,
    NamedModel,
    NamesModel,
    Section,
    beside_recipe,
    checked_revision,
    context_of,
    found_model,
    is_elsewhere,
)
from .trtllm_options import parse_flags

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]

QUANTIZATIONS = {name: backend.quantizations for name, backend in BACKENDS.items()}
_BACKEND_KEYS = {key for backend in BACKENDS.values() for key in backend.model_keys}
# On tensorrt, one Python process keeps up with about this many requests, at two engine calls a round.
_REQUESTS_PER_INSTANCE = 8
BUILT_IN_METHODS = ("mtp", "dspark")  # the kinds of head that a target's own checkpoint may hold
NODE_GPUS = 8  # the most that one machine has
_MAX_GPUS = 128

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_NOT_A_NAME = (
    "cannot name a folder and a URL. Use up to 64 letters, digits, '_', '.' and '-', starting with a letter or digit"
)


class ModelSpec(Section, NamesModel):
    # `method` comes first because the validator of `model` reads it.
    method: Literal["auto", "model", "eagle3", "dflash", "dspark", "mtp"] = Field(
        default="auto",
        description="For a draft: its kind. By default its checkpoint tells. A built-in head needs no model.",
    )
    model: str = Field(description="A Hugging Face hub id, or a folder relative to the recipe.")
    revision: str | None = Field(default=None, description="A branch, tag or commit of a hub model.")
    base: NamedModel | None = Field(
        default=None, description="For a LoRA adapter: the model to merge it into. By default the one that it names."
    )
    quantization: str | None = Field(default=None, description="`none` keeps the checkpoint's own numbers.")
    dtype: Literal["auto", "float16", "bfloat16", "float32"] = Field(
        default="auto", description="The type that unquantized numbers are computed in."
    )
    tensor_parallel: int = Field(default=1, ge=1, le=_MAX_GPUS, description="How many GPUs share each layer.")
    pipeline_parallel: int = Field(
        default=1, ge=1, le=_MAX_GPUS, description="Into how many stages the layers go, each on GPUs of its own."
    )
    nodes: int = Field(default=1, ge=1, le=_MAX_GPUS, description="How many machines hold those GPUs, in equal parts.")
    expert_parallel: int = Field(
        default=1,
        ge=1,
        le=_MAX_GPUS,
        description="Into how many groups a layer's GPUs divide a mixture's experts.",
    )
    gpus: list[int] | None = Field(default=None, description="Which GPUs of each machine, one for each of its ranks.")
    max_seq_len: int | None = Field(
        default=None, ge=2, description="For a draft: past this length a request goes on without it."
    )
    kv_cache_quantization: Literal["none", "fp8"] = Field(default="none", description="How keys and values are stored.")
    calibration: str | None = Field(
        default=None, description="A file of texts like your traffic, by which the weights are quantized."
    )
    build_flags: list[str] = Field(default=[], description="Extra flags for trtllm-build.")
    trust_remote_code: bool = Field(default=False, description="Allow Python code from the checkpoint to run.")
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="torch: by default a GPU if there is one."
    )
    compile: bool = Field(default=False, description="torch: use torch.compile, with CUDA graphs on a GPU.")
    runner: Literal["auto", "fast", "transformers"] = Field(
        default="auto", description="torch: by default the fast runner, wherever it can serve the model."
    )

    @property
    def ranks(self) -> int:
        """How many GPUs share each layer."""
        return len(self.gpus) * self.nodes // self.pipeline_parallel if self.gpus else self.tensor_parallel

    @property
    def node_gpus(self) -> list[int]:
        """The GPUs that it takes on each of its machines."""
        return self.gpus or list(range(-(-self.tensor_parallel * self.pipeline_parallel // self.nodes)))

    def unlike(self, target: "ModelSpec") -> dict[str, Any]:
        """The keys in which a draft that runs inside its target differs from it, with the target's value of each."""
        theirs = {
            "gpus": target.node_gpus,
            "nodes": target.nodes,
            "pipeline_parallel": target.pipeline_parallel,
            "tensor_parallel": target.ranks,
            "expert_parallel": target.expert_parallel,
            "kv_cache_quantization": target.kv_cache_quantization,
        }
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        return {key: value for key, value in theirs.items() if given.get(key, value) != value}

    @model_validator(mode="before")
    @classmethod
    def _built_in_head_has_no_model(cls, data: Any) -> Any:
        return {"model": "", **data} if isinstance(data, dict) and data.get("method") in BUILT_IN_METHODS else data

    @field_validator("model")
    @classmethod
    def _find_model(cls, value: str, info: ValidationInfo) -> str:
        if info.data.get("method") in BUILT_IN_METHODS and not value:
            return value
        return found_model(value, info)

    @field_validator("base")
    @classmethod
    def _base_needs_model(cls, value: ModelName | None, info: ValidationInfo) -> ModelName | None:
        if value and info.data.get("model") == "":
            raise ValueError("applies only to a LoRA adapter, and this section names no model. Remove it")
        return value

    @field_validator("revision")
    @classmethod
    def _revision_needs_hub(cls, value: str | None, info: ValidationInfo) -> str | None:
        return checked_revision(value, info)

    @field_validator("quantization")
    @classmethod
    def _backend_has_quantization(cls, value: str | None, info: ValidationInfo) -> str | None:
        choices = QUANTIZATIONS.get(_backend(info))
        if value is not None and choices and value.lower() not in choices:
            raise ValueError(f"is not one of the {_backend(info)} backend's: {', '.join(choices)}")
        return value and value.lower()

    @field_validator(*_BACKEND_KEYS)
    @classmethod
    def _backend_has_key(cls, value: Any, info: ValidationInfo) -> Any:
        key = str(info.field_name)
        backends = [name for name, backend in BACKENDS.items() if key in backend.model_keys]
        # Every backend accepts a key's default. One that has no dtype key computes in float32, so it accepts that.
        neutral = value == cls.model_fields[key].default or (key, value) == ("dtype", "float32")
        if not neutral:
            _require_backend(backends, info)
        return value

    @field_validator("gpus", "build_flags", mode="before")
    @classmethod
    def _one_as_a_list(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and info.field_name == "gpus":
            return value.split(",")
        return [value] if isinstance(value, (str, int)) else value

    @field_validator("gpus")
    @classmethod
    def _one_gpu_for_each_rank(cls, value: list[int] | None, info: ValidationInfo) -> list[int] | None:
        if value is not None and (not value or len(set(value)) != len(value) or not set(value) <= set(range(8))):
            raise ValueError("must be different GPU numbers from 0 to 7")
        ranks, stages, nodes = (info.data.get(key, 1) for key in ("tensor_parallel", "pipeline_parallel", "nodes"))
        if value and (len(value) * nodes % stages or ranks not in (1, len(value) * nodes // stages)):
            spread = f", in {stages} stages on {nodes} nodes" if stages * nodes > 1 else ""
            raise ValueError(f"must name one GPU for each of tensor_parallel's {ranks} ranks{spread}")
        return value

    @field_validator("tensor_parallel", "expert_parallel")
    @classmethod
    def _backend_has_so_many_gpus(cls, value: int, info: ValidationInfo) -> int:
        spreading = [name for name, backend in BACKENDS.items() if "nodes" in backend.model_keys]
        if value > NODE_GPUS and _backend(info) not in spreading:
            raise ValueError(f"is more than one machine's {NODE_GPUS} GPUs. Use `backend: {spreading[0]}` and `nodes`")
        return value

    @field_validator("calibration")
    @classmethod
    def _find_calibration(cls, value: str | None, info: ValidationInfo) -> str | None:
        path = beside_recipe(value or "", info)
        if value is not None and not (is_elsewhere(path, info) or path.is_file()):
            raise ValueError(f"is not a file (there is none at {path})")
        return value and str(path.absolute())

    @field_validator("build_flags")
    @classmethod
    def _known_flags(cls, value: list[str]) -> list[str]:
        parse_flags(value)
        return value


class SpeculationSection(Section):
    max_draft_tokens: int = Field(
        default=8, ge=1, le=MAX_DRAFT_TOKENS, description="The most tokens that a round proposes in a row."
    )
    built_in_head: bool = Field(
        default=True, description="Without a `draft`, cpu and torch draft with the target's own MTP head if it has one."
    )
    prompt_lookup: bool = Field(default=True, description="Also draft by copying from the request's own text.")


class Limits(Section):
    max_seq_len: int | None = Field(
        default=None, ge=2, description="Prompt plus output, in tokens. By default the target's context, up to 4096."
    )
    max_batch_size: int = Field(default=8, ge=1, le=1024, description="Requests that run at once; the rest wait.")
    max_queue: int = Field(default=128, ge=0, le=100_000, description="Requests that may wait; more are refused.")
    max_num_tokens: int | None = Field(default=None, ge=2, description="The most tokens in one step of a model.")
    engine_timeout: float = Field(
        default=120, gt=0, le=86400, description="Seconds to wait for an engine's next response."
    )


class Recipe(Section):
    version: int = Field(default=1, description="The version of the recipe format.")
    name: str | None = Field(default=None, description="The Triton model that clients call. By default the target's.")
    backend: BackendName = Field(description="What runs the models.")
    target: ModelSpec = Field(description="The model whose answers are served.")
    draft: ModelSpec | None = Field(
        default=None, description="A small model, of any family on most backends, or a trained head."
    )
    adapters: dict[str, NamedModel] = Field(
        default={}, description="LoRA adapters of the target, by the name with which a request chooses one."
    )
    speculation: SpeculationSection = SpeculationSection()
    limits: Limits = Limits()
    chat: Chat = Chat()
    sampling_defaults: Literal["specserve", "tensorrt_llm"] = Field(
        default="specserve", description="With tensorrt_llm, a request with neither top_k nor top_p is greedy."
    )
    gpu: str | None = Field(default=None, description="The GPU to plan for. By default this machine's.")
    gpu_memory_gib: float | None = Field(
        default=None, gt=0, le=4096, description="The memory that the models may use on each GPU."
    )
    engine_args: dict[str, JsonValue] = Field(default={}, description="Further arguments for vLLM or the LLM API.")

    @property
    def model_name(self) -> str:
        derived = re.sub(r"[^a-z0-9_.-]+", "-", Path(self.target.model).name.lower()).strip("_.-")[:64]
        return self.name or (derived if _is_model_name(derived) else "model")

    @property
    def instances(self) -> int:
        """How many instances of the public model Triton runs."""
        return min(-(-self.limits.max_batch_size // _REQUESTS_PER_INSTANCE), BACKENDS[self.backend].max_instances)

    @field_validator("version")
    @classmethod
    def _known_version(cls, value: int) -> int:
        if value != 1:
            raise ValueError("is not a format that this release reads. Write 1, or upgrade specserve")
        return value

    @field_validator("target")
    @classmethod
    def _target_has_no_method(cls, value: ModelSpec) -> ModelSpec:
        if value.method != "auto":
            raise ValueError(f"has `method: {value.method}`, which only a draft takes. Move it under `draft`")
        return value

    @field_validator("engine_args", "adapters")
    @classmethod
    def _backend_has_key(cls, value: Any, info: ValidationInfo) -> Any:
        backends = [name for name, backend in BACKENDS.items() if info.field_name in backend.recipe_keys]
        if value:
            _require_backend(backends, info)
        return value

    @field_validator("adapters")
    @classmethod
    def _usable_adapter_names(cls, value: dict[str, ModelName]) -> dict[str, ModelName]:
        if unusable := [name for name in value if not _is_model_name(name)]:
            raise ValueError(f"has the name {brief(unusable[0])}, which {_NOT_A_NAME}")
        if len({name.lower() for name in value}) < len(value):
            raise ValueError("has names that differ only in case, and would share a folder. Rename one")
        return value

    @field_validator("gpu")
    @classmethod
    def _known_gpu(cls, value: str | None) -> str | None:
        if value is None or gpu_named(value):
            return value
        if (nearest := nearest_gpu(value)) is None:
            known = ", ".join(gpu.name for gpu in KNOWN_GPUS)
            raise ValueError(f"is not one of {known}. For another, leave it out and set gpu_memory_gib")
        return nearest.name

    @field_validator("gpu_memory_gib")
    @classmethod
    def _backend_has_gpus(cls, value: float | None, info: ValidationInfo) -> float | None:
        if value and (backend := BACKENDS.get(_backend(info))) and backend.device == "cpu":
            raise ValueError(f"does not apply to the {backend.name} backend, which uses no GPU. Remove it")
        return value

    @field_validator("name")
    @classmethod
    def _usable_name(cls, value: str | None) -> str | None:
        if value is not None and not _is_model_name(value):
            raise ValueError(_NOT_A_NAME)
        return value


def _require_backend(backends: list[str], info: ValidationInfo) -> None:
    if _backend(info) in BACKENDS and _backend(info) not in backends:
        raise ValueError(f"does not apply to the {_backend(info)} backend, only to {' and '.join(backends)}. Remove it")


def _is_model_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and name != "manifest.json" and ".." not in name


def _backend(info: ValidationInfo) -> str:
    return str(context_of(info).get("backend"))
