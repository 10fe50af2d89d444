"""The memory plan: what each engine takes on each GPU, and the KV cache that is left for it.

TensorRT-LLM's default is a share of whatever is free as an engine loads, so the first of two
engines would starve the second. Absolute budgets make the order irrelevant. An engine with
windows of several sizes ignores its budget, so it gets a share that is enough in either order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import psutil

from specserve.runtime.api.manifest import Footprint, Role, gpus_of
from specserve.runtime.engine.resources import HEADROOM_BYTES, memory_limit

from ..errors import Finding
from ..recipe.schema import NODE_GPUS

GIB = 2**30
TOKENS_PER_BLOCK = 32
CUDA_BYTES = 0.75 * GIB  # for each process: a context with its libraries, as an estimate
_HEADROOM = 0.05  # what kv_cache_free_gpu_mem_fraction leaves


@dataclass(frozen=True)
class MemoryPlan:
    kv_tokens: dict[Role, int]
    findings: list[Finding]
    kv_shares: dict[Role, float] = field(default_factory=dict)


def in_blocks(tokens: int) -> int:
    """The tokens of TensorRT-LLM's KV cache that a sequence takes, in whole blocks and with one to spare."""
    return (-(-tokens // TOKENS_PER_BLOCK) + 1) * TOKENS_PER_BLOCK


def plan_memory(
    parts: Sequence[Footprint],
    sequences: int,
    memory_gib: float | None,
    paged: bool = True,
    server_gpu: int | None = None,
) -> MemoryPlan:
    """Give every engine room for the same number of full-length sequences: `sequences`, or as many as fit.

    Triton's own process has a CUDA context on `server_gpu`.
    """
    findings, fitting, shares = [], float(sequences), None
    gpus = [
        _Gpu(number, [part for part in parts if number in part.gpus], CUDA_BYTES * (number == server_gpu), memory_gib)
        for number in gpus_of(parts)
    ]
    if memory_gib is None and any(part.takes_share for part in parts):
        message = "The KV cache of a model with sliding windows is a share of its GPU's memory, which is not known."
        findings.append(Finding("error", message, "Set `gpu:` or gpu_memory_gib."))
    elif memory_gib is None:
        findings.append(Finding("warning", "No GPU is here or named, so the fit is unchecked.", "Set `gpu:` to check."))
    else:
        fitting = min(fitting, *(gpu.room for gpu in gpus))
        while fitting >= 1 and (shares := _shares(gpus, fitting)) is None:
            fitting = max(1.0, 0.97 * fitting) if fitting > 1 else 0.0
        if fitting < 1:
            findings += _too_small(gpus)
    if fitting >= 1:
        findings += [Finding("note", f"GPU {gpu.number}: {gpu.breakdown(fitting)}.") for gpu in gpus]
    if server_gpu is not None and server_gpu not in [gpu.number for gpu in gpus]:
        message = f"No engine is on GPU {server_gpu}, but Triton itself takes about {CUDA_BYTES / GIB} GiB there."
        findings.append(Finding("note", message, "To keep it off, choose the GPUs with CUDA_VISIBLE_DEVICES instead."))
    if 1 <= fitting < sequences:
        message = f"The KV caches hold {fitting:.1f} full-length requests, not limits.max_batch_size ({sequences})."
        waiting = Finding("warning", message, "Shorter requests still run together; long ones will wait.")
        findings.append(waiting if paged else Finding("error", message, "Lower it, or limits.max_seq_len."))
    budgets = {part.role: int(fitting * part.sequence_tokens) // TOKENS_PER_BLOCK * TOKENS_PER_BLOCK for part in parts}
    return MemoryPlan(budgets, findings, shares or {})


@dataclass(frozen=True)
class _Gpu:
    number: int
    parts: Sequence[Footprint]
    server: float  # the bytes that Triton's own process takes
    memory_gib: float | None

    @property
    def free(self) -> float:
        """The bytes that are free before any engine loads."""
        return (self.memory_gib or 0) * GIB - self.server

    @property
    def headroom(self) -> float:
        return _HEADROOM * (self.memory_gib or 0) * GIB

    @property
    def room(self) -> float:
        """How many full-length sequences its KV caches have room for."""
        spare = self.free - self.headroom - sum(part.fixed for part in self.parts)
        return spare / max(sum(part.kv_per_sequence for part in self.parts), 1)

    def breakdown(self, sequences: float) -> str:
        others = {name: size for name, size in (("Triton", self.server), ("headroom", self.headroom)) if size}
        return _as_sum(_terms(self.parts, sequences) | others, self.memory_gib)


def _too_small(gpus: Sequence[_Gpu]) -> list[Finding]:
    if full := [gpu for gpu in gpus if gpu.room < 1]:
        more = "GPUs (tensor_parallel, or gpus for the draft)"
        if len(gpus) >= NODE_GPUS:
            more = "machines (nodes and pipeline_parallel, on `backend: vllm`)"
        fix = f"Quantize, use more {more}, or lower limits.max_seq_len."
        if any(part.request_bytes or part.reserved_bytes for part in full[0].parts):
            fix += (
                " Windows also grow with limits.max_num_tokens, "
                "and recurrent states with speculation.max_draft_tokens and limits.max_batch_size."
            )
        return [
            Finding("error", f"Not even one request fits on GPU {gpu.number}: {gpu.breakdown(1)}.", fix) for gpu in full
        ]
    gpu = min(gpus, key=lambda gpu: gpu.room)
    message = (
        "An engine with sliding windows takes a share of whatever is free as it loads, so the first to load could "
        f"leave the other too little of GPU {gpu.number}, on which one request takes {gpu.breakdown(1)}."
    )
    return [
        Finding("error", message, "Give the draft its own GPU (draft.gpus), quantize, or lower limits.max_seq_len.")
    ]


def _shares(gpus: Sequence[_Gpu], sequences: float) -> dict[Role, float] | None:
    """The least shares that hold so many sequences whichever engine loads first, or None if there are none.

    An engine takes the most if it loads first, and finds the least if it loads last. Each larger
    share leaves the other engine less and so needs a larger share of it, until they settle.
    """
    shares = {part.role: 0.0 for gpu in gpus for part in gpu.parts if part.takes_share}
    while shares:
        before = dict(shares)
        for gpu in gpus:
            most = {
                part.role: shares[part.role] * (gpu.free - part.fixed)
                if part.takes_share
                else sequences * part.kv_per_sequence
                for part in gpu.parts
            }
            spare = gpu.free - sum(part.fixed for part in gpu.parts)
            for part in gpu.parts:
                found = spare - sum(size for role, size in most.items() if role != part.role)
                needed = sequences * part.kv_per_sequence
                if needed > found * (1 - _HEADROOM):
                    return None
                if part.takes_share:
                    shares[part.role] = max(shares[part.role], needed / found)
        if all(share <= before[role] * 1.0001 for role, share in shares.items()):
            break
    return shares


def _terms(parts: Sequence[Footprint], sequences: float) -> dict[str, float]:
    terms = {}
    for part in parts:
        terms[f"{part.role} weights"] = part.weights
        terms[f"{part.role} KV cache"] = sequences * part.kv_per_sequence + part.reserved_bytes
    workspace = sum(part.workspace for part in parts)
    return terms | ({"workspace": workspace} if workspace else {})


def _as_sum(terms: Mapping[str, float], memory_gib: float | None) -> str:
    added = " + ".join(f"{name} {size / GIB:.1f}" for name, size in terms.items())
    return f"{added} = {sum(terms.values()) / GIB:.1f} GiB" + (f" of {memory_gib:.1f}" if memory_gib else "")


def host_bytes(parts: Sequence[Footprint], sequences: float) -> dict[str, float]:
    """What models on the CPU take of the host's memory, term by term, with KV caches for so many requests."""
    return _terms(parts, sequences) | {"headroom": HEADROOM_BYTES}


def host_memory(parts: Sequence[Footprint], sequences: int) -> Finding:
    """What a server on the CPU would do with this process's memory. It is no error, since another machine may serve."""
    limit, terms = min(memory_limit(), psutil.virtual_memory().total), host_bytes(parts, sequences)
    message = f"Memory with {sequences} full-length requests: {_as_sum(terms, limit / GIB)}."
    if sum(terms.values()) <= limit:
        return Finding("note", message)
    fitting = (limit - sum(host_bytes(parts, 0).values())) / max(sum(part.kv_per_sequence for part in parts), 1)
    more = "Give it more memory, or choose smaller models."
    if fitting >= 1:
        held = int(10 * fitting) / 10
        message += f" On this machine the KV caches would hold {held} of them, and others would wait for room."
        return Finding("warning", message, "Shorter requests still run together.")
    if (tokens := int(fitting * parts[0].sequence_tokens)) > 0:
        message += f" Not even one fits on this machine, so the server would cut the context to about {tokens} tokens."
        return Finding("warning", message, f"{more} Otherwise lower limits.max_seq_len.")
    return Finding("warning", f"{message} On this machine the weights leave no room for a KV cache.", more)
