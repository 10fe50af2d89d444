"""Compares a checkpoint's tensors with its config, from their names and shapes alone.

A loader trusts the config. Given other tensors it fails after the download, or fills what it misses with random
numbers. Every tensor is compared for the families in `FAMILIES`, and the layers and the tables for any other.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from specserve.runtime.api.weight_names import unwrapped

from ..errors import RecipeError
from .architecture import family_of
from .checkpoint import Checkpoint
from .checkpoint.quantization import MODELOPT_FILE
from .checkpoint.tensors import is_weight
from .features import Refusal, unreadable
from .model_plan import ModelPlan
from .tensor_shapes import EMBEDDINGS, LM_HEAD, MIXTURES, expected_shapes

# The ways in which a whole checkpoint may differ from the usual layout. Each backend's loader reads some of them.
Layout = Literal["wrapped", "other prefix", "head only"]
ANY_LAYOUT: tuple[Layout, ...] = ("wrapped", "other prefix", "head only")
Shapes = Mapping[str, tuple[int, ...] | None]

ITS_OWN_CONFIG = "Check that its config.json is its own."
SAVE_AGAIN = "Load it with transformers, and save_pretrained it to a folder."

_MOST_HEADERS = 16  # On the hub, each shard's header takes two requests.
_USUAL_PREFIXES = ("model.", "language_model.model.", "model.language_model.")
_FIRST_NORM = "layers.0.input_layernorm.weight"
_TABLE = re.compile(r"(embed|wte)[a-z_]*\.(q?weight|embedding)")
_HEAD = re.compile(r"(head|output|embed_out|unembed|predictions|transformer\.ff_out)\w*\.(\w+\.)*q?weight")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.")
_MLP = re.compile(r"\.(mlp|block_sparse_moe)\.")
_QUANTIZED = re.compile(r"_proj\.(qweight|weight_packed|weight_scale|weight_scale_inv)$")
# With these keys, one stored layer may count as several, or a layer may do nothing and store nothing.
_UNCOUNTED_LAYERS = re.compile(r"loop|cycles|^num_layers$|^block_configs$")


@dataclass(frozen=True)
class Expected:
    """Every tensor that a config implies, by the names that transformers' class gives them."""

    shapes: Mapping[str, tuple[int, ...]]
    layers: int
    tied_embeddings: bool
    is_spare: Callable[[str], bool]  # whether a further tensor, by its stored name, changes no answer


@lru_cache(maxsize=4)
def stored_shapes(checkpoint: Checkpoint) -> Shapes:
    """A shape is None if only the index was read. Nothing is known of one pickle, or of weights that are missing."""
    try:
        is_quick = not checkpoint.source.commit or len(checkpoint.weight_files) <= _MOST_HEADERS
    except RecipeError:
        return {}
    return (is_quick and checkpoint.tensor_shapes) or dict.fromkeys(checkpoint.weight_index.get("weight_map", ()))


def decoder_prefix(names: Iterable[str]) -> str | None:
    """What comes before `layers.` in the names of a Llama-like decoder, once any wrappers are taken off."""
    found = (name.removesuffix(_FIRST_NORM) for name in map(unwrapped, names) if name.endswith(_FIRST_NORM))
    return min(found, key=lambda prefix: (prefix not in _USUAL_PREFIXES, len(prefix)), default=None)


def by_usual_name(names: Collection[str]) -> dict[str, str]:
    """The stored name of each tensor of a Llama-like decoder, by the name that transformers' class gives it."""
    prefix = decoder_prefix(names)

    def usual(name: str) -> str:
        if name == LM_HEAD or name.endswith(f".{LM_HEAD}"):
            return LM_HEAD
        return f"model.{name.removeprefix(prefix)}" if prefix is not None and name.startswith(prefix) else name

    return {usual(unwrapped(name)): name for name in names}


def tensor_refusals(
    model: ModelPlan, reads: Collection[Layout] = (), expected: Expected | None = None
) -> Iterator[Refusal]:
    """`reads` names the unusual layouts that the backend's loader takes. It may know more families than we do here."""
    if not (shapes := stored_shapes(model.checkpoint)):
        return
    if not model.checkpoint.quantization and (scale := next(filter(_QUANTIZED.search, shapes), None)):
        reason = f"has quantized weights, with tensors such as {scale!r}, but no file that says how they are quantized"
        yield Refusal(reason, f"Restore its quantization_config or its {MODELOPT_FILE}.")
        return
    expected = expected or _expected(model)
    faults = _faults(model, shapes, expected) if expected else _general_faults(model.checkpoint, shapes)
    if fault := next(faults, None):  # One wrong key makes hundreds of tensors wrong.
        yield Refusal(fault, ITS_OWN_CONFIG)
    else:
        yield from (refusal for layout, refusal in unusual_layouts(model).items() if layout not in reads)


