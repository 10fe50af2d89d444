"""The settings of one engine that follow from the recipe, and the memory that it then takes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from specserve.runtime.api.manifest import Footprint
from specserve.runtime.backends.tensorrt.hosting import TARGETED_RELEASE, release_of

from ...models.config import GEMMAS
from ...models.memory import CUDA_BYTES, TOKENS_PER_BLOCK, in_blocks
from ...models.plan import ModelPlan, Plan
from ...models.sizes import sizes_of
from ...recipe.trtllm_options import GROUPWISE, SCHEMES, Scheme, parse_flags

# The scheduler charges a request's whole length to each step, cached or not, so more tokens mean
# more requests verified together. They also cost activation memory.
_STEP_TOKENS = 16384
_GRAPH_BYTES = 8 * 2**20  # an estimate; a draft keeps a CUDA graph for each size of batch


@dataclass(frozen=True)
class EngineSettings:
    plan: Plan
    model: ModelPlan

    @property
    def scheme(self) -> Scheme:
        stored = self.model.checkpoint.quantization
        return GROUPWISE if stored and not stored.algorithm else SCHEMES[self.model.quantization]

    @property
    def calibrates(self) -> bool:
        return self.scheme.calibrated and not self.model.checkpoint.quantization

    @property
    def kv_algorithm(self) -> str | None:
        return "FP8" if self.model.fp8_kv_cache else None

    @property
    def dtype(self) -> str:
        if self.model.spec.dtype != "auto":
            return self.model.spec.dtype
        # Gemma's activations overflow float16.
        needs_range = self.model.checkpoint.dtype == "bfloat16" or self.model.architecture.family in GEMMAS
        return "bfloat16" if needs_range else "float16"

    @property
    def tensor_parallel(self) -> int:
        return self.model.spec.ranks

    @property
    def expert_parallel(self) -> int:
        return self.model.spec.expert_parallel

    @property
    def attention_windows(self) -> list[int] | None:
        """Each layer's window, if a sequence can outgrow one. They go in the Triton config, not in the engine."""
        windows, longest = self.model.architecture.windows, self.model.max_seq_len
        if not any(window and window < longest for window in windows):
            return None
        return [window or longest + self.max_draft_len for window in windows]

    @property
    def gpus(self) -> list[int]:
        return self.model.spec.gpus or list(range(self.tensor_parallel))

    @property
    def max_batch_size(self) -> int:
        return self.model.built_limits.get("max_batch_size", self.plan.recipe.limits.max_batch_size)

    @property
    def max_draft_len(self) -> int:
        wanted = self.plan.recipe.speculation.max_draft_tokens if self.model.role == "target" else 0
        return self.model.built_limits.get("max_draft_len", wanted)

    @property
    def max_num_tokens(self) -> int:
        """Generated text comes back as input in the next round, so a step must hold a whole sequence."""
        length, batch = self.model.max_seq_len, self.max_batch_size
        wanted = self.plan.recipe.limits.max_num_tokens or max(length, _STEP_TOKENS)
        # The bounds that trtllm-build would apply without saying so.
        bounded = max(min(wanted, length * batch), TOKENS_PER_BLOCK, batch * (self.max_draft_len + 1))
        return self.model.built_limits.get("max_num_tokens", bounded)

    @cached_property
    def extra_flags(self) -> dict[str, str | None]:
        return parse_flags(self.model.spec.build_flags)

    def unfit_release(self, version: str) -> Iterator[str]:
        if (windows := self.attention_windows) and release_of(version) < (1, 2):
            yield (
                f"TensorRT-LLM {version} is not known to reuse the KV cache of sliding windows, as speculation needs; "
                f"use {TARGETED_RELEASE}, or a max_seq_len of {min(windows)} or less"
            )

    def build_flags(self) -> list[str]:
        """The flags for trtllm-build, except its paths."""
        flags: dict[str, object] = {
            "--max_batch_size": self.max_batch_size,
            "--max_seq_len": self.model.max_seq_len,
            "--max_input_len": self.model.max_seq_len,
            "--max_num_tokens": self.max_num_tokens,
            "--kv_cache_type": "paged",
            "--tokens_per_block": TOKENS_PER_BLOCK,
            "--use_paged_context_fmha": "enable",
            "--gemm_plugin": self.scheme.gemm_plugin,
            "--logits_dtype": "float32",  # calibrated checkpoints would default to float16
        }
        if self.max_draft_len:
            flags |= {"--speculative_decoding_mode": "draft_tokens_external", "--max_draft_len": self.max_draft_len}
        if self.tensor_parallel > 1:
            flags["--workers"] = self.tensor_parallel
        return [str(part) for pair in (flags | self.extra_flags).items() for part in pair if part is not None]


def footprint(engine: EngineSettings) -> Footprint:
    """What one rank of the engine takes of its GPU."""
    shape, ranks, sizes = engine.model.architecture, engine.tensor_parallel, sizes_of(engine.model.checkpoint)
    # The embeddings and the head stay in 16 bits, are stored apart even if tied, and only the head is split.
    table = 2 * shape.vocab_size * shape.hidden_size
    hidden, inner = 6 * shape.hidden_size, shape.intermediate_size
    if experts := sizes.experts:  # each token is copied for each of its experts
        hidden += 2 * experts.per_token * shape.hidden_size
        inner = experts.per_token * experts.width + experts.shared_width
    activations = 2 * engine.max_num_tokens * (hidden + 3 * inner / ranks)
    logits = engine.max_batch_size * shape.vocab_size * (3 * 4 * (engine.max_draft_len + 1) + 8)
    graphs = _GRAPH_BYTES * engine.max_batch_size if engine.model.role == "draft" else 0
    # Each size of window gets a pool of equal bytes, which must hold a whole sequence for its layers.
    pools = Counter(engine.attention_windows or [0] * shape.layers)
    layers = len(pools) * max(pools.values())
    weights = (sizes.layer_bytes(engine.scheme.bytes_per_weight) + table) / ranks + table
    return Footprint(
        role=engine.model.role,
        gpus=engine.gpus,
        weights=weights,
        workspace=CUDA_BYTES + activations + logits + graphs,
        kv_per_token=2 * layers * -(-shape.kv_heads // ranks) * shape.head_size * (1 if engine.kv_algorithm else 2),
        sequence_tokens=in_blocks(engine.model.max_seq_len + engine.max_draft_len),
        takes_share=len(pools) > 1,
        files=weights * ranks,
    )
