"""Triton's command, and its processes. The system's Triton is used if there is one, and otherwise the embedded one."""

import os
import shlex
import shutil
import site
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..access import SECRET_VARIABLE
from ..machine.checks import check_embedded_triton, require
from ..machine.packages import embedded_home, libpython_folder, system_triton
from ..runtime.api.disk import writing_to
from ..runtime.backends.hosting import Launch
from .endpoints import Endpoints, LaunchError
from .security import Security

EXIT_TIMEOUT_SECONDS = 5  # how long Triton waits for open connections and running requests after a signal
SECRET_REFERENCE = f"${{{SECRET_VARIABLE}:?}}"  # `as_shell` lets the shell expand this, which fails if it is unset.

_STUB_NAME = "triton_python"
_SCAN_SECONDS = 1.0
_ENVIRONMENT = {
    "AIP_MODE": "",  # Vertex AI sets it, and Triton then opens one more port, on every address and with no secret.
    "PYTHONDONTWRITEBYTECODE": "1",
    # These libraries' thread pools would compete with the engines for the cores.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_CONNECTION_FLAGS = [
    "--grpc-keepalive-time=60000",  # A client that has vanished is dropped, with its requests.
    "--grpc-http2-max-pings-without-data=0",
    "--grpc-http2-min-recv-ping-interval-without-data=5000",  # Our client pings every 20 s.
    # Clients then look the name up again, and find new replicas. Running streams go on.
    "--grpc-max-connection-age=60000",
]


@dataclass(frozen=True)
class Triton:
    command: list[str]
    environment: dict[str, str]  # added to this process's own


def launch_command(launch: Launch, endpoints: Endpoints, scratch: Path, shm_prefix: str, security: Security) -> Triton:
    """The command must be run in the repository's root."""
    if launch.wrapper:
        triton = Triton([*launch.wrapper, system_triton() or "tritonserver"], {})
    else:
        triton = Triton([binary], _python_environment()) if (binary := system_triton()) else embedded_triton(scratch)
    flags = [
        # Triton passes this path to a shell unquoted, so it must not hold the folder's real name.
        "--model-repository=.",
        *endpoints.flags(),
        *security.flags(),
        *_CONNECTION_FLAGS,
        "--disable-auto-complete-config",
        f"--exit-timeout-secs={EXIT_TIMEOUT_SECONDS}",
        # A name of our own lets us remove what a crashed server leaves in /dev/shm.
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
        "--pinned-memory-pool-byte-size=0",
        *launch.flags,
    ]
    return Triton([*triton.command, *flags], {**triton.environment, **launch.environment, **_ENVIRONMENT})


def as_shell(triton: Triton, root: Path | str) -> str:
    variables = [f"{name}={shlex.quote(value)}" for name, value in triton.environment.items()]
    words = [shlex.quote(word).replace(SECRET_REFERENCE, f"'\"{SECRET_REFERENCE}\"'") for word in triton.command]
    return f"cd {shlex.quote(str(root))} && {' '.join([*variables, *words])}"


def embedded_triton(scratch: Path) -> Triton:
    """The Triton in NVIDIA's pytriton wheel. `scratch` is a folder that lasts as long as the server does."""
    require(check_embedded_triton(), LaunchError)
    home, libpython = embedded_home(), libpython_folder()
    assert home
    assert libpython
    backend = scratch / "backends" / "python"
    with writing_to(scratch.parent, "TMPDIR"):
        # Triton refuses symbolic links here, and the wheel keeps each Python's stub elsewhere.
        shutil.copytree(home / "backends" / "python", backend, dirs_exist_ok=True)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        shutil.copy(home / "python_backend_stubs" / python / "triton_python_backend_stub", backend)
    # Without our own libpython first, the stub silently takes the system's.
    libraries = _prepended("LD_LIBRARY_PATH", libpython, home.parents[1] / "nvidia_pytriton.libs")
    return Triton(
        [str(home / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"],
        {**_python_environment(), "LD_LIBRARY_PATH": libraries},
    )


def _python_environment() -> dict[str, str]:
    # The stub embeds Python, which takes its packages from the first python3 on PATH.
    environment = {"PATH": _prepended("PATH", Path(sys.executable).parent)}
    if site.getusersitepackages() in sys.path:  # It would not find the packages of `pip install --user`.
        environment["PYTHONPATH"] = _prepended("PYTHONPATH", Path(site.getusersitepackages()))
    return environment


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


class Stubs:
    """Notices the death of a stub, which is the process that runs the Python of one model instance.

    Triton never restarts one. Triton 2.51 leaves it a zombie and says that it is ready. Current releases reap it at the
    next ready check, so that it is simply gone.
    """

    def __init__(self, session: int) -> None:
        self._session = session
        self._loaded: list[psutil.Process] | None = None
        self._expected = 0
        self._zombies: set[int] = set()
        self._next_scan = 0.0

    def note_loaded(self, expected: int) -> None:
        """Every model has loaded, so the stubs that exist now must last as long as the server.

        Another program's ready check may already have had one reaped, and there are then fewer than `expected`.
        """
        if self._loaded is None:
            self._loaded, self._expected = self._find(), expected

    def one_has_died(self) -> bool:
        if self._loaded is not None:
            return len(self._loaded) < self._expected or any(map(_has_ended, self._loaded))
        if time.monotonic() < self._next_scan:
            return False
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        # While it loads, Triton ends some stubs itself, such as the one that completes a model's configuration.
        # It reaps those at once, so they are not seen twice.
        before, self._zombies = self._zombies, {stub.pid for stub in self._find() if _has_ended(stub)}
        return bool(before & self._zombies)

    def _find(self) -> list[psutil.Process]:
        named, found = session_processes(self._session, _STUB_NAME), []
        for process in named:
            with suppress(psutil.Error):
                if process.parent() not in named:  # A stub's forks have its name too.
                    found.append(process)
        return found


def session_processes(session: int, prefix: str = "") -> list[psutil.Process]:
    """The processes of a session whose names start with the prefix, including any zombies."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):  # It has just ended, or is another user's.
            if os.getsid(pid) == session and (process := psutil.Process(pid)).name().startswith(prefix):
                found.append(process)
    return found


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
