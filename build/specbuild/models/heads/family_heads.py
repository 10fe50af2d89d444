"""Heads that are made of one model family's own layers: Gemma 4's assistants, and some DSpark heads.

specserve never computes these, and gives them to an engine as they were published. It reads enough to check them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from specserve.runtime.api.errors import brief
from specserve.runtime.api.heads import EMBEDDINGS, LM_HEAD, Shapes, dspark_tensors, tensor_faults

from ...errors import RecipeError
from ..checkpoint import Checkpoint
from ..settings import MOST_LAYERS, Settings, without_nulls
from . import gemma
from .recognition import HeadCheckpoint
from .taps import listed_taps


@dataclass(frozen=True)
class FamilyHead:
    architecture: str
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    layers: int
    heads: int
    taps: list[int] = field(default_factory=list)  # as in HeadShape; an assistant reads only the target's last state
    block_tokens: int | None = None
    target_layers: int | None = None  # if its config gives the number
    kv_heads: int = 0  # of each layer's own KV cache, which an assistant does not have
    kv_width: int = 0  # the numbers that one of those caches for a token
    borrowed: dict[str, gemma.Cached] = field(default_factory=dict)  # the target's caches that an assistant reads
    tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where we know them
    optional: tuple[str, ...] = ()  # among those tensors

    def faults(self, stored: Shapes) -> Iterator[str]:
        return tensor_faults(stored, self.tensors, self.optional) if self.tensors else iter(())

    def mismatches(self, target: Checkpoint) -> Iterator[str]:
        """How the target's KV cache differs from what an assistant reads. Each is a clause with the head as subject."""
        if not self.borrowed:
            return
        if not str(target.text_config.get("model_type")).startswith("gemma4"):
            yield f"reads the KV cache of a Gemma 4, but the target {target.name} is a {target.architecture}"
            return
        layers = gemma.caching_layers(target)
        offered = {layer.kind: layer for layer in layers}
        for kind, cached in self.borrowed.items():
            if offered.get(kind) != cached:
                yield f"reads a KV cache of {cached}, but the target {target.name} has {offered.get(kind) or 'none'}"


def read_family_head(checkpoint: HeadCheckpoint) -> FamilyHead:
    outer = Settings(without_nulls(checkpoint.config), checkpoint.name)
    config = Settings(outer.values | outer.section("text_config").values, checkpoint.name)
    if config.values.get("quantization_config"):
        raise RecipeError(f"{config.name} is quantized, and specserve runs no quantized head. Name the original.")
    if (layers := config.number("num_hidden_layers")) > MOST_LAYERS:
        raise config.bad_value("num_hidden_layers", layers, f"at most {MOST_LAYERS}")
    architecture = str((outer.values.get("architectures") or [outer.values.get("model_type")])[0])
    if checkpoint.method == "mtp":
        return _assistant(architecture, config, outer)
    return _dspark(architecture, config)


def _assistant(architecture: str, config: Settings, outer: Settings) -> FamilyHead:
    width, vocabulary, backbone = (config.number(key) for key in ("hidden_size", "vocab_size", "backbone_hidden_size"))
    layers = gemma.read_layers(config)
    tensors = gemma.decoder_tensors(config, layers, has_keys=False) | {
        "pre_projection.weight": (width, 2 * backbone),
        "post_projection.weight": (backbone, width),
    }
    if config.flag("use_ordered_embeddings"):  # It scores only the tokens in the nearest few clusters.
        clusters = config.number("num_centroids", 2048)
        if vocabulary % clusters or config.number("centroid_intermediate_top_k", 32) > clusters:
            raise config.bad_value("num_centroids", clusters, "a divisor of vocab_size, and no fewer than it keeps")
        tensors["masked_embedding.centroids.weight"] = (clusters, width)
        tensors["masked_embedding.token_ordering"] = (vocabulary,)
    return FamilyHead(
        architecture,
        target_hidden_size=backbone,
        vocab_size=vocabulary,
        draft_vocab_size=vocabulary,
        layers=len(layers),
        heads=config.number("num_attention_heads"),
        borrowed={layer.kind: layer for layer in layers},
        tensors=tensors,
        optional=(LM_HEAD,) if outer.flag("tie_word_embeddings", True) else (),
    )


def _dspark(architecture: str, config: Settings) -> FamilyHead:
    # Only Cohere's head has a loader for a Markov part with a recurrent state. The others' would skip its tensors.
    kind = config.values.get("markov_head_type", "vanilla")
    if kind != "vanilla" and architecture != "CohereDSparkModel":
        raise RecipeError(f"{config.name} has markov_head_type = {brief(kind)}, which no backend runs. Choose another.")
    if not (found := listed_taps(config)):
        raise config.bad_value("target_layer_ids", None, "a list of different layers")
    width, vocabulary, heads = (config.number(key) for key in ("hidden_size", "vocab_size", "num_attention_heads"))
    taps, block = sorted(found[1]), config.block_size(config.first_of("dspark_block_size", "block_size"))
    kv_heads, kv_width = config.number("num_key_value_heads", heads), 2 * config.number("head_dim", width // heads)
    tensors, target_layers = {}, None
    if "kv_lora_rank" in config.values:
        kv_heads, kv_width = 1, config.number("kv_lora_rank") + config.number("qk_rope_head_dim", 0)
    elif architecture == "Gemma4DSparkModel":
        layers = gemma.read_layers(config)
        if not config.flag("attention_k_eq_v") or any(layer.window for layer in layers):
            raise RecipeError(
                f"{config.name} has layers with a sliding window or without attention_k_eq_v, which no backend runs "
                "in a Gemma 4 DSpark head. Choose another head, or the target's assistant."
            )
        kv_heads, kv_width = layers[0].kv_heads, 2 * layers[0].head_size
        tensors = gemma.decoder_tensors(config, layers, has_keys=True)
        tensors |= {"fc.weight": (width, len(taps) * width), "hidden_norm.weight": (width,)}
        rank = config.number("markov_rank")
        tensors |= dspark_tensors(vocabulary, vocabulary, rank, config.confidence_inputs(width, rank))
        target_layers = config.number("num_target_layers", 0) or None  # Kimi's heads count their taps under this key.
    return FamilyHead(
        architecture,
        target_hidden_size=config.number("target_hidden_size", width),
        vocab_size=vocabulary,
        draft_vocab_size=config.number("draft_vocab_size", vocabulary),
        layers=config.number("num_hidden_layers"),
        heads=heads,
        taps=taps,
        block_tokens=block - (not config.flag("sample_from_anchor", True)),
        target_layers=target_layers,
        kv_heads=kv_heads,
        kv_width=kv_width,
        tensors=tensors,
        optional=(EMBEDDINGS, LM_HEAD),
    )
