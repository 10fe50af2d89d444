"""The `cpu` backend: ONNX engines that specserve writes itself, run in this process."""

from ..record import USUAL_OPTIONS, Backend

BACKEND = Backend(
    name="cpu",
    image="specserve:cpu",
    quantizations=("int8", "none"),
    options=(*USUAL_OPTIONS, "min_tokens", "reuse_prefix"),
    device="cpu",
    needs=("[cpu]", "protobuf"),
    modules=("onnxruntime", "onnx", "ml_dtypes"),
    in_process=True,
    exact=True,
    builds_engines=True,
)
