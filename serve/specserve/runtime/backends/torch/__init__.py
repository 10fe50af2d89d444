"""The `torch` backend: any causal language model of transformers, run in this process."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from ..record import IN_PROCESS_OPTIONS, Backend

BACKEND = Backend(
    name="torch",
    image="specserve:torch",
    quantizations=("none", "int8"),
    options=IN_PROCESS_OPTIONS,
    device="any",
    needs=("torch",),
    draft_methods=("model", "lookup", "eagle3", "dflash", "mtp"),
    model_keys=("dtype", "gpus", "device", "compile", "runner"),
    modules=("torch", "transformers", "accelerate"),
    in_process=True,
    exact=None,
    loads_with_transformers=True,
)

_RECURRENT_SINCE = (5, 27)  # The runner uses this release's interface for the states of recurrent layers.


def recurrent_obstacle() -> str | None:
    """Why the installed transformers cannot serve a model with recurrent layers, or None if it can."""
    installed = version("transformers")
    if tuple(map(int, installed.split(".")[:2])) >= _RECURRENT_SINCE:
        return None
    return "that takes transformers {}.{} or later, and this is {}".format(*_RECURRENT_SINCE, installed)


@dataclass(frozen=True)
class TorchSettings:
    """The manifest's settings for each model."""

    dtype: Literal["auto", "float16", "bfloat16", "float32"]
    device: Literal["auto", "cpu", "cuda"]
    gpus: list[int] | None
    compile: bool
    trust_remote_code: bool
    runner: Literal["auto", "fast", "transformers"] = "auto"
    kv_tokens: int | None = None  # what the memory plan gives its KV cache on a GPU; None is enough for every slot
    expand_mxfp4: bool = False  # It is always expanded on the CPU.
