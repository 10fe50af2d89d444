"""The command line that serves a repository."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..access import SECRET_VARIABLE
from ..machine.nvml import device_names, visible_gpus
from ..runtime.backends import backend_named
from .endpoints import Endpoints
from .security import Security
from .triton import Triton, find_triton, system_binary

EXIT_TIMEOUT_SECONDS = 5  # how long Triton waits for open connections and running requests after a signal
SECRET_REFERENCE = f"${{{SECRET_VARIABLE}:?}}"  # `as_shell` lets the shell expand this, which fails if it is unset.

_ENVIRONMENT = {
    "AIP_MODE": "",  # Vertex AI sets it, and Triton then opens one more port, on every address and with no secret.
    "PYTHONDONTWRITEBYTECODE": "1",
    # These libraries' thread pools would compete with the engines'.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_CONNECTION_FLAGS = [
    "--grpc-keepalive-time=60000",  # a client that has vanished is dropped, with its requests
    "--grpc-http2-max-pings-without-data=0",
    "--grpc-http2-min-recv-ping-interval-without-data=5000",  # our client pings every 20 s
    # Clients then look the name up again, and find new replicas. Running streams go on.
    "--grpc-max-connection-age=60000",
]


def launch_command(
    backend: str,
    gpus: Sequence[int],
    endpoints: Endpoints,
    scratch: Path,
    shm_prefix: str,
    security: Security | None = None,
) -> Triton:
    """`gpus` are those that the engines run on. The command must be run in the repository's root."""
    record = backend_named(backend)
    triton = _under_mpi(gpus, record.orchestrator) if record.in_nvidia_image else _with_huge_pages(find_triton(scratch))
    flags = [
        # Triton passes this path to a shell unquoted, so it must not hold the folder's real name.
        "--model-repository=.",
        *endpoints.flags(),
        *(security or Security()).flags(),
        *_CONNECTION_FLAGS,
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={EXIT_TIMEOUT_SECONDS}",
        # A name of our own lets us remove what a crashed server leaves in /dev/shm.
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
        "--pinned-memory-pool-byte-size=0",
        *([] if record.in_nvidia_image else ["--allow-gpu-metrics=false"]),
    ]
    return Triton([*triton.command, *flags], {**triton.environment, **_ENVIRONMENT})


def as_shell(triton: Triton, root: Path | str) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in triton.environment.items()]
    words = [shlex.quote(word).replace(SECRET_REFERENCE, f"'\"{SECRET_REFERENCE}\"'") for word in triton.command]
    return f"cd {shlex.quote(str(root))} && {' '.join([*variables, *words])}"


def _with_huge_pages(triton: Triton) -> Triton:
    """Every step reads all the weights, which is a few percent faster from huge pages."""
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    return Triton(triton.command, {**triton.environment, "GLIBC_TUNABLES": tunables})


def _under_mpi(gpus: Sequence[int], orchestrator: bool) -> Triton:
    """One Triton under MPI, from which TensorRT-LLM spawns a worker for each rank."""
    # Left alone, mpirun binds Triton and its Python to one core, and counts cores before it lets workers spawn.
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1"]
    visible = visible_gpus()
    count = max(len(visible), max(gpus) + 1)
    flags = [
        "--model-load-thread-count=1",  # an engine sizes its cache by the memory that is free as it loads
        "--enable-peer-access=false",
        "--backend-config=python,thread-pool-size=128",  # each BLS call holds a thread until its first response
    ]
    # Every rank is on this machine, and `preload.c` lets them listen only on loopback.
    environment = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if orchestrator:
        environment |= {"TRTLLM_ORCHESTRATOR": "1", "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "1"}
        if any(gpu.is_slice for gpu in visible):  # Listing the slices makes CUDA number them as we do.
            environment["CUDA_VISIBLE_DEVICES"] = device_names(range(len(visible)))
    else:  # the LLM API takes the first GPUs that it sees
        environment["CUDA_VISIBLE_DEVICES"] = device_names(gpus)
        count = len(gpus)
    flags += [f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(count)]
    return Triton([*mpirun, system_binary() or "tritonserver", *flags], environment)
