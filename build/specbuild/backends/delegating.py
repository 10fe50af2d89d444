"""The builder for backends whose engine loads the checkpoints and speculates by itself, with the draft inside it."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

from ..errors import Finding
from ..models.features import has_untrusted_code
from ..models.memory import MemoryPlan, plan_memory
from ..models.plan import ModelPlan
from ..models.sizes import check_expert_parallel, sizes_of
from .support import check_overridden_keys
from .unconverted import UnconvertedBuilder

# A step of more tokens is compute-bound, since recent GPUs do 150 to 400 operations in the time to read a byte.
VERIFIED_TOKENS = 256
_STEP_TOKENS = 8192  # the default of the LLM API, and of vLLM's server on an H100


class DelegatingBuilder(UnconvertedBuilder):
    ENGINE: str  # what messages call it
    STEP_HOLDS: str  # what `_least_step_tokens` has room for

    @property
    def _gpus(self) -> list[int]:
        return self._plan.target.spec.node_gpus

    @cached_property
    def _memory(self) -> MemoryPlan:
        sequences, first = self._plan.recipe.limits.max_batch_size, self._gpus[0]
        return plan_memory(self.footprint(), sequences, self._planned_gib(first), server_gpu=self._server_gpu)

    @property
    def _server_gpu(self) -> int | None:
        """The GPU on which Triton's own process has a CUDA context, if any."""
        return self._gpus[0]

    @property
    def _step_tokens(self) -> int:
        return self._plan.recipe.limits.max_num_tokens or max(_STEP_TOKENS, self._least_step_tokens)

    @property
    @abstractmethod
    def _least_step_tokens(self) -> int: ...

    def _check_shared(self) -> Iterator[Finding]:
        plan, ranks = self._plan, self._plan.target.spec.ranks
        for model in plan.models:
            yield from self._check_model(model, ranks)
            yield from check_overridden_keys(model)
        yield from check_expert_parallel(plan.target, ranks)
        yield from self._check_pair()
        if (asked := self._step_tokens) < (least := self._least_step_tokens):
            message = f"limits.max_num_tokens is {asked}, but a step must hold {self.STEP_HOLDS}: {least}."
            yield Finding("error", message, "Raise it, or leave it out.")
        if (head := plan.head) and head.max_seq_len < plan.target.max_seq_len:
            message = (
                f"draft.max_seq_len is {head.max_seq_len}, "
                f"and the {plan.recipe.backend} backend cannot go on without its head."
            )
            yield Finding("error", message, "Remove it.")
        if head and head.shape:
            yield from _check_split(head.label, head.shape.heads, head.shape.kv_heads, ranks)

    def _check_model(self, model: ModelPlan, ranks: int) -> Iterator[Finding]:
        checkpoint, sizes = model.checkpoint, sizes_of(model.checkpoint)
        if self._needs_trust(model):
            message = f"The {model.label} has Python code of its own (auto_map), which {self.ENGINE} may need or run."
            yield Finding("error", message, "Read it, and set trust_remote_code: true.")
        yield from _check_split(model.label, sizes.heads, sizes.kv_heads, ranks)
        if model.quantization != (checkpoint.quantization.name if checkpoint.quantization else "none"):
            yield Finding(
                "error",
                f"{model.role}.quantization is {model.quantization}, but {self.ENGINE} does not quantize, "
                f"and {checkpoint.name} is not stored that way.",
                "Name one that is, such as an export of NVIDIA's Model Optimizer, or remove the key.",
            )

    def _needs_trust(self, model: ModelPlan) -> bool:
        return has_untrusted_code(model)

    def _check_pair(self) -> Iterator[Finding]:
        target, draft, backend = self._plan.target, self._plan.draft, self._plan.recipe.backend
        if draft is None:
            return
        if target.checkpoint.vocab_size != draft.checkpoint.vocab_size:
            sizes = f"{target.checkpoint.vocab_size} and {draft.checkpoint.vocab_size}"
            yield Finding(
                "error",
                f"On {backend}, {self.ENGINE} does not bridge vocabularies of different widths, here {sizes}.",
                "`backend: tensorrt` and `backend: torch` do.",
            )
        if draft.max_seq_len < target.max_seq_len:
            message = (
                f"The draft stops at {draft.max_seq_len} tokens, and the {backend} backend cannot go on without it."
            )
            yield Finding("error", message, f"Set limits.max_seq_len to {draft.max_seq_len} or less.")
        for key, value in draft.spec.unlike(target.spec).items():
            message = (
                f"draft.{key} is {getattr(draft.spec, key)}, but on {backend} a draft takes the target's, {value}."
            )
            yield Finding("error", message, "Remove it, or use `backend: tensorrt`.")


def _check_split(label: str, heads: int, kv_heads: int, ranks: int) -> Iterator[Finding]:
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        message = f"The {label} runs on {ranks} ranks, which do not split its {heads} heads and {kv_heads} KV heads"
        yield Finding("error", f"{message} evenly.", "Choose another target.tensor_parallel.")
