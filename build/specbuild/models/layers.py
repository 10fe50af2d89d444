"""A decoder's layers as its config describes them: the weights of each, and what it keeps for a request.

A layer of a kind that is not known here is taken for attention over the whole context.
"""

from dataclasses import dataclass, replace
from typing import Any

from .architecture import sliding_windows
from .checkpoint import Checkpoint
from .config import FAMILIES, bad_value, with_defaults

_UNGATED = ("gpt_neox", "phi", "starcoder2", "persimmon", "nemotron", "nemotron_h")
_RECURRENT = ("linear_attention", "mamba", "conv")
_PURE_MAMBA = ("mamba", "mamba2", "falcon_mamba")
# A Nemotron layer is one of these alone, where other models pair attention with an MLP.
_LETTERS = {"M": "mamba", "*": "full_attention", "E": "moe", "-": "mlp"}
_COMPRESSION = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_FP32 = 4
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Rows:
    """A cache that has a row for each token, or for each `stride` tokens."""

    heads: int  # The ranks divide them, and each has at least one.
    width: int  # the numbers in one head's row, keys and values together
    window: int | None = None  # Older tokens are never read again.
    number_bytes: int | None = None  # if it has a type of its own, whatever the KV cache's is
    stride: int = 1

    def token_bytes(self, each: int, ranks: int = 1) -> float:
        return -(-self.heads // ranks) * self.width * (self.number_bytes or each) / self.stride


@dataclass(frozen=True)
class State:
    """What a recurrent layer keeps for a request of any length: its convolution's last inputs, and its memory."""

    channels: int
    inputs: int
    memory: int = 0
    memory_bytes: int | None = None  # of one number, if the memory has a type of its own

    def bytes(self, each: int, ranks: int = 1, further_inputs: int = 0) -> float:
        inputs = self.channels * (self.inputs + further_inputs) * each
        return (inputs + self.memory * (self.memory_bytes or each)) / ranks


@dataclass(frozen=True)
class Layer:
    parameters: int = 0  # in its matrices
    matrices: int = 0
    rows: tuple[Rows, ...] = ()
    state: State | None = None
    routed: int = 0  # the part of its parameters that is in routed experts

    def __add__(self, other: "Layer") -> "Layer":
        counts = self.parameters + other.parameters, self.matrices + other.matrices
        return Layer(*counts, self.rows + other.rows, self.state or other.state, self.routed + other.routed)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, as the configs of the many families that have one describe it."""

    count: int
    per_token: int
    width: int
    shared_width: int  # of the experts that every token passes through

    def share_touched(self, rows: float) -> float:
        """The share of the experts that a pass of so many tokens reads, if the router spreads them evenly."""
        return float(1 - (1 - self.per_token / self.count) ** rows)


def experts_of(checkpoint: Checkpoint) -> Experts | None:
    get = checkpoint.setting
    count = get("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts") or 0
    width = get("moe_intermediate_size", "intermediate_size")
    if count < 2 or not width:
        return None
    per_token = get("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
    shared = get("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size")
    if get("enable_moe_block", "intermediate_size_mlp"):  # Gemma 4 and Llama 4 run an MLP beside their experts.
        shared = get("intermediate_size")
    shared = shared or width * (get("n_shared_experts", "num_shared_experts") or 0)
    return Experts(count, min(per_token or count, count), width, shared)


class Decoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, config = checkpoint, with_defaults(checkpoint.text_config)
        self._config, self._family = config, str(config.get("model_type"))
        self.hidden = self._size("hidden_size", "n_embd", "d_model")
        self.heads = self._size("num_attention_heads", "n_head", "n_heads") or 1
        self.head_size = self._size("head_dim", "attention_head_dim") or self.hidden // self.heads
        has_one = config.get("multi_query") and not config.get("new_decoder_architecture")
        self.kv_heads = 1 if has_one else self._size("num_key_value_heads", "num_kv_heads") or self.heads
        self.latent_size = self._size("kv_lora_rank") and self._size("kv_lora_rank") + self._size("qk_rope_head_dim")
        self.inner = self._size("intermediate_size_mlp", "block_ff_dim", "intermediate_size", "moe_intermediate_size")
        self.experts = experts_of(checkpoint)
        self._kinds = self._layer_kinds()
        self._windows = self._layer_windows()

    def layers(self) -> tuple[Layer, ...]:
        return tuple(self._layer(index, kind) for index, kind in enumerate(self._kinds))

    def head_layers(self, count: int) -> tuple[Layer, ...]:
        """The layers of the head inside the checkpoint. They are like its last ones, and always have attention."""
        self._check_count("The number of MTP layers", count)
        pattern = self._kinds_in("mtp_layers_block_type", "mtp_hybrid_override_pattern")
        kinds = (pattern or ["full_attention"]) * count
        return tuple(self._layer(len(self._kinds) + index, kind) for index, kind in enumerate(kinds))

    @property
    def layer_embeddings(self) -> int:
        """The small Gemmas have a table of embeddings for each layer."""
        rows = self._size("vocab_size_per_layer_input")
        return rows * self._size("hidden_size_per_layer_input") * len(self._kinds)

    def _size(self, *names: str) -> int:
        return self._checkpoint.setting(*names) or 0

    def _check_count(self, key: str, count: int) -> None:
        if count > _MOST_LAYERS:
            raise bad_value(key, count, self._checkpoint.name, f"at most {_MOST_LAYERS}")

    def _list(self, name: str) -> list[Any]:
        return value if isinstance(value := self._config.get(name), list) else []

    def _kinds_in(self, list_key: str, pattern_key: str) -> list[str]:
        letters = str(self._config.get(pattern_key) or "")
        return [str(kind) for kind in self._list(list_key)] or [_LETTERS.get(letter, letter) for letter in letters]

    def _layer_kinds(self) -> list[str]:
        listed = self._list("layer_types") or self._kinds_in("layers_block_type", "hybrid_override_pattern")
        count = self._size("num_hidden_layers", "n_layer", "n_layers", "num_layers") or len(listed)
        self._check_count("num_hidden_layers", count)
        return [listed[index] if index < len(listed) else self._usual_kind(index) for index in range(count)]

    def _usual_kind(self, index: int) -> str:
        """A layer's kind where the config lists none, as its family's class in transformers fills it in."""
        linear, family = self._config.get("linear_attn_config"), self._family
        if isinstance(linear, dict) and isinstance(numbers := linear.get("kda_layers"), list):
            kind, has_it = "linear_attention", index + 1 in numbers
        elif self._size("linear_num_value_heads"):
            kind, has_it = "linear_attention", (index + 1) % (self._size("full_attention_interval") or 4) > 0
        elif attending := self._list("full_attn_idxs"):
            kind, has_it = "conv", index not in attending
        elif family in (*_PURE_MAMBA, "bamba"):
            kind, has_it = "mamba", index not in self._list("attn_layer_indices")
        elif period := self._size("attn_layer_period"):  # Jamba
            kind, has_it = "mamba", index % period != self._size("attn_layer_offset")
        elif family == "falcon_h1":
            kind, has_it = "hybrid", True
        elif self._size("attention_chunk_size"):
            with_rope = self._list("no_rope_layers")[index : index + 1]  # Despite its name, 1 marks a layer with rope.
            kind, has_it = "chunked_attention", any(with_rope) if with_rope else (index + 1) % 4 > 0
        else:
            kind, has_it = "sliding_attention", (index + 1) % {"gpt_oss": 2, "gemma4_text": 6}.get(family, 1) > 0
        return kind if has_it else "full_attention"

    def _layer_windows(self) -> dict[int, int | None]:
        if self._family in FAMILIES:
            return dict(enumerate(sliding_windows(self._config, len(self._kinds))))
        keys = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
        return {index: self._size(keys[kind]) or None for index, kind in enumerate(self._kinds) if kind in keys}

    def _layer(self, index: int, kind: str) -> Layer:
        if kind in ("moe", "mlp"):
            return self._feed_forward(index, kind == "moe")
        mixer = self._recurrent() if kind in _RECURRENT else self._attention(index, kind)
        if kind == "hybrid":  # It has attention and a recurrent part side by side.
            mixer += self._recurrent()
        if self._family in (*_PURE_MAMBA, "nemotron_h"):
            return mixer
        return mixer + self._feed_forward(index, self._has_experts(index))

    def _attention(self, index: int, kind: str) -> Layer:
        if self._size("o_lora_rank"):
            return self._compressed_attention(index, kind)
        if self.latent_size:
            return self._latent_attention(index)
        size, kv_heads = self._heads_of(index, kind)
        is_gated = self._size("attn_output_gate", "linear_num_value_heads")
        queries = Layer((3 if is_gated else 2) * self.hidden * self.heads * size, 2)
        if self._shares_kv(index):
            return queries
        projections = 1 if self._config.get("attention_k_eq_v") and kind == "full_attention" else 2
        rows = Rows(kv_heads, 2 * size, self._windows.get(index))
        return queries + Layer(projections * self.hidden * kv_heads * size, projections, (rows,))

    def _heads_of(self, index: int, kind: str) -> tuple[int, int]:
        """The size of a layer's heads and the number of its KV heads. Gemma 4's full layers have their own."""
        size, kv_heads = self.head_size, self.kv_heads
        if kind == "full_attention":
            size = self._size("global_head_dim") or size
            kv_heads = (self._size("attention_k_eq_v") and self._size("num_global_key_value_heads")) or kv_heads
        overrides = self._config.get("per_layer_config")
        for key, own in overrides.items() if isinstance(overrides, dict) else ():
            if key.isdecimal() and int(key) == index and isinstance(own, dict):
                given = {name: value for name, value in own.items() if isinstance(value, int) and value > 0}
                return given.get("head_dim", size), given.get("num_key_value_heads", kv_heads)
        return size, kv_heads

    def _shares_kv(self, index: int) -> bool:
        """The last layers of the small Gemmas read the keys and values of earlier ones."""
        return len(self._kinds) - self._size("num_kv_shared_layers") <= index < len(self._kinds)

    def _latent_attention(self, index: int) -> Layer:
        """It caches one vector for a token, which every rank holds whole."""
        size = self._size
        plain, values, rank = size("qk_nope_head_dim"), size("v_head_dim"), size("q_lora_rank")
        queries = self.heads * (plain + size("qk_rope_head_dim"))
        parameters = rank * (self.hidden + queries) if rank else self.hidden * queries
        parameters += self.hidden * (self.latent_size + self.heads * values)
        parameters += size("kv_lora_rank") * self.heads * (plain + values)
        attention = Layer(parameters, 5, (Rows(1, self.latent_size),))
        return attention + self._indexer() if size("index_head_dim") and self._has_indexer(index) else attention

    def _has_indexer(self, index: int) -> bool:
        """A layer without one attends to the tokens that an earlier layer chose."""
        listed = self._list("indexer_types") or str(self._config.get("index_topk_pattern") or "")
        if listed or index >= len(self._kinds):
            return index >= len(listed) or listed[index] not in ("shared", "S")
        past_offset = max(index + 1 - (self._size("index_skip_topk_offset") or 2), 0)
        return past_offset % (self._size("index_topk_freq") or 1) == 0

    def _indexer(self, stride: int = 1) -> Layer:
        """Sparse attention picks its tokens by keys of its own, which are FP8 with a float32 scale for each 128."""
        width, heads = self._size("index_head_dim"), self._size("index_n_heads")
        parameters = self._size("q_lora_rank") * heads * width + self.hidden * (heads + width * (stride == 1))
        return Layer(parameters, 3, (Rows(1, width + _FP32 * -(-width // 128), number_bytes=1, stride=stride),))

    def _compressed_attention(self, index: int, kind: str) -> Layer:
        """DeepSeek V4 keeps a short window of tokens, and beyond it one row for every 4 or 128."""
        size, ratios = self._size, self._list("compress_ratios")[index : index + 1]
        stride = _COMPRESSION.get(kind) or next((each for each in ratios if each in _COMPRESSION.values()), 1)
        inner, outer = self.heads * self.head_size, size("o_lora_rank")
        parameters = size("q_lora_rank") * (self.hidden + inner) + self.hidden * self.head_size
        parameters += outer * (inner + size("o_groups") * self.hidden)
        # A row is FP8 with 8 bytes of scales, apart from its rotated numbers, which take two bytes.
        row = Rows(1, self.head_size + (size("qk_rope_head_dim") or 64) + 8, number_bytes=1)
        layer = Layer(parameters, 5, (replace(row, window=size("sliding_window") or 128),))
        if stride > 1:
            layer += Layer(rows=(replace(row, stride=stride),)) + self._compressor(self.head_size, stride)
        if stride == 4:
            layer += self._indexer(stride) + self._compressor(size("index_head_dim"), stride)
        return layer

    def _compressor(self, width: int, stride: int) -> Layer:
        """It keeps a value and a score for the tokens that are not yet in a row. Rows of 4 overlap."""
        overlap = 2 if stride == 4 else 1
        pending = Rows(1, 2 * overlap * width, overlap * stride, _FP32)
        return Layer(self.hidden * pending.width, 2, (pending,))

    def _recurrent(self) -> Layer:
        size, config = self._size, self._config
        if taps := size("conv_L_cache"):  # LFM2's short convolution
            return Layer(4 * self.hidden**2, 2, state=State(self.hidden, taps - 1))
        inputs = (size("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv") or 4) - 1
        stored = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")
        if heads := size("linear_num_value_heads"):  # a gated delta rule, as in Qwen3.5
            depth, inner = size("linear_key_head_dim"), heads * size("linear_value_head_dim")
            keys, gates = size("linear_num_key_heads") * depth, 2 * heads
        elif isinstance(linear := config.get("linear_attn_config"), dict):  # Kimi's delta attention
            heads, depth = (n if isinstance(n := linear.get(key), int) else 0 for key in ("num_heads", "head_dim"))
            inner, keys, gates, stored = heads * depth, heads * depth, heads, "float32"
        elif heads := size("linear_num_heads") or (self._family == "bailing_hybrid") * self.heads:  # the same
            depth = size("linear_head_dim", "head_dim")
            inner, keys, gates, stored = heads * depth, heads * depth, heads, "float32"
        else:  # Mamba. The first has no heads, and convolves no keys.
            heads = size("mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads")
            depth = size("ssm_state_size", "mamba_d_state", "state_size")
            inner = size("mamba_d_ssm") or heads * size("mamba_head_dim", "mamba_d_head")
            inner = inner or size("mamba_expand", "expand") * self.hidden
            keys, gates = (size("n_groups", "mamba_n_groups") or 1) * depth * bool(heads), heads
            stored = stored or ("float32" if self._family == "nemotron_h" else None)
        state = State(inner + 2 * keys, inputs, inner * depth, _FP32 if stored == "float32" else None)
        return Layer(self.hidden * (state.channels + 2 * inner + gates), 2, state=state)

    def _has_experts(self, index: int) -> bool:
        if kinds := self._list("mlp_layer_types")[index : index + 1]:
            return bool(kinds[0] != "dense")
        step = self._size("decoder_sparse_step", "interleave_moe_layer_step") or 1
        is_dense = index < self._size("first_k_dense_replace", "num_dense_layers")
        return (index + 1) % step == 0 and not is_dense and index not in self._list("mlp_only_layers")

    def _feed_forward(self, index: int, has_experts: bool) -> Layer:
        matrices = 3 if self.inner and self._family not in _UNGATED else 2
        # With a table of embeddings for each layer come three more matrices that read it.
        reading = Layer(3 * self.hidden * self._size("hidden_size_per_layer_input"))
        if not (has_experts and (experts := self.experts)):
            return reading + Layer(matrices * self.hidden * self._dense_width(index), matrices)
        latent = self._size("moe_latent_size")  # Nemotron's experts work on a narrower copy of the hidden state.
        routed = experts.count * matrices * (latent or self.hidden) * experts.width
        others = self.hidden * (matrices * experts.shared_width + experts.count + 2 * latent)
        return reading + Layer(routed + others, matrices * (experts.count + 1), routed=routed)

    def _dense_width(self, index: int) -> int:
        width = self.inner or self._size("n_inner", "ffn_dim") or 4 * self.hidden
        if self._family == "lfm2" and self._config.get("block_auto_adjust_ff_dim", True):
            multiple = self._size("block_multiple_of") or 256
            return -(-(2 * width // 3) // multiple) * multiple
        return 2 * width if self._config.get("use_double_wide_mlp") and self._shares_kv(index) else width
