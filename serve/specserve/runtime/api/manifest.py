"""`manifest.json`: all that a server or a launcher needs to know about a model repository."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import InvalidRequest, SpecserveError, brief
from .files import parse_json
from .heads import HeadEntry
from .results import ModelInfo

FILE_NAME = "manifest.json"
OWN_PREFIX = ".specserve-"  # starts the temporary names that a build or a pull uses
STAGING = f"{OWN_PREFIX}staging"  # the folder in which a build prepares a repository's next contents
FORMAT = "specserve-repository"
VERSION = 1
_REBUILD = "Write it with `specserve build RECIPE --out DIR`."

T = TypeVar("T")
Role = Literal["target", "draft"]


class RepositoryError(SpecserveError):
    """A folder is not a model repository that can be served."""


@dataclass(frozen=True)
class TensorRtEngine:
    triton_model: str
    version: str  # of TensorRT-LLM
    gpu_name: str | None  # as the driver names it, or as the recipe does for an engine that was built elsewhere
    gpus: list[int]
    padded_vocab_size: int
    logits_dtype: str
    bytes_per_gpu: int  # of weights


@dataclass(frozen=True)
class EngineEntry:
    model: str  # the hub id or the folder's name, for people
    revision: str | None
    path: str  # from the repository's root
    quantization: str
    vocab_size: int
    max_seq_len: int
    tensorrt: TensorRtEngine | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # as stored; each backend has its own class for them

    def settings_as(self, kind: type[T]) -> T:
        return _validated(kind, self.settings, f"The settings of {self.model} in {FILE_NAME} are damaged")


@dataclass(frozen=True)
class AdapterEntry:
    """A LoRA adapter that a request may choose. Its folder has PEFT's layout."""

    path: str  # from the repository's root
    rank: int  # the largest of any of its layers
    model: str = ""  # the hub id or the folder's name, for people
    revision: str | None = None


@dataclass(frozen=True)
class ChatSettings:
    """The recipe's `chat`. Its template is among the tokenizer's files."""

    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_format: str = "auto"
    reasoning_format: str = "auto"


@dataclass(frozen=True)
class Footprint:
    """The bytes that one model or head takes on each of its GPUs, or of the host's memory if it has no GPUs."""

    role: Role
    gpus: list[int]
    weights: float
    workspace: float
    kv_per_token: int
    sequence_tokens: int  # the tokens of KV cache that a full-length request takes
    takes_share: bool = False  # Its KV cache is a share of the memory that is free as it loads, whatever its budget.
    files: float = 0  # the size of its files in the repository, for all its GPUs together
    request_bytes: int = 0  # of KV cache that a request takes beside its tokens: sliding windows and recurrent states
    reserved_bytes: int = 0  # of KV cache that the engine needs however few requests run

    @property
    def fixed(self) -> float:
        return self.weights + self.workspace + self.reserved_bytes

    @property
    def kv_per_sequence(self) -> int:
        return self.kv_per_token * self.sequence_tokens + self.request_bytes


def gpus_of(footprint: Iterable[Footprint]) -> list[int]:
    return sorted({gpu for part in footprint for gpu in part.gpus})


def slots_of(max_batch_size: int, instances: int) -> int:
    """The most requests that one instance runs at once. It may use slots that the other instances leave free."""
    return min(max_batch_size, 2 * -(-max_batch_size // instances))


@dataclass(frozen=True)
class Manifest:
    name: str
    backend: str
    built_by: str
    tokenizer: str  # from the repository's root
    end_ids: list[int]
    max_batch_size: int
    max_draft_tokens: int
    prompt_lookup: bool
    target: EngineEntry
    draft: EngineEntry | None
    instances: int = 1  # of the public model
    engine_timeout: float = 120.0
    max_queue: int = 128
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # path -> size and sha256
    max_num_tokens: int | None = None  # from the recipe, for the models that run in process
    sampling_defaults: str = "specserve"
    chat: ChatSettings = field(default_factory=ChatSettings)
    generation_defaults: dict[str, float] = field(default_factory=dict)  # from the checkpoint, as request options
    adapters: dict[str, AdapterEntry] = field(default_factory=dict)  # by the name that requests give
    head: HeadEntry | None = None  # A repository has a draft model or a head, never both.
    footprint: list[Footprint] = field(default_factory=list)  # `specbuild.migrations` supplies it for older manifests.
    nodes: int = 1  # the machines that the target is spread over; each has the whole footprint
    draft_tokenizer: str | None = None  # from the repository's root, if the draft model's differs from the target's

    @property
    def engines(self) -> list[EngineEntry]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def gpus(self) -> list[int]:
        return gpus_of(self.footprint)

    @property
    def draft_timeout(self) -> float:
        """A request can go on without the draft model, so it waits less for it than for the target."""
        return self.engine_timeout / 4

    @property
    def fair_share(self) -> int:
        """Each instance's equal share of `max_batch_size`."""
        return -(-self.max_batch_size // self.instances)

    @property
    def slots(self) -> int:
        return slots_of(self.max_batch_size, self.instances)

    def info(self, chat: bool) -> ModelInfo:
        most = self.max_draft_tokens if self.draft or self.head or self.prompt_lookup else 0
        target = self.target
        return ModelInfo(
            *(self.name, self.backend, target.model, chat, target.max_seq_len, most, self.max_batch_size),
            generation_defaults=self.generation_defaults,
            adapters=tuple(self.adapters),
        )

    def check_adapter(self, name: str | None) -> None:
        if name is not None and name not in self.adapters:
            served = (
                f"Name one of {', '.join(self.adapters)}" if self.adapters else "List it in the recipe's `adapters`"
            )
            raise InvalidRequest(
                f"adapter is {brief(name)}, which {self.name} does not have. {served}, or leave it out.",
                param="adapter",
            )

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        path = root / FILE_NAME
        if not path.is_file():
            raise RepositoryError(f"{root} is not a finished model repository: it has no {FILE_NAME}. {_REBUILD}")
        return cls.parse(path.read_bytes(), str(root))

    @classmethod
    def parse(cls, content: bytes, root: str) -> "Manifest":
        """`root` names the repository in errors."""
        path = f"{root}/{FILE_NAME}"
        try:
            data = parse_json(content)
            if data["format"] != FORMAT:
                raise RepositoryError(f"{root} holds {data['format']}, not a model repository. {_REBUILD}")
            if data["version"] > VERSION:
                raise RepositoryError(
                    f"{path} has format version {data['version']}, and this release reads up to {VERSION}. "
                    "Upgrade specserve."
                )
        except (ValueError, KeyError, TypeError) as error:
            raise RepositoryError(f"{path} is damaged ({error!r}). {_REBUILD}") from error
        return _validated(cls, data, f"{path} is damaged")


def _validated(kind: type[T], data: object, complaint: str) -> T:
    """Keys may be added within a version, so those that this release does not know are skipped."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise RepositoryError(
            f"{complaint} ({'.'.join(map(str, first['loc']))}: {first['msg']}). {_REBUILD}"
        ) from error
