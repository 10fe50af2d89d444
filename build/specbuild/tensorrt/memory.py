"""The memory plan: what each engine takes on each GPU, and the KV cache that is left for it.

TensorRT-LLM's default is a share of whatever is free as an engine loads, so the first of two
engines would starve the second. Absolute budgets make the order irrelevant.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import Finding
from ..plan import Role
from .settings import TOKENS_PER_BLOCK, EngineSettings

GIB = 2**30
# For each rank: a CUDA context with its libraries (an estimate), and the backend's two transfer buffers.
_RUNTIME_BYTES = 0.75 * GIB + GIB
_HEADROOM = 0.05  # what kv_cache_free_gpu_mem_fraction leaves


@dataclass(frozen=True)
class Footprint:
    """One rank of one engine, in bytes."""

    role: Role
    gpus: list[int]
    weights: float
    workspace: float
    kv_per_token: int
    sequence_tokens: int  # a full-length sequence, in whole blocks and with one to spare


@dataclass(frozen=True)
class MemoryPlan:
    kv_tokens: dict[Role, int]
    findings: list[Finding]


def footprint(engine: EngineSettings) -> Footprint:
    shape, ranks = engine.model.architecture, engine.tensor_parallel
    # The embeddings and the head stay in 16 bits, are stored apart even if tied, and only the head is split.
    table = 2 * shape.vocab_size * shape.hidden_size
    activations = 2 * engine.max_num_tokens * (6 * shape.hidden_size + 3 * shape.intermediate_size / ranks)
    logits = engine.max_batch_size * shape.vocab_size * (3 * 4 * (engine.max_draft_len + 1) + 8)
    blocks = -(-(engine.model.max_seq_len + engine.max_draft_len) // TOKENS_PER_BLOCK) + 1
    return Footprint(
        role=engine.model.role,
        gpus=engine.gpus,
        weights=(shape.layer_parameters * engine.scheme.bytes_per_weight + table) / ranks + table,
        workspace=_RUNTIME_BYTES + activations + logits,
        kv_per_token=2
        * shape.layers
        * -(-shape.kv_heads // ranks)
        * shape.head_size
        * (1 if engine.kv_algorithm else 2),
        sequence_tokens=blocks * TOKENS_PER_BLOCK,
    )


def plan_memory(parts: Sequence[Footprint], sequences: int, memory_gib: float | None) -> MemoryPlan:
    """Give every engine room for the same number of full-length sequences: `sequences`, or as many as fit."""
    findings = []
    fitting = float(sequences)
    by_gpu = {gpu: [part for part in parts if gpu in part.gpus] for part in parts for gpu in part.gpus}
    if memory_gib is None:
        findings.append(Finding("warning", "No GPU is here or named, so the fit is unchecked.", "Set `gpu:` to check."))
    else:
        for gpu, sharing in by_gpu.items():
            spare = memory_gib * GIB * (1 - _HEADROOM) - sum(part.weights + part.workspace for part in sharing)
            room = spare / sum(part.kv_per_token * part.sequence_tokens for part in sharing)
            fitting = min(fitting, room)
            if room < 1:
                fix = "Quantize, use more GPUs (tensor_parallel, or gpus for the draft), or lower limits.max_seq_len."
                sums = _sums(sharing, 1, memory_gib)
                findings.append(Finding("error", f"Not even one request fits on GPU {gpu}: {sums}.", fix))
    if fitting >= 1:
        findings += [Finding("note", f"GPU {n}: {_sums(s, fitting, memory_gib)}.") for n, s in sorted(by_gpu.items())]
    if 1 <= fitting < sequences:
        message = f"The KV caches hold {fitting:.1f} full-length requests, not limits.max_batch_size ({sequences})."
        findings.append(Finding("warning", message, "Shorter requests still run together; long ones will wait."))
    budgets = {part.role: int(fitting * part.sequence_tokens) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK for part in parts}
    return MemoryPlan(budgets, findings)


def _sums(parts: Sequence[Footprint], sequences: float, memory_gib: float | None) -> str:
    terms = {}
    for part in parts:
        terms[f"{part.role} weights"] = part.weights
        terms[f"{part.role} KV cache"] = sequences * part.sequence_tokens * part.kv_per_token
    terms["workspace"] = sum(part.workspace for part in parts)
    if memory_gib:
        terms["headroom"] = _HEADROOM * memory_gib * GIB
    added = " + ".join(f"{name} {size / GIB:.1f}" for name, size in terms.items())
    return f"{added} = {sum(terms.values()) / GIB:.1f} GiB" + (f" of {memory_gib:.1f}" if memory_gib else "")
