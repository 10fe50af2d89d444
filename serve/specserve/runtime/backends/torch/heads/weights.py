"""Reads a head's weights, in either layout, and checks them against its description."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ....api.heads import DRAFT_IDS, EMBEDDINGS, LM_HEAD, HeadShape, tensor_name, weight_files
from ..checkpoint import ModelError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def read_weights(folder: Path, name: str, shape: HeadShape, tables: tuple[Any, Any]) -> dict[str, Any]:
    """The tensors, on the device and in the type of the target's `tables`, which stand in for any that it lacks.

    `DRAFT_IDS` is the target's id of each of the head's tokens, and is absent if they are the same.
    """
    stored = _read_files(folder, name)
    if fault := next(shape.faults({key: tensor.shape for key, tensor in stored.items()}), None):
        raise ModelError(f"The head {name} {fault}. Mend its config.json, or choose another head.")
    embeddings, lm_head = tables
    named = {known: tensor for key, tensor in stored.items() if (known := tensor_name(key))}
    offsets = named.pop(DRAFT_IDS, None)
    if packed := next((key for key, tensor in named.items() if tensor.dtype not in _FLOATS), None):
        raise ModelError(f"{packed} of the head {name} is {named[packed].dtype}. Choose a head that is not quantized.")
    if embeddings.shape[1] != shape.hidden_size and not named.keys() >= {EMBEDDINGS, LM_HEAD}:
        raise ModelError(
            f"The head {name} needs embeddings of width {shape.hidden_size}, but the target's have "
            f"{embeddings.shape[1]}. Choose a head that has its own."
        )
    weights = {key: tensor.to(embeddings.device, embeddings.dtype) for key, tensor in named.items()}
    ids = torch.arange(shape.draft_vocab_size) + (0 if offsets is None else offsets.long())
    if ids.min() < 0 or ids.max() >= shape.vocab_size or len(ids.unique()) < len(ids):
        raise ModelError(
            f"The d2t of the head {name} does not lead to different tokens of the target. "
            "It must hold the target's id minus the head's, for each of the head's tokens."
        )
    if not torch.equal(ids, torch.arange(shape.vocab_size)):
        weights[DRAFT_IDS] = ids.to(embeddings.device)
    if LM_HEAD not in weights:
        rows = lm_head[ids.to(lm_head.device)] if DRAFT_IDS in weights else lm_head[: shape.vocab_size]
        weights[LM_HEAD] = rows.to(embeddings.device, embeddings.dtype)
    return {EMBEDDINGS: embeddings, **weights}


def _read_files(folder: Path, name: str) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            # A pickle could run any code as it loads, which `weights_only` forbids.
            read = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
            tensors |= {str(key): tensor.detach() for key, tensor in read.items()}
        except Exception as error:
            raise ModelError(
                f"{path.name} of the head {name} is damaged, or holds more than tensors ({type(error).__name__}). "
                "Download it again, or save its weights as model.safetensors."
            ) from error
    return tensors
