"""The `cpu` backend: specserve's own kernels, run in this process."""

from ..record import IN_PROCESS_OPTIONS, Backend

# It is part of every engine's cache key, so raise it with any change to what `stored.py` describes.
ENGINE_FORMAT = 2

BACKEND = Backend(
    name="cpu",
    image="specserve:cpu",
    quantizations=("none", "int8"),
    draft_quantization="int8",
    options=IN_PROCESS_OPTIONS,
    device="cpu",
    needs=("[cpu]", "protobuf"),
    modules=("onnx", "ml_dtypes"),  # Only a build needs the compiler, so the builder checks for that.
    in_process=True,
    exact=True,
    paged_kv=True,
    builds_engines=True,
)
