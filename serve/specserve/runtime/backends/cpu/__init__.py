"""The `cpu` backend: specserve's own kernels, run in this process."""

from collections.abc import Iterator
from importlib.util import find_spec

from ..hosting import Fact, Job, Machine
from ..record import IN_PROCESS_OPTIONS, Backend

# These are part of every engine's cache key, so add one with any change to what `stored.py` describes. An engine is
# written in the earliest that can hold it: format 3 added calibration, and format 4 layers that are not a Llama's.
UNQUANTIZED_FORMAT, CALIBRATED_FORMAT, ENGINE_FORMAT = 2, 3, 4


def _check_machine(machine: Machine, job: Job) -> Iterator[Fact]:
    if not job.builds:
        return
    yield machine.check_extra("cpu")
    if not find_spec("ziglang"):  # A repository carries its compiled kernels, so it can be served without this.
        found = "A build compiles the cpu backend's kernels, but this environment lacks ziglang."
        yield Fact("ziglang", found, 'In a clone of specserve, run: pip install ".[cpu]"', fatal=not job.serves)


BACKEND = Backend(
    name="cpu",
    image="specserve:cpu",
    quantizations=("none", "int8", "int4"),
    draft_quantization="int4",
    options=IN_PROCESS_OPTIONS,
    draft_methods=("model", "lookup", "eagle3", "mtp"),
    device="cpu",
    model_keys=("calibration",),
    check_machine=_check_machine,
    modules=("onnx", "ml_dtypes", "threadpoolctl"),
    in_process=True,
    exact=True,
    builds_engines=True,
)
