"""Asks the installed transformers what it would make of a checkpoint, without any of its weights."""

import inspect
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from specserve.runtime.api.weight_names import unwrapped

from ...models.checkpoint import Checkpoint
from ...models.features import Refusal
from ...models.stored_tensors import ITS_OWN_CONFIG, Shapes, stored_shapes, wrong_shape


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would print its own report of each fault, in the middle of ours."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)


def read_config(checkpoint: Checkpoint) -> Any:
    """transformers' config, which also has the keys that it derives. It raises whatever transformers does."""
    from transformers import CONFIG_MAPPING

    config = json.loads(json.dumps(checkpoint.config), object_hook=_special_float)
    with _quietly():
        return CONFIG_MAPPING[config["model_type"]].from_dict(config)


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers saves one, as in Mamba 2's time_step_limit, in an object."""
    is_float = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if is_float else value


def is_transformers_5() -> bool:
    return not version("transformers").startswith("4.")


def call_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """Why the runner could not call the model's `forward`, which is known only where torch is installed."""
    if not find_spec("torch") or not (kind := _model_class(checkpoint)):
        return
    from specserve.runtime.backends.torch.checkpoint import CACHE_ARGUMENTS

    _, *parameters = inspect.signature(kind.forward).parameters.values()
    if getattr(kind, "_is_stateful", False) or not any(each.name in CACHE_ARGUMENTS for each in parameters):
        yield "keeps no KV cache that can be rolled back after a rejected draft"
    for each in parameters:
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "input_ids":
            yield f"takes no text without {each.name}"


@lru_cache(maxsize=4)
def load_refusal(checkpoint: Checkpoint) -> Refusal | None:
    """Load tensors that have a shape and no data, through the same renaming and joining as the real ones."""
    if not (find_spec("torch") and is_transformers_5()):
        return None
    if not (shapes := _pickled_shapes(checkpoint) or stored_shapes(checkpoint)) or None in shapes.values():
        return None
    import torch

    tensors = {unwrapped(name): torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        with _quietly():
            kind, config = _model_class(checkpoint), read_config(checkpoint)
            if kind.config_class is config.sub_configs.get("text_config"):  # It leaves out the vision tower.
                config = config.get_text_config()
            _, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                device_map="meta",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,
            )
    except Exception as error:
        return Refusal(f"does not load in transformers: {summary(error)}", ITS_OWN_CONFIG)
    if report["mismatched_keys"]:
        return Refusal(wrong_shape(*min(report["mismatched_keys"])), ITS_OWN_CONFIG)
    if missing := report["missing_keys"]:
        unread = f", and has others that it does not read, such as {min(report['unexpected_keys'], default='')!r}"
        return Refusal(
            f"lacks {len(missing)} of the tensors that transformers needs, such as {min(missing)}"
            + unread * bool(report["unexpected_keys"]),
            ITS_OWN_CONFIG,
        )
    return None


def _pickled_shapes(checkpoint: Checkpoint) -> Shapes:
    """A pickle has no header that the hub could send, so only a folder's are read, and none of their code is run."""
    with suppress(Exception):  # A damaged file is reported where its weights are needed.
        if not checkpoint.source.commit and checkpoint.weight_files[0].endswith(".bin"):
            import torch

            files = (torch.load(path, "meta", weights_only=True, mmap=True) for path in checkpoint.fetch_weights())
            return {name: tuple(tensor.shape) for file in files for name, tensor in file.items()}
    return {}


def summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")


def _model_class(checkpoint: Checkpoint) -> Any:
    """The class that the runner would load, or None if its module does not import here."""
    from specserve.runtime.backends.torch.checkpoint import auto_class

    try:
        with _quietly():
            return auto_class(checkpoint.config.get("model_type"))._model_mapping[type(read_config(checkpoint))]
    except (ImportError, KeyError, ValueError):
        return None
