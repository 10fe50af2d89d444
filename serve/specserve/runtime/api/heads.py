"""A trained draft head, described in the same terms whatever the layout of its checkpoint."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .weight_names import unwrapped

HeadMethod = Literal["eagle3", "dflash", "dspark", "mtp"]
Activation = Literal["silu", "gelu", "gelu_pytorch_tanh"]
HEAD_NAMES: dict[str, str] = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dspark": "DSpark", "mtp": "MTP"}

EMBEDDINGS, LM_HEAD, DRAFT_IDS = "embed_tokens.weight", "lm_head.weight", "d2t"
# Training leaves these in some checkpoints, and drafting has no use for them.
_UNUSED = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class HeadShape:
    """All that is needed to compute a head from its weights. Of the MTP heads, it describes only Qwen3.5's."""

    method: HeadMethod
    # The target's layers whose input it reads, in ascending order. Layer 0 takes the embeddings,
    # and the number after the last layer stands for the input of the final norm.
    taps: list[int]
    target_hidden_size: int
    vocab_size: int  # of the target
    draft_vocab_size: int  # how many of the target's tokens it can draft
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # each layer's sliding window
    norm_epsilon: float
    inverse_frequencies: list[float]  # RoPE turns a pair of a head's first channels for each.
    rotary_scale: float = 1.0
    activation: Activation = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    gated_attention: bool = False  # Each query is stored beside a gate for that head's result.
    norm_offset: float = 0.0  # A norm's gain is its weight plus this.

    # These apply to EAGLE-3 and MTP, and have the names that the speculators library gives them.
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    # These apply to DFlash, and to DSpark, which adds to it.
    block_size: int = 0
    mask_token_id: int = 0
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool = False
    scales_embeddings: bool = False  # It takes the target's embeddings with any factor that the target gives them.
    window_moves: bool = False  # A window is counted back from each row of the block, and not from its first.

    # These apply to DSpark alone.
    markov_rank: int = 0  # Each row's logits get a bias of this rank from the token that was chosen before it.
    confidence_inputs: int = 0  # the width of what its confidence head reads, if it has one
    causal_block: bool = False  # A row sees no later row of the block, even in a layer without a window.
    interleaved_rope: bool = False  # RoPE turns pairs of neighbours, and not a number from each half.
    attention_sinks: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def block_tokens(self) -> int | None:
        """How many tokens one pass drafts, or None if it takes a pass for each."""
        return self.block_size - (not self.sample_from_anchor) if self.block_size else None

    def input_norms(self) -> dict[str, int]:
        """The width of each norm that comes before its decoder layers."""
        eagle = ["layers.0.hidden_norm", "layers.0.input_layernorm"]
        own = {"eagle3": eagle, "mtp": ["pre_fc_norm_embedding", "pre_fc_norm_hidden"]}.get(
            self.method, ["hidden_norm"]
        )
        norms = dict.fromkeys(own, self.hidden_size)
        norms |= {"input_norm": len(self.taps) * self.target_hidden_size} if self.norm_before_fc else {}
        return norms | {f"fc_norm.{tap}": self.target_hidden_size for tap in range(len(self.taps) * self.fc_norm)}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of its tensors, by the name that `tensor_name` gives it."""
        width, joined = self.hidden_size, len(self.taps) * self.target_hidden_size
        norms = {"norm": width} | self.input_norms()
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (size,) for name, size in norms.items()}
        shapes |= {"fc.weight": (width, joined + width * (self.method == "mtp")), DRAFT_IDS: (self.draft_vocab_size,)}
        shapes |= {EMBEDDINGS: (self.vocab_size, width), LM_HEAD: (self.draft_vocab_size, width)}
        if self.markov_rank:
            shapes |= dspark_tensors(self.vocab_size, self.draft_vocab_size, self.markov_rank, self.confidence_inputs)
        for layer in range(self.layers):
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in self._layer_tensors(layer)}
        return shapes

    def faults(self, stored: Shapes) -> Iterator[str]:
        # A head of the target's width may use the target's embeddings and LM head.
        optional = {EMBEDDINGS, LM_HEAD} if self.hidden_size == self.target_hidden_size else set()
        optional |= {DRAFT_IDS} if self.draft_vocab_size == self.vocab_size else set()
        return tensor_faults(stored, self.tensors(), optional)

    def _layer_tensors(self, layer: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        inputs = 2 * width if self.method == "eagle3" and layer == 0 else width  # an embedding and a hidden state
        asking = (1 + self.gated_attention) * queries
        attention = {"q": (asking, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (width, queries)}
        mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        for part, matrices, has_bias in (("self_attn", attention, self.attention_bias), ("mlp", mlp, self.mlp_bias)):
            for name, shape in matrices.items():
                yield f"{part}.{name}_proj.weight", shape
                if has_bias:
                    yield f"{part}.{name}_proj.bias", shape[:1]
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"{name}.weight", (width,)
        for name in ("q_norm", "k_norm") if self.qk_norm else ():
            yield f"self_attn.{name}.weight", (self.head_size,)
        if self.attention_sinks:
            yield "self_attn.attention_sink_bias", (self.heads,)


@dataclass(frozen=True)
class HeadEntry:
    """The manifest's record of a head."""

    model: str  # the hub id or the folder's name, for people
    revision: str | None
    method: HeadMethod
    path: str | None  # from the repository's root; a head that its engine finds inside the target has none
    shape: HeadShape | None  # unless its engine finds it inside the target, or it is made of a family's own layers
    max_seq_len: int
    settings: dict[str, Any] = field(default_factory=dict)  # Each backend has its own class for them.


