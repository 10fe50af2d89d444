"""What TensorRT-LLM would refuse only after an hour, or undo without a word."""

from collections.abc import Iterator

from specserve.bench.prompts import PromptFileError
from specserve.gpus import Gpu

from ..errors import Finding
from .conversion import calibration_samples
from .quantization import AWQ_GROUP_SIZE, SCHEMES
from .settings import EngineSettings


def check_engine(engine: EngineSettings, gpu: Gpu | None, building: bool) -> Iterator[Finding]:
    problems = list(_ignored_features(engine))
    if building:
        problems += [*_numbers(engine, gpu), *_calibration(engine), *_shapes(engine), *_flags(engine)]
    for message, fix in problems:
        yield Finding("error", message, fix)


def _ignored_features(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    model, shape = engine.model, engine.model.architecture
    for key, dropped in (("mlp_bias", shape.mlp_bias), ("attention_bias", shape.qkv_bias and shape.family == "qwen3")):
        if dropped:
            yield f"The {model.label} has {key}, which TensorRT-LLM's converter drops.", "Use `backend: torch` for it."
    if windows := [window for window in shape.windows if window and window < model.max_seq_len]:
        yield (
            f"The {model.label} has sliding_window = {windows[0]}, which its engine would not apply.",
            f"Set max_seq_len to {windows[0]} or less; it is {model.max_seq_len}.",
        )


def _numbers(engine: EngineSettings, gpu: Gpu | None) -> Iterator[tuple[str, str]]:
    role, quantization = engine.model.role, engine.model.quantization
    if engine.dtype == "float32":
        yield f"{role}.dtype is float32, which paged context attention lacks.", "Use float16 or bfloat16."
    if engine.kv_algorithm and not engine.scheme.allows_fp8_kv_cache:
        allowed = ", ".join(name for name, scheme in SCHEMES.items() if scheme.allows_fp8_kv_cache)
        yield (
            f"{role}.kv_cache_quantization is fp8 with quantization {quantization}. TensorRT-LLM would turn "
            "paged context attention off, and speculation needs it.",
            f"Set quantization to one of {allowed}, or leave the cache unquantized.",
        )
    if gpu and not engine.scheme.runs_on(gpu.sm):
        others = ", ".join(name for name, scheme in SCHEMES.items() if scheme.runs_on(gpu.sm))
        yield (
            f"A {role} with quantization {quantization} needs {engine.scheme.gpus}, and {gpu.name} is SM {gpu.sm}.",
            f"Use one of {others}." if others else "Draft-target decoding does not run on this GPU.",
        )


def _calibration(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    role, quantization, file = engine.model.role, engine.model.quantization, engine.model.spec.calibration
    if engine.scheme.calibrated and not file:
        yield (
            f"{role}.quantization is {quantization}, which is calibrated on sample text.",
            f"Set {role}.calibration to a file of a few hundred texts like your traffic (text, CSV or JSON Lines).",
        )
    elif file and not engine.scheme.calibrated:
        yield f"{role}.calibration is set, but quantization {quantization} uses none.", "Remove it."
    elif file:
        try:
            calibration_samples(engine.model)
        except PromptFileError as error:
            yield f"{role}.calibration: {error}", ""


def _shapes(engine: EngineSettings) -> Iterator[tuple[str, str]]:
    model, shape, ranks = engine.model, engine.model.architecture, engine.tensor_parallel

    def splits(count: int) -> bool:
        sizes = (shape.heads, shape.hidden_size, shape.intermediate_size)
        return not any(size % count for size in sizes) and not (shape.kv_heads % count and count % shape.kv_heads)

    widths = (shape.hidden_size, shape.intermediate_size, shape.heads * shape.head_size)
    tile = AWQ_GROUP_SIZE if "awq" in model.quantization else 64 if model.quantization in ("int8", "int4") else 1
    if not splits(ranks):
        yield (
            f"{model.role}.tensor_parallel is {ranks}, which does not split its {shape.heads} heads, "
            f"{shape.kv_heads} KV heads and widths of {shape.hidden_size} and {shape.intermediate_size} evenly.",
            f"Use one of {', '.join(str(count) for count in range(1, 9) if splits(count))}.",
        )
    elif uneven := [width for width in widths if width // ranks % tile]:
        yield (
            f"Quantization {model.quantization} needs each rank's widths in multiples of {tile}, and the "
            f"{model.label} has {uneven[0]} over {ranks} ranks.",
            "Use another quantization, or fewer ranks.",
        )
    if (asked := engine.plan.recipe.limits.max_num_tokens) and asked < model.max_seq_len:
        yield (
            f"limits.max_num_tokens is {asked}, but each round sends the whole sequence, up to {model.max_seq_len}.",
            "Raise it, or leave it out.",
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
