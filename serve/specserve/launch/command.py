"""The command line that serves a repository."""

from pathlib import Path

from ..extras import require_extra
from ..runtime.manifest import Manifest
from .endpoints import Endpoints
from .triton import Triton, find_triton


def launch_command(manifest: Manifest, endpoints: Endpoints, scratch: Path, shm_prefix: str) -> Triton:
    require_extra("cpu", "Serving a cpu repository")
    triton = find_triton(scratch)
    flags = [
        # Triton passes this path to a shell unquoted. It runs in the repository, whatever that is called.
        "--model-repository=.",
        *endpoints.flags(),
        "--disable-auto-complete-config",
        "--exit-timeout-secs=5",
        # A name of our own lets us remove what a crashed server leaves in /dev/shm.
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
        "--allow-gpu-metrics=false",
        "--pinned-memory-pool-byte-size=0",
    ]
    environment = {
        **triton.environment,
        "PYTHONDONTWRITEBYTECODE": "1",
        # The engine has its own threads, and these libraries' pools would compete with them.
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    return Triton([*triton.command, *flags], environment)
