"""How large a model is, from its config alone. Exact for the Llama family, and close for most other decoders."""

from dataclasses import dataclass

from .checkpoint import Checkpoint
from .plan import ModelPlan
from .tensorrt.quantization import SCHEMES

_UNGATED = ("gpt_neox", "phi", "starcoder2", "persimmon", "nemotron")
_TIED = ("gemma", "cohere", "starcoder2")  # configs saved by transformers 4 leave that unsaid


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    layer_parameters: int
    table_parameters: int  # the embeddings, and the head unless they are tied

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.table_parameters

    def weight_bytes(self, each: float, each_in_tables: float = 2) -> float:
        return self.layer_parameters * each + self.table_parameters * each_in_tables

    def kv_bytes_per_token(self, each: int, ranks: int = 1) -> int:
        return 2 * self.layers * -(-self.kv_heads // ranks) * self.head_size * each


def sizes_of(checkpoint: Checkpoint) -> Sizes:
    get = checkpoint.setting
    hidden, layers = get("hidden_size", "n_embd", "d_model") or 0, get("num_hidden_layers", "n_layer", "n_layers") or 0
    heads = get("num_attention_heads", "n_head", "n_heads") or 1
    kv_heads, head_size = get("num_key_value_heads", "num_kv_heads") or heads, get("head_dim") or hidden // heads
    config = checkpoint.text_config
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    inner = get("moe_intermediate_size", "intermediate_size")
    gated = inner and config.get("model_type") not in _UNGATED
    mlp = (3 if gated else 2) * (inner or get("n_inner", "ffn_dim") or 4 * hidden)
    mlp *= get("num_local_experts", "num_experts", "n_routed_experts") or 1
    tied_by_default = not inner or str(config.get("model_type")).startswith(_TIED)
    tables = 1 if config.get("tie_word_embeddings", tied_by_default) else 2
    per_layer = hidden * (2 * head_size * (heads + kv_heads) + mlp)
    return Sizes(layers, heads, kv_heads, head_size, layers * per_layer, tables * checkpoint.vocab_size * hidden)


def stored_bits(checkpoint: Checkpoint) -> int | None:
    """Bits for each weight of a checkpoint that is already quantized."""
    config = checkpoint.read_json("hf_quant_config.json") or checkpoint.config.get("quantization_config")
    if not config:
        return None
    words = str(config).lower()
    return 4 if any(mark in words for mark in ("fp4", "w4a", "bits': 4", "4bit': true")) else 8


def gpu_bytes_per_weight(model: ModelPlan) -> float:
    if bits := stored_bits(model.checkpoint):
        return bits / 8
    return 4 if model.spec.dtype == "float32" else SCHEMES[model.quantization].bytes_per_weight
