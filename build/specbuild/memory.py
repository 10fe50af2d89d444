"""The memory plan: what each engine takes on each GPU, and the KV cache that is left for it.

TensorRT-LLM's default is a share of whatever is free as an engine loads, so the first of two
engines would starve the second. Absolute budgets make the order irrelevant.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specserve.gpus import Gpu, gpu_named

from .errors import Finding
from .plan import Role
from .recipe import Recipe

GIB = 2**30
TOKENS_PER_BLOCK = 32
CUDA_BYTES = 0.75 * GIB  # for each process: a context with its libraries, as an estimate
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


def plan_memory(parts: Sequence[Footprint], sequences: int, memory_gib: float | None, paged: bool = True) -> MemoryPlan:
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
        waiting = Finding("warning", message, "Shorter requests still run together; long ones will wait.")
        findings.append(waiting if paged else Finding("error", message, "Lower it, or limits.max_seq_len."))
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
    return _added(terms, memory_gib)


def _added(terms: Mapping[str, float], memory_gib: float | None) -> str:
    added = " + ".join(f"{name} {size / GIB:.1f}" for name, size in terms.items())
    return f"{added} = {sum(terms.values()) / GIB:.1f} GiB" + (f" of {memory_gib:.1f}" if memory_gib else "")


def planned_gpu(recipe: Recipe, visible: Sequence[Gpu], number: int) -> Gpu | None:
    return gpu_named(recipe.gpu) if recipe.gpu else visible[number] if number < len(visible) else None


def host_memory(models: Mapping[Role, tuple[float, float]], sequences: int) -> Finding:
    """For models on the CPU, each as its weights and one full-length KV cache. The caches grow only as they fill."""
    terms: dict[str, float] = {}
    for role, (weights, sequence) in models.items():
        terms |= {f"{role} weights": weights, f"{role} KV cache": sequences * sequence}
    terms["headroom"] = GIB / 2
    here = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / GIB if hasattr(os, "sysconf") else None
    message = f"Memory with {sequences} full-length requests: {_added(terms, here)}."
    if here and sum(terms.values()) > here * GIB:
        return Finding(
            "warning", message, "On this machine, lower limits.max_seq_len or max_batch_size, or choose smaller models."
        )
    return Finding("note", message)
