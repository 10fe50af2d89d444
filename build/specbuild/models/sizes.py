"""How large a model is: from its config, and from the metadata of its weights where there is any.

The config's figures are exact for the families in `families.py`, and close for most other decoders.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import Finding
from ..recipe.trtllm_options import SCHEMES
from .checkpoint import Checkpoint
from .model_plan import ModelPlan

_UNGATED = ("gpt_neox", "phi", "starcoder2", "persimmon", "nemotron")
# These tie their embeddings, which configs saved by transformers 4 do not say.
_TIED = ("gemma", "cohere", "starcoder2")


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, as the configs of the many families that have one describe it."""

    count: int
    per_token: int
    width: int
    shared_width: int  # of the experts that every token passes through
    layers: int  # how many layers have experts; the others have an ordinary MLP

    def share_touched(self, rows: float) -> float:
        """The share of the experts that a pass of so many tokens reads, if the router spreads them evenly."""
        return float(1 - (1 - self.per_token / self.count) ** rows)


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

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.table_parameters

    def layer_bytes(self, each: float) -> float:
        return self.stored_layer_bytes or (self.stored_layer_parameters or self.layer_parameters) * each

    def weight_bytes(self, each: float, each_in_tables: float = 2) -> float:
        return self.layer_bytes(each) + self.table_parameters * each_in_tables

    def share_touched(self, rows: float) -> float:
        """The share of the layers' weights that a pass of so many tokens reads."""
        if not (self.experts and self.expert_parameters):
            return 1.0
        return 1 - (1 - self.experts.share_touched(rows)) * self.expert_parameters / self.layer_parameters

    def kv_bytes_per_token(self, each: int, ranks: int = 1, latent: bool = False) -> int:
        """With `latent`, a model's latent vector is cached whole on every rank, as TensorRT-LLM does it."""
        if latent and self.latent_size:
            return self.layers * self.latent_size * each
        return 2 * self.layers * -(-self.kv_heads // ranks) * self.head_size * each


def sizes_of(checkpoint: Checkpoint) -> Sizes:
    get = checkpoint.setting
    hidden, layers = get("hidden_size", "n_embd", "d_model") or 0, get("num_hidden_layers", "n_layer", "n_layers") or 0
    heads = get("num_attention_heads", "n_head", "n_heads") or 1
    kv_heads, head_size = get("num_key_value_heads", "num_kv_heads") or heads, get("head_dim") or hidden // heads
    config = checkpoint.text_config
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    inner = get("intermediate_size_mlp", "intermediate_size", "moe_intermediate_size")
    gated = inner and config.get("model_type") not in _UNGATED
    for_each_width = (3 if gated else 2) * hidden
    mlp = for_each_width * (inner or get("n_inner", "ffn_dim") or 4 * hidden)
    in_layers, routed = layers * (2 * hidden * head_size * (heads + kv_heads) + mlp), 0
    if experts := experts_of(checkpoint):
        routed = experts.layers * experts.count * for_each_width * experts.width
        in_layers += routed + experts.layers * (for_each_width * experts.shared_width + hidden * experts.count - mlp)
    tied_by_default = not inner or str(config.get("model_type")).startswith(_TIED)
    tied, table = config.get("tie_word_embeddings", tied_by_default), checkpoint.vocab_size * hidden
    tables, stored = table if tied else 2 * table, checkpoint.stored_size

    def beside_tables(total: int | None, each_in_tables: int, expected: float) -> int | None:
        rest = (total or 0) - tables * each_in_tables
        if tied and rest - table * each_in_tables >= expected:
            # A tied head may be stored separately too, but it is loaded only once.
            rest -= table * each_in_tables
        return rest if rest > 0 else None

    sizes = Sizes(layers, heads, kv_heads, head_size, in_layers, tables, experts, routed)
    if rank := get("kv_lora_rank"):
        sizes = replace(sizes, latent_size=rank + (get("qk_rope_head_dim") or 0))
    if quantization := checkpoint.quantization:
        return replace(sizes, stored_layer_bytes=beside_tables(stored.bytes, 2, in_layers * quantization.bits / 8))
    return replace(sizes, stored_layer_parameters=beside_tables(stored.elements, 1, in_layers))


def experts_of(checkpoint: Checkpoint) -> Experts | None:
    get = checkpoint.setting
    count = get("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 0
    width = get("moe_intermediate_size", "intermediate_size")
    if count < 2 or not width:
        return None
    step, dense = get("decoder_sparse_step", "interleave_moe_layer_step") or 1, get("first_k_dense_replace") or 0
    sparse = {layer for layer in range(dense, get("num_hidden_layers") or 0) if (layer + 1) % step == 0}
    return Experts(
        count=count,
        per_token=min(get("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k") or count, count),
        width=width,
        shared_width=get("shared_expert_intermediate_size", "shared_intermediate_size")
        or width * (get("n_shared_experts", "num_shared_experts") or 0),
        layers=len(sparse - set(checkpoint.text_config.get("mlp_only_layers") or ())),
    )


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
