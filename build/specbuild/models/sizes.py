"""How large a model is: from its config, and from the metadata of its weights where there is any.

The config's figures are within about a percent for the families that `layers.py` names, and close for most others.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from ..errors import Finding, RecipeError
from ..recipe.trtllm_options import SCHEMES
from .checkpoint import Checkpoint
from .layers import Decoder, Experts, Layer, Rows, experts_of
from .model_plan import ModelPlan

# These tie their embeddings, which configs saved by transformers 4 do not say.
_TIED = ("gemma", "cohere", "starcoder2", "lfm2")
TOWER = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    layer_parameters: int
    table_parameters: int  # the embeddings, and the head unless they are tied
    experts: Experts | None = None
    expert_parameters: int = 0  # the part of layer_parameters that is in routed experts
    stored_layer_parameters: int | None = None  # all but the tables, in a checkpoint that is not quantized
    stored_layer_bytes: int | None = None  # the same in one that is, scales included
    latent_size: int | None = None  # what DeepSeek's attention caches for a token in place of keys and values
    own_layers: tuple[Layer, ...] = ()  # Without these, every layer is plain attention.

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.table_parameters

    @property
    def stack(self) -> tuple[Layer, ...]:
        plain = Layer(self.layer_parameters // max(self.layers, 1), rows=(Rows(self.kv_heads, 2 * self.head_size),))
        return self.own_layers or (plain,) * self.layers

    def layer_bytes(self, each: float) -> float:
        return self.stored_layer_bytes or (self.stored_layer_parameters or self.layer_parameters) * each

    def weight_bytes(self, each: float, each_in_tables: float = 2) -> float:
        return self.layer_bytes(each) + self.table_parameters * each_in_tables

    def share_touched(self, rows: float) -> float:
        """The share of the layers' weights that a pass of so many tokens reads."""
        if not (self.experts and self.expert_parameters):
            return 1.0
        return 1 - (1 - self.experts.share_touched(rows)) * self.expert_parameters / self.layer_parameters

    def kv_bytes_per_token(self, each: int, ranks: int = 1) -> int:
        """On each rank, in a cache that keeps every token, whatever the layers' windows are."""
        return math.ceil(sum(rows.token_bytes(each, ranks) for layer in self.stack for rows in layer.rows))


def sizes_of(checkpoint: Checkpoint, text_only: bool = False) -> Sizes:
    """With `text_only`, the stored sizes leave out a multimodal checkpoint's towers for images and sound."""
    decoder, config = Decoder(checkpoint), checkpoint.text_config
    layers = decoder.layers()
    in_layers = sum(layer.parameters for layer in layers)
    tied_by_default = not decoder.inner or str(config.get("model_type")).startswith(_TIED)
    tied, table = config.get("tie_word_embeddings", tied_by_default), checkpoint.vocab_size * decoder.hidden
    tables, stored = (table if tied else 2 * table) + decoder.layer_embeddings, checkpoint.stored_size
    towers = _tower_parameters(checkpoint) if text_only else 0

    def beside_tables(total: int | None, each_in_tables: int, expected: float) -> int | None:
        rest = (total or 0) - (tables + towers) * each_in_tables
        if tied and rest - table * each_in_tables >= expected:
            # A tied head may be stored separately too, but it is loaded only once.
            rest -= table * each_in_tables
        return rest if rest > 0 else None

    sizes = Sizes(
        *(len(layers), decoder.heads, decoder.kv_heads, decoder.head_size, in_layers, tables),
        experts=decoder.experts,
        expert_parameters=sum(layer.routed for layer in layers),
        latent_size=decoder.latent_size or None,
        own_layers=layers,
    )
    if quantization := checkpoint.quantization:
        return replace(sizes, stored_layer_bytes=beside_tables(stored.bytes, 2, in_layers * quantization.bits / 8))
    return replace(sizes, stored_layer_parameters=beside_tables(stored.elements, 1, in_layers))


@lru_cache(maxsize=4)
def _tower_parameters(checkpoint: Checkpoint) -> int:
    """On the hub each shard's header takes a request, so only the shards that hold a tower are read."""
    if not checkpoint.config.keys() & {"vision_config", "audio_config"}:
        return 0
    shapes = {}
    if homes := checkpoint.weight_index.get("weight_map"):
        with suppress(RecipeError):  # Missing weights are reported where they are needed.
            shards = {file for name, file in homes.items() if TOWER.match(name)}
            shapes = checkpoint.source.shapes([file for file in checkpoint.weight_files if file in shards])
    else:
        shapes = checkpoint.tensor_shapes
    return sum(math.prod(shape) for name, shape in shapes.items() if TOWER.match(name))


def check_expert_parallel(model: ModelPlan, ranks: int) -> Iterator[Finding]:
    groups, experts = model.spec.expert_parallel, experts_of(model.checkpoint)
    said = f"{model.role}.expert_parallel is {groups}"
    if groups > 1 and not experts:
        yield Finding("error", f"{said}, but {model.checkpoint.name} has no experts.", "Remove it.")
    elif experts and (ranks % groups or experts.count % groups):
        dividing = [str(count) for count in range(1, ranks + 1) if not (ranks % count or experts.count % count)]
        yield Finding(
            "error",
            f"{said}, which must divide both the {ranks} GPUs of tensor_parallel and the {experts.count} experts.",
            f"Use one of {', '.join(dividing)}, or change tensor_parallel.",
        )


def checkpoint_bytes(checkpoint: Checkpoint) -> float:
    """The size of its weight files. Where their metadata cannot be read, it is estimated from the config."""
    wide = 4 if checkpoint.dtype == "float32" else 2
    each = checkpoint.quantization.bits / 8 if checkpoint.quantization else wide
    return max(checkpoint.stored_size.bytes or 0, sizes_of(checkpoint).weight_bytes(each, wide))


def gpu_bytes_per_weight(model: ModelPlan) -> float:
    if (stored := model.checkpoint.quantization) and stored.bits:
        return stored.bits / 8
    return 4 if model.spec.dtype == "float32" else SCHEMES[model.quantization].bytes_per_weight
