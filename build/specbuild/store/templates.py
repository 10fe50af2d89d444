"""The Triton models in `model_repo/`, from which repositories are made."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from specserve.runtime.api.options import OPTIONS


def template_folder(name: str) -> Path:
    package = Path(__file__).parents[1]
    # In an editable install the packaged copy goes stale, so the checkout's comes first.
    checkout = package.parents[1] / "model_repo"
    in_checkout = package.parent.name == "build" and checkout.is_dir()
    return (checkout if in_checkout else package / "model_repo") / name


def read_config(name: str) -> Any:
    text = (template_folder(name) / "config.pbtxt").read_text(encoding="utf-8")
    config = text_format.Parse(text, model_config_pb2.ModelConfig())
    for option in OPTIONS.values() if name == "public" else ():
        datatype = "TYPE_" + option.type.datatype.replace("BYTES", "STRING")
        config.input.add(
            name=option.tensor, data_type=datatype, dims=[-1 if option.type.max_items else 1], optional=True
        )
    return config


def write_config(config: Any, root: Path) -> None:
    (root / config.name / "1").mkdir(parents=True, exist_ok=True)
    (root / config.name / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")
