"""The `tensorrt` backend: TensorRT-LLM engines, called through Triton's `tensorrtllm` backend."""

from ..record import USUAL_OPTIONS, Backend

# These three hold for anything that runs on TensorRT-LLM.
QUANTIZATIONS = ("none", "int8", "int4", "fp8", "awq", "w4a8_awq", "nvfp4")
NEEDS = ("[build]", "protobuf", "GPUs", "driver", "mpirun", "pyarrow")
MODEL_KEYS = (
    *("dtype", "gpus", "tensor_parallel", "expert_parallel"),
    *("kv_cache_quantization", "calibration", "build_flags"),
)

BACKEND = Backend(
    name="tensorrt",
    image="specserve:gpu",
    quantizations=QUANTIZATIONS,
    options=(*USUAL_OPTIONS, "min_tokens"),  # TensorRT-LLM cannot turn prefix reuse off for one request.
    device="gpu",
    needs=(*NEEDS, "engines", "tensorrtllm backend"),
    model_keys=MODEL_KEYS,
    in_nvidia_image=True,
    orchestrator=True,
    builds_engines=True,
    max_instances=16,
)
