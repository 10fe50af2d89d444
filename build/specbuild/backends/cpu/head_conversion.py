"""Writes a head's engine. Its error can only lower the acceptance, so in int8 it is rounded without calibration."""

from pathlib import Path

import numpy as np

from specserve.runtime.api.heads import DRAFT_IDS
from specserve.runtime.backends.cpu.stored import write_engine_files
from specserve.runtime.engine.head_rows import draft_ids

from ...errors import RecipeError
from ...models.heads import HeadPlan
from .conversion import Named, Weights, converted
from .heads import head_layout
from .quantize import quantize


def write_head(head: HeadPlan, quantization: str, scratch: Path, folder: Path) -> None:
    files, shape = head.checkpoint.fetch_weights(), head.computed_shape
    assert shape
    files = [_unpickled(path, scratch, head) for path in files] if head.is_pickled else files
    weights = Weights(files, head.checkpoint.name, head.stored_names)
    if fault := next(shape.faults(weights.shapes), None):
        raise RecipeError(f"The {head.label} {fault}. Mend its config.json, or choose another head.")
    try:
        ids = draft_ids(shape, weights.integers(DRAFT_IDS) if DRAFT_IDS in weights else None)
    except ValueError as error:
        raise RecipeError(f"The d2t of the {head.label} {error}") from error
    layout = head_layout(shape, weights.shapes)

    def tensors() -> Named:
        yield from [("draft_ids", ids.astype(np.float32))] if ids is not None else ()
        for name, tensor in converted(layout, weights, f"Building the {head.label}"):
            if quantization == "none" or name not in layout.shape.matrix_names:
                yield name, tensor
                continue
            unobserved = np.zeros((1, len(tensor)), np.float32)
            parts = quantize(np.array(tensor, np.float32, order="C"), unobserved, int4=False)
            yield from ((name + ending, part) for ending, part in parts.items())

    write_engine_files(folder, layout.shape.spec(quantization), tensors())


def _unpickled(path: Path, scratch: Path, head: HeadPlan) -> Path:
    import torch
    from safetensors.torch import save_file

    try:  # A pickle can run code as it loads, which `weights_only` forbids.
        tensors = {name: each.contiguous().clone() for name, each in torch.load(path, "cpu", weights_only=True).items()}
    except Exception as error:
        raise RecipeError(
            f"{path.name} of the {head.label} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Download it again, or save its weights as model.safetensors."
        ) from error
    save_file(tensors, copy := scratch / f"{path.stem}.safetensors")
    return copy