def strict_tensor_refusals(
    model: ModelPlan, reads: Collection[Layout] = (), expected: Expected | None = None
) -> Iterator[Refusal]:
    """For a loader that also fails on a weight for which the config has no place."""
    expected = expected or _expected(model)
    yield from (refusals := list(tensor_refusals(model, reads, expected)))
    if refusals or not expected:
        return
    names = by_usual_name(stored_shapes(model.checkpoint))
    further = (names[name] for name in names.keys() - expected.shapes.keys() if is_weight(name))
    if unused := sorted(name for name in further if not expected.is_spare(name)):
        reason = f"has {len(unused)} tensors that its architecture does not use, such as {unused[0]!r}"
        yield Refusal(reason, f"{ITS_OWN_CONFIG} If it is, save the model without them.")


def is_read_in_full(model: ModelPlan) -> bool:
    """Whether we know each of its tensors. Quantized ones have other names and shapes in every format."""
    checkpoint, family = model.checkpoint, family_of(model.checkpoint.config)
    if not family or checkpoint.quantization or (checkpoint.config.get("auto_map") and family != "phi3"):
        return False
    return not unreadable(model, "", [family])


def unusual_layouts(model: ModelPlan) -> dict[Layout, Refusal]:
    names, config = stored_shapes(model.checkpoint), model.checkpoint.config
    found: dict[Layout, Refusal] = {}
    if wrapped := next((name for name in names if unwrapped(name) != name), None):
        found["wrapped"] = Refusal(
            f"was saved inside a trainer's wrapper, which left its prefix in names such as {wrapped!r}",
            "Save the model that is inside the wrapper.",
        )
    prefix = decoder_prefix(names)
    # Other families have prefixes of their own, and a few multimodal ones are published without any.
    is_bare = "embed_tokens.weight" in map(unwrapped, names) and "text_config" not in config
    if prefix not in (None, *_USUAL_PREFIXES) and (family_of(config) or is_bare):
        found["other prefix"] = Refusal(
            f"has {f'the prefix {prefix!r}' if prefix else 'no prefix'} on its tensors' names, in place of 'model.'",
            SAVE_AGAIN,
        )
    if any(name.endswith(LM_HEAD) for name in names) and not any(map(_TABLE.search, names)):
        found["head only"] = Refusal(f"stores its tied embeddings only as {LM_HEAD}", SAVE_AGAIN)
    return found


def _expected(model: ModelPlan) -> Expected | None:
    if not is_read_in_full(model):
        return None
    shape, is_nested = model.architecture, "text_config" in model.checkpoint.config

    def is_spare(name: str) -> bool:
        return is_nested or (shape.family in MIXTURES and bool(_MLP.search(name)))

    return Expected(expected_shapes(model), shape.layers, shape.tied_embeddings, is_spare)


def _faults(model: ModelPlan, shapes: Shapes, expected: Expected) -> Iterator[str]:
    names = by_usual_name(shapes)
    yield from _missing_layers(expected.layers, [name for name in names if name.startswith("model.layers.")])
    if len(kinds := model.checkpoint.text_config.get("layer_types") or ()) not in (0, expected.layers):
        yield f"has num_hidden_layers = {expected.layers}, but {len(kinds)} layer_types"
    spare = {EMBEDDINGS, LM_HEAD} if expected.tied_embeddings and names.keys() & {EMBEDDINGS, LM_HEAD} else set()
    for name, shape in expected.shapes.items():
        if name not in names and name not in spare:
            untied = name in (EMBEDDINGS, LM_HEAD) and not expected.tied_embeddings
            yield f"has no tensor {name}{', and tie_word_embeddings is not true' * untied}"
        elif name in names and (found := shapes[names[name]]) not in (None, shape):
            yield wrong_shape(names[name], found or (), shape)


def wrong_shape(name: str, found: Iterable[int], expected: Iterable[int]) -> str:
    return f"has {name!r} in the shape {list(found)}, where its config means {list(expected)}"


def _general_faults(checkpoint: Checkpoint, shapes: Shapes) -> Iterator[str]:
    config = checkpoint.text_config
    if not any(map(_UNCOUNTED_LAYERS.search, config)):
        yield from _missing_layers(checkpoint.setting("num_hidden_layers") or 0, shapes)
    sections = (checkpoint.config, config)
    is_untied = all(section.get("tie_word_embeddings") is False for section in sections)
    if is_untied and not any(map(_HEAD.search, shapes)):
        yield f"has no tensor {LM_HEAD}, and tie_word_embeddings is not true"
    tables = [shape[0] for name, shape in shapes.items() if shape and name.endswith("embed_tokens.weight")]
    if tables and max(tables) < (vocab_size := checkpoint.setting("vocab_size") or 0):
        yield f"has vocab_size = {vocab_size}, but embeddings for {max(tables)} tokens"


def _missing_layers(layers: int, names: Iterable[str]) -> Iterator[str]:
    """More layers than the config counts are no fault, since an MTP head is stored as one."""
    numbers = {found[1] for name in names if (found := _LAYER.search(name))}
    if 0 < len(numbers) < layers:
        yield f"has num_hidden_layers = {layers}, but tensors for {len(numbers)}"
