"""Finds the settings that TensorRT-LLM would refuse only late in a build, or would silently change."""

from collections.abc import Iterator

from specserve.bench.prompts import PromptFileError
from specserve.machine.gpu_catalog import Gpu

from ...errors import Finding
from ...models.config import GEMMAS
from ...models.features import check_longrope, check_window
from ...models.layers import experts_of
from ...models.sizes import check_expert_parallel
from ...recipe.trtllm_options import AWQ_GROUP_SIZE, SCHEMES
from ..support import check_overridden_keys, other_backends
from .conversion import calibration_samples
from .settings import EngineSettings
from .support import CONVERTERS


def check_engine(engine: EngineSettings, gpu: Gpu | None, building: bool) -> Iterator[Finding]:
    model = engine.model
    yield from check_window(model, "its engine")
    yield from check_longrope(model)
    if model.role == "target" and model.architecture.family in GEMMAS and (windows := engine.attention_windows):
        yield Finding(
            "note",
            f"Past {min(windows)} tokens the {model.label} needs TensorRT-LLM's sliding windows, "
            "which are unconfirmed together with drafts.",
            "Run `specserve verify` with prompts longer than that.",
        )
    if (asked := engine.plan.recipe.limits.max_num_tokens) and asked < (
        least := max(model.max_seq_len, engine.max_num_tokens)
    ):
        reason = "a step must hold a whole sequence, and every request's draft" if building else "its engine takes more"
        message = f"limits.max_num_tokens is {asked}, but for the {model.label} {reason}."
        yield Finding("error", message, f"Set it to {least}, or leave it out.")
    if not building:
        return
    yield from check_overridden_keys(model)
    yield from check_expert_parallel(model, engine.tensor_parallel)
    problems = list(_converter_limits(engine))
    problems = problems or [*_precision(engine, gpu), *_calibration(engine), *_shapes(engine)]
    for message, fix in (*problems, *_flags(engine)):
        yield Finding("error", message, fix)