def dspark_tensors(vocab_size: int, drafted: int, rank: int, confidence_inputs: int) -> dict[str, tuple[int, ...]]:
    """What DSpark adds to the tensors of a block head."""
    markov = {"markov_head.markov_w1.weight": (vocab_size, rank), "markov_head.markov_w2.weight": (drafted, rank)}
    confidence = {"confidence_head.proj.weight": (1, confidence_inputs), "confidence_head.proj.bias": (1,)}
    return {**markov, **(confidence if confidence_inputs else {})}


def tensor_faults(stored: Shapes, expected: Mapping[str, tuple[int, ...]], optional: Collection[str]) -> Iterator[str]:
    """How a checkpoint's tensors differ from those expected. Each is a clause, such as "lacks the tensor fc.weight"."""
    found = {name: tuple(shape) for stored_name, shape in stored.items() if (name := tensor_name(stored_name))}
    for name, shape in expected.items():
        if name in found and found[name] != shape:
            yield f"has {name} in the shape {list(found[name])}, where its config means {list(shape)}"
        elif name not in found and name not in optional:
            yield f"lacks the tensor {name}"
    for name in sorted(found.keys() - expected.keys()):
        yield f"has the tensor {name!r}, for which its config has no place"


def tensor_name(stored: str) -> str | None:
    """The speculators library's name for a tensor of any layout, or None if drafting does not use the tensor."""
    name = unwrapped(stored).removeprefix("model.")
    if name.endswith(_UNUSED):
        return None
    if numbered := re.fullmatch(r"midlayer\.(\d+)\.(.+)", name):  # TensorRT-LLM's layout for several layers
        layer, rest = numbered.groups()
        return f"layers.{layer}.{rest if layer == '0' else rest.replace('hidden_norm', 'input_layernorm')}"
    return "layers.0." + name.removeprefix("midlayer.") if name.startswith("midlayer.") else name


def layer_count(stored: Shapes) -> int:
    """The number of layers that a checkpoint's tensors show."""
    numbers = (re.match(r"layers\.(\d+)\.", tensor_name(name) or "") for name in stored)
    return len({number[1] for number in numbers if number})


def weight_files(folder: Path) -> list[Path]:
    """The weight files in the folder of a head that has been built, or copied from a build."""
    patterns = ("model.safetensors", "*.safetensors", "pytorch_model*.bin")
    return next((found for pattern in patterns if (found := sorted(folder.glob(pattern)))), [])
