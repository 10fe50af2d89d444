"""What TensorRT-LLM's converter does right for each family. The rest is refused before a build.

For anything not listed here, the converter either fails after the weights are downloaded, or writes a wrong model.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Converter:
    keys: tuple[str, ...] = ()  # those of `features.py` that it implements
    ropes: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    quantizations: tuple[str, ...] = ("int8", "int4", "fp8", "awq", "w4a8_awq", "nvfp4")  # that it can apply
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
