"""The Triton models in `model_repo/`, from which repositories are made."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf import text_format

from specserve import runtime
from specserve.launch.snapshot import stored_config
from specserve.runtime.api.manifest import Manifest
from specserve.runtime.api.options import OPTIONS
from specserve.runtime.api.outputs import OUTPUTS
from specserve.runtime.api.results import ModelInfo
from specserve.runtime.backends import backend_named

if TYPE_CHECKING:
    from specserve.runtime.text.chat.conversation import ChatFormat

# An installed specserve of another release must not shadow the repository's own copy.
RUNTIME_NAME = "_specserve_runtime"


def template_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    # In an editable install the packaged copy goes stale, so the checkout's comes first.
    checkout = package.parents[1] / "model_repo"
    in_checkout = package.parent.name == "build" and checkout.is_dir()
    return (checkout if in_checkout else package / "model_repo") / name


def public_code(model_name: str) -> dict[str, Path]:
    """The public model's code: each file's path in a repository, and its source."""
    sources = Path(runtime.__file__).parent
    code = (path for path in sorted(sources.rglob("*")) if path.suffix in (".py", ".c", ".h"))
    return {
        f"{model_name}/1/model.py": template_folder("public") / "1" / "model.py",
        **{f"{model_name}/1/{RUNTIME_NAME}/{path.relative_to(sources).as_posix()}": path for path in code},
    }


def model_info(manifest: Manifest, chat: "ChatFormat | None") -> ModelInfo:
    info = backend_named(manifest.backend).describe(manifest.info(chat=chat is not None))
    return chat.describe(info) if chat else info


def describe_in(config: Any, manifest: Manifest, chat: "ChatFormat | None") -> None:
    """Clients learn about the model from its config's parameters."""
    for key, value in model_info(manifest, chat).to_parameters().items():
        config.parameters[key].string_value = value


def read_config(name: str) -> Any:
    """The template's configuration. The public model's also gets an input for each option, and its outputs."""
    config = stored_config(template_folder(name))
    if name == "public":
        for option in OPTIONS.values():
            dims = [-1 if option.type.max_items else 1]
            config.input.add(name=option.tensor, data_type=_config_type(option.type.datatype), dims=dims, optional=True)
        for output in OUTPUTS:
            encoding = output.encoding
            config.output.add(name=output.name, data_type=_config_type(encoding.datatype), dims=encoding.dims)
    return config


def _config_type(datatype: str) -> str:
    """A model's configuration spells data types differently from Triton's protocol."""
    return "TYPE_" + datatype.replace("BYTES", "STRING")


def configure_draft(config: Any) -> None:
    """Make an engine's model into a draft's. Parameters that it already has stay.

    A draft is never streamed, and Triton hands over the answer of a model that is not decoupled with less work. Its
    steps are so short that launching their kernels is much of their time, so it gets a CUDA graph for each size of
    batch. The target has none: its steps are long, and one that holds a verification could not use a graph.
    """
    config.model_transaction_policy.decoupled = False
    for key, value in (("cuda_graph_mode", "true"), ("cuda_graph_cache_size", str(config.max_batch_size))):
        if key not in config.parameters:
            config.parameters[key].string_value = value


def write_config(config: Any, root: Path) -> None:
    (root / config.name / "1").mkdir(parents=True, exist_ok=True)
    (root / config.name / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")
