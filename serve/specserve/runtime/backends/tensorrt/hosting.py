"""What TensorRT-LLM needs of a machine, and how Triton is started for it. The llmapi backend shares much of this."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...api.manifest import TensorRtEngine
from ..hosting import Fact, Job, Launch, Machine

TARGETED_RELEASE = "1.2.1"

# The newest of NVIDIA's Triton images for each TensorRT-LLM release.
_IMAGE_TAGS = {"1.2.1": "26.07", "1.2.0": "26.03", "1.1.0": "26.02", "1.0.0": "25.10", "0.21.0": "25.08"}


def release_of(version: str, parts: int = 2) -> tuple[int, ...]:
    """1.3.0rc2 is (1, 3). Text that is no version comes before every release."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split(".")))[:parts] if numbers else ()


def has_engines(version: str) -> bool:
    return (1, 0) <= release_of(version) < (1, 3)


def image_for(version: str = TARGETED_RELEASE) -> str:
    tag = _IMAGE_TAGS.get(version)
    return f"nvcr.io/nvidia/tritonserver:{tag}-trtllm-python-py3" if tag else f"an image with TensorRT-LLM {version}"


def find_trtllm_build() -> str | None:
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = shutil.which("trtllm-build", path=folders)
    return program and os.path.abspath(program)


def busy_cores(ranks: Sequence[int], instances: int) -> int:
    """For engines with these numbers of ranks: a core for each rank, for each instance, and for Triton itself.

    Each engine also has two threads that spin while they wait for MPI's messages, even on an idle server. Setting
    `recv_poll_period_ms` would make them sleep, but could add that period twice to every call.
    """
    return sum(ranks) + 2 * len(ranks) + instances + 1


def check_machine(machine: Machine, job: Job) -> Iterator[Fact]:
    engines = [entry.tensorrt for entry in job.manifest.engines if entry.tensorrt] if job.manifest else []
    use_image = f"Use {image_for(engines[0].version if engines else TARGETED_RELEASE)}."
    for engine in engines:
        yield from _check_engine(machine, engine)
    if job.builds:  # Serving engines does not import tensorrt_llm.
        yield _check_toolchain(machine.version("tensorrt_llm"))
        yield check_pyarrow(machine)
    yield from check_common(machine, job, use_image)
    if job.serves:  # `doctor` asks for the smallest pair.
        ranks = [len(engine.gpus) for engine in engines] or [1, 1]
        yield _check_cores(machine.cpu_count, busy_cores(ranks, job.manifest.instances if job.manifest else 1))
    if job.serves and "tensorrtllm" in (machine.triton_backends() or ()):
        yield Fact("tensorrtllm backend", "present")
    elif job.serves:  # `serve` still tries, since a script around Triton may name another folder of backends.
        yield Fact("tensorrtllm backend", "Triton's tensorrtllm backend was not found.", use_image, not job.manifest)


def check_common(machine: Machine, job: Job, use_image: str) -> Iterator[Fact]:
    """What TensorRT-LLM needs with engines and without them."""
    yield from machine.check_placement(job.gpus)
    yield machine.check_driver()
    if not job.serves:
        return
    if mpirun := shutil.which("mpirun"):
        yield Fact("mpirun", mpirun)
    else:
        fix = f"{use_image} Outside it, run: apt-get install openmpi-bin"
        yield Fact("mpirun", "TensorRT-LLM needs mpirun, which is not on PATH.", fix)
    if machine.triton_backends() is None:
        yield Fact("tritonserver", "TensorRT-LLM needs tritonserver, which is not on PATH.", use_image)


def check_pyarrow(machine: Machine) -> Fact:
    """A pyarrow that does not suit numpy breaks any import of tensorrt_llm."""
    pyarrow, numpy = machine.version("pyarrow"), machine.version("numpy")
    if pyarrow and numpy and machine.version("tensorrt_llm"):
        probe = machine.run_python("import pyarrow")
        if probe and probe.returncode and "numpy" in probe.stderr.lower():
            found = f"pyarrow {pyarrow} refuses numpy {numpy}, so TensorRT-LLM cannot be imported."
            wanted = "'pyarrow<26'" if release_of(numpy) < (2,) else "--upgrade pyarrow"
            return Fact("pyarrow", found, f"Run: pip install {wanted}")
    return Fact("pyarrow", pyarrow or "not installed, and not needed")