def _converter_limits(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    model, stored = engine.model, engine.model.checkpoint.quantization
    converter, kind = CONVERTERS[model.architecture.family], model.architecture.class_name
    asked = f"{model.role}.quantization is {model.quantization}"
    if stored and model.quantization != stored.name:
        yield f"{asked}, but {model.checkpoint.name} is already quantized by {stored.label}.", "Remove the key."
    elif not stored and model.quantization not in ("none", *converter.quantizations):
        yield (
            f"{asked}, which TensorRT-LLM's converter does not apply correctly to a {kind}.",
            f"Use one of {', '.join(('none', *converter.quantizations))}.",
        )
    if engine.tensor_parallel > 1 and not converter.tensor_parallel:
        yield (
            f"The {model.label} is to run on {engine.tensor_parallel} GPUs, "
            f"but TensorRT-LLM's converter splits the MLP of a {kind} wrongly.",
            f"Use one GPU. On several, {other_backends(model, 'tensorrt')}",
        )
    if engine.expert_parallel > 1 and engine.calibrates:
        yield (
            f"{asked}, and TensorRT-LLM does not calibrate with expert_parallel.",
            "Remove one of them, or name a checkpoint that is already quantized.",
        )


def _precision(engine: EngineSettings, gpu: Gpu | None) -> Iterator[tuple[str, str]]:
    role, quantization = engine.model.role, engine.model.quantization
    stored = engine.model.checkpoint.quantization
    if engine.dtype == "float32":
        yield f"{role}.dtype is float32, which paged context attention lacks.", "Use float16 or bfloat16."
    if engine.kv_algorithm and not engine.scheme.allows_fp8_kv_cache:
        allowed = ", ".join(name for name, scheme in SCHEMES.items() if scheme.allows_fp8_kv_cache)
        yield (
            f"{role}.kv_cache_quantization is fp8 with quantization {quantization}. TensorRT-LLM would turn "
            "paged context attention off, and speculation needs it.",
            "Leave the cache unquantized."
            if stored
            else f"Set quantization to one of {allowed}, or leave the cache unquantized.",
        )
    if gpu and not engine.scheme.runs_on(gpu.sm):
        others = ", ".join(name for name, scheme in SCHEMES.items() if scheme.runs_on(gpu.sm))
        fix = f"Name the original checkpoint, with one of {others}." if stored else f"Use one of {others}."
        yield (
            f"A {role} with quantization {quantization} needs {engine.scheme.gpus}, and {gpu.name} is SM {gpu.sm}.",
            fix if others else "Draft-target decoding does not run on this GPU.",
        )


def _calibration(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    role, quantization, file = engine.model.role, engine.model.quantization, engine.model.spec.calibration
    if engine.calibrates and not file:
        yield (
            f"{role}.quantization is {quantization}, which is calibrated on sample text.",
            f"Set {role}.calibration to a file of a few hundred texts like your traffic (text, CSV or JSON Lines).",
        )
    elif file and not engine.calibrates:
        user = "a checkpoint that is already quantized" if engine.scheme.calibrated else f"quantization {quantization}"
        yield f"{role}.calibration is set, but {user} uses none.", "Remove it."
    elif file:
        try:
            calibration_samples(engine.model)
        except PromptFileError as error:
            yield f"{role}.calibration: {error}", ""


def _shapes(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    model, shape, ranks = engine.model, engine.model.architecture, engine.tensor_parallel
    experts, stored = experts_of(model.checkpoint), model.checkpoint.quantization
    # Each group of expert_parallel gets whole experts. An expert is split only among the GPUs of its group.
    mlps = [(shape.intermediate_size, 1)]
    if experts:
        mlps = [(experts.width, engine.expert_parallel), (experts.shared_width, 1)]

    def splits(count: int) -> bool:
        sizes = [shape.heads, shape.hidden_size, *(width * groups for width, groups in mlps)]
        if shape.family in GEMMAS:
            # Gemma's converter splits the embeddings too, and replicates KV heads only if there is just one.
            sizes += [shape.vocab_size, *([shape.kv_heads] if shape.kv_heads > 1 else [])]
        return not any(size % count for size in sizes) and not (shape.kv_heads % count and count % shape.kv_heads)

    widths = [(shape.hidden_size, 1), *mlps, (shape.heads * shape.head_size, 1)]
    tile = AWQ_GROUP_SIZE if "awq" in model.quantization else 64 if model.quantization in ("int8", "int4") else 1
    tile = (stored and stored.group_size) or tile
    if not splits(ranks):
        yield (
            f"{model.role}.tensor_parallel is {ranks}, which does not split its {shape.heads} heads, "
            f"{shape.kv_heads} KV heads and widths of {shape.hidden_size} and {mlps[0][0]} evenly.",
            f"Use one of {', '.join(str(count) for count in range(1, 9) if splits(count))}.",
        )
    elif uneven := [width for width, groups in widths if width * groups // ranks % tile]:
        yield (
            f"Quantization {model.quantization} needs each rank's widths in multiples of {tile}, and the "
            f"{model.label} has {uneven[0]} over {ranks} ranks.",
            f"Use another {'checkpoint' if stored else 'quantization'}, or fewer ranks"
            + (", or raise expert_parallel, which keeps experts whole." if experts else "."),
        )


def _flags(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    flags, llama = engine.extra_flags, engine.model.architecture.family == "llama"
    nvfp4 = engine.model.quantization == "nvfp4"
    needs = {
        "--reduce_fusion": (llama and engine.tensor_parallel > 1, "a Llama on several GPUs"),
        "--user_buffer": (flags.get("--reduce_fusion") == "enable", "--reduce_fusion enable"),
        "--norm_quant_fusion": (
            llama and nvfp4 and flags.get("--reduce_fusion") != "enable",
            "a Llama in nvfp4 and no --reduce_fusion",
        ),
        "--gemm_plugin": (not nvfp4 or flags.get("--gemm_plugin") == "nvfp4", "a quantization other than nvfp4"),
    }
    for flag, (met, need) in needs.items():
        if flags.get(flag, "disable") != "disable" and not met:
            where = f"{engine.model.role}.build_flags"
            yield f"{where} has {flag} {flags[flag]}, which trtllm-build drops without {need}.", "Remove it."
