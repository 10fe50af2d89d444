"""Which checkpoints TensorRT-LLM's engines compute faithfully. Its converter would accept many others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...models import stored_tensors
from ...models.architecture import unsupported_rope, window_period
from ...models.checkpoint.quantization import StoredQuantization
from ...models.config import GEMMAS
from ...models.features import Refusal, unimplemented, unreadable, unusual_features
from ...models.plan import ModelPlan

# The converter reads these in 16 bits, and every other linear layer as quantized.
_UNQUANTIZED = re.compile(r"(lm_head|embed_tokens|(^|[.*])gate|shared_expert_gate|router|norm)[.*]*$")
_NEWER_NAMES = re.compile(r"^model\.language_model\.|\.experts\.gate_up_proj$")
_LONGROPE_POSITIONS = 128000  # The converter uses LongRoPE exactly when the context is at least this long.
# The settings that the converter assumes in a checkpoint of AutoAWQ or GPTQ.
_GROUPWISE_SETTINGS: dict[str, tuple[object, ...]] = {
    "bits": (4,),
    "group_size": (64, 128),
    "version": (None, "gemm", "GEMM"),  # AWQ's packing
    "zero_point": (None, True),
    "desc_act": (None, False),  # GPTQ's reordering of rows
    "checkpoint_format": (None, "gptq"),
    "lm_head": (None, False),
    "dynamic": (None, {}),
    "modules_in_block_to_quantize": (None,),
}


@dataclass(frozen=True)
class Converter:
    """What TensorRT-LLM's converter does correctly for one family.

    For anything not listed here, it either fails after the weights are downloaded, or writes a wrong model.
    """

    keys: tuple[str, ...] = ()  # the config keys from `models/features.py` that it implements
    ropes: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    quantizations: tuple[str, ...] = ("int8", "int4", "fp8", "awq", "w4a8_awq", "nvfp4")  # those it can apply
    # The quantized checkpoints that it reads: by Model Optimizer's algorithm, or by another tool's method.
    stored: tuple[str, ...] = ("FP8", "NVFP4", "awq", "gptq")
    attention_bias: bool = True
    tensor_parallel: bool = True


_MIXTURE = Converter(
    keys=("num_experts", "num_local_experts"),
    quantizations=("int8", "int4", "fp8", "awq"),
    stored=("FP8", "NVFP4", "awq"),
)
_GEMMA = Converter(
    keys=("hidden_act", "final_logit_softcapping"),  # transformers ignores Gemma's hidden_act.
    ropes=("default",),
    quantizations=("int8", "int4", "fp8", "awq", "w4a8_awq"),
    stored=(),
    attention_bias=False,
)

CONVERTERS = {
    "llama": Converter(),
    "mistral": Converter(),
    "qwen2": Converter(),
    "qwen3": Converter(attention_bias=False),
    "mixtral": _MIXTURE,
    "qwen2_moe": replace(_MIXTURE, quantizations=("int8", "int4"), stored=()),
    "qwen3_moe": replace(_MIXTURE, attention_bias=False),
    "gemma2": replace(_GEMMA, keys=(*_GEMMA.keys, "attn_logit_softcapping")),
    "gemma3_text": replace(_GEMMA, ropes=("default", "linear")),
    "phi3": Converter(
        keys=("partial_rotary_factor", "auto_map"),  # its published code is the same model as transformers' own
        ropes=("default", "longrope"),
        quantizations=("fp8", "awq", "w4a8_awq", "nvfp4"),
        stored=(),
        tensor_parallel=False,  # one rank would get all of the MLP's gate, and the other all of its input
    ),
    "granite": Converter(
        keys=("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
    ),
}


def refusals(model: ModelPlan) -> Iterator[Refusal]:
    if refusal := unreadable(model, "tensorrt", CONVERTERS):
        yield refusal
        return
    converter = CONVERTERS[model.architecture.family]
    for feature in (
        *unusual_features(model, converter.keys),
        *unsupported_rope(model.architecture.rope, converter.ropes),
    ):
        yield unimplemented(feature, "tensorrt")
    for feature in _dropped_features(model, converter):
        yield Refusal(f"has {feature}, which TensorRT-LLM's converter drops")
    if stored := model.checkpoint.quantization:
        for how in _unread_quantization(stored, converter):
            yield Refusal(
                f"is quantized by {stored.label}{how}, which TensorRT-LLM's converter does not read "
                f"for a {model.architecture.class_name}",
                "Name the original checkpoint, and set `quantization`.",
            )


def tensor_refusals(model: ModelPlan) -> Iterator[Refusal]:
    # The converter takes either table for the other. Gemma, Phi-3 and calibration go through other loaders.
    takes_either = model.architecture.family not in (*GEMMAS, "phi3") and not model.spec.calibration
    if refusals := list(stored_tensors.tensor_refusals(model, ["head only"] if takes_either else [])):
        yield from refusals
        return
    # transformers 5 has these names in memory, and restores the published ones as it saves.
    names = stored_tensors.stored_shapes(model.checkpoint)
    if newer := next(filter(_NEWER_NAMES.search, names), None):
        reason = f"has tensors under names that TensorRT-LLM's converter does not know, such as {newer!r}"
        yield Refusal(reason, stored_tensors.SAVE_AGAIN)


def _dropped_features(model: ModelPlan, converter: Converter) -> Iterator[str]:
    shape, config = model.architecture, model.checkpoint.text_config
    if shape.mlp_bias:
        yield "mlp_bias"
    if shape.output_bias and not converter.attention_bias:
        yield "attention_bias"
    if shape.family == "qwen2_moe" and not shape.qkv_bias:
        yield "qkv_bias = false"
    if shape.family == "phi3" and shape.head_size * shape.heads != shape.hidden_size:
        yield f"head_dim = {shape.head_size}"
    positions = config.get("max_position_embeddings") or 0
    if shape.family == "phi3" and (shape.rope["rope_type"] == "longrope") != (positions >= _LONGROPE_POSITIONS):
        yield f"rope of type {shape.rope['rope_type']} with max_position_embeddings = {positions}"
    if shape.family in GEMMAS and not shape.tied_embeddings:
        yield "a head of its own (tie_word_embeddings = false)"
    if shape.family == "gemma3_text" and not window_period(shape.windows):
        yield "layer_types that follow no regular pattern"
    if shape.family == "gemma3_text" and "sliding_attention" in (config.get("rope_parameters") or {}):
        yield "rope scaling on its sliding layers"  # The older config keys cannot express this.


def _unread_quantization(stored: StoredQuantization, converter: Converter) -> Iterator[str]:
    """What the converter cannot read of a quantized checkpoint, as phrases that follow the method's name."""
    if (stored.algorithm or stored.method) not in converter.stored:
        yield ""
        return
    if stored.kv_cache not in (None, "FP8"):
        yield f" with a KV cache in {stored.kv_cache}"
    for key, values in () if stored.algorithm else _GROUPWISE_SETTINGS.items():
        if stored.settings.get(key) not in values:
            yield f" with {key} = {str(stored.settings.get(key))[:80]}"
    if unusual := [pattern for pattern in stored.skipped if not _UNQUANTIZED.search(pattern)]:
        yield f" with {unusual[0]} left out"