def _check_cores(available: int, needed: int) -> Fact:
    if available >= needed:
        return Fact("cores", str(available))
    found = f"TensorRT-LLM's engines and Triton keep {needed} CPU cores busy, and this process may use {available}."
    fix = "Every round will be slower. Give it more, as with Docker's --cpus or `specserve deploy --cpus`."
    return Fact("cores", found, fix, fatal=False)


def _check_toolchain(version: str | None) -> Fact:
    found, fix = f"TensorRT-LLM {version}", f"Use {image_for()}."
    if version is None:
        return Fact("engines", "TensorRT-LLM is not installed.", f'{fix} Outside it, run: pip install ".[tensorrt]"')
    if release_of(version) < (1, 0):
        return Fact("engines", f"{found} is too old; specserve needs 1.0 to {TARGETED_RELEASE}.", fix)
    if not has_engines(version):
        last = f"{TARGETED_RELEASE} is the last release that does"
        return Fact("engines", f"{found} builds no engines; {last}.", f"Set `backend: llmapi`, or use {image_for()}.")
    if program := find_trtllm_build():
        return Fact("engines", program)
    return Fact("engines", f"{found} is installed, but trtllm-build is not on PATH.", fix)


def _check_engine(machine: Machine, engine: TensorRtEngine) -> Iterator[Fact]:
    """An engine runs only with the release and on the model of GPU that built it."""
    name, image, wanted = engine.triton_model, image_for(engine.version), engine.gpu_name
    if (version := machine.version("tensorrt_llm")) != engine.version:
        here = f"this machine has {version}" if version else "it is not installed here"
        found = f"{name} was built with TensorRT-LLM {engine.version}, and {here}."
        yield Fact("engines", found, f"Serve it in {image}, or build it again where it will run.")
    for number, actual in enumerate(machine.gpu_names):
        if number not in engine.gpus or wanted is None or machine.is_gpu(number, wanted):
            continue
        found = f"{name} was built for {wanted}, but GPU {number} is {actual}."
        # Release 0.1 recorded the card's name for an engine built on a slice, so this may still be the right slice.
        if machine.is_gpu(number, wanted, or_its_card=True):
            fix = "Unless it was built on such a slice, it may not fit or run. Build it here."
            yield Fact("GPUs", found, fix, fatal=False)
        else:
            fix = f"An engine runs only on the model of GPU that built it: build it here, in {image}."
            yield Fact("GPUs", found, fix)


def calling_threads(slots: int) -> int:
    """Each request has one call at a time. A hung draft may keep one thread more, and the target needs another."""
    return slots + 2


def launch(machine: Machine, gpus: Sequence[int], slots: int) -> Launch:
    """The engines are Triton models, which run in orchestrator mode. Each chooses its own GPUs among all of them."""
    visible = range(len(machine.gpu_names))
    environment = {"TRTLLM_ORCHESTRATOR": "1", "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "1"}
    # The backend gives each rank 512 MiB buffers for sending its KV cache to other servers, which we never do. At a
    # size of zero it allocates none. A number without a unit is an error.
    environment["TRTLLM_KVCACHE_TRANSFER_BUFFER_SIZE"] = "0B"
    if machine.has_mig_slices:  # Listing the slices makes CUDA number them as we do.
        environment["CUDA_VISIBLE_DEVICES"] = machine.device_names(visible)
    # Each BLS call holds one of these threads until it is answered, and a stop and a response each need one too.
    # They take turns, so every thread beyond the need makes the others' caches colder.
    pool = f"--backend-config=python,thread-pool-size={calling_threads(slots) + 2}"
    return under_mpi(max(len(visible), max(gpus) + 1), environment, pool)


def under_mpi(gpu_count: int, environment: Mapping[str, str], *flags: str) -> Launch:
    """One Triton under MPI, from which TensorRT-LLM spawns a worker for each rank."""
    return Launch(
        # Left alone, mpirun binds Triton and its Python to one core, and counts cores before it lets workers spawn.
        wrapper=["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1"],
        flags=[
            "--model-load-thread-count=1",  # An engine sizes its cache by the memory that is free as it loads.
            "--enable-peer-access=false",
            *flags,
            *(f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(gpu_count)),
        ],
        environment={
            # Every rank is on this machine, and the launcher's `preload.c` lets them listen only on loopback.
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_btl_tcp_if_include": "lo",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            **environment,
        },
        # Open MPI refuses a list of interfaces to exclude beside our list of those to include.
        dropped_variables=("OMPI_MCA_oob_tcp_if_exclude", "OMPI_MCA_btl_tcp_if_exclude"),
        has_workers=True,
    )
