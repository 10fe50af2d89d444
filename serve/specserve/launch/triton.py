"""Triton's command, processes and log. The system's Triton is used if there is one, and otherwise the embedded one."""

import os
import re
import shlex
import shutil
import signal
import site
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from ..cli.terminal import visible
from ..machine.checks import check_embedded_triton, require
from ..machine.packages import embedded_home, libpython_folder, system_triton
from ..runtime.api.access import SECRET_VARIABLE
from ..runtime.api.files import writing_to
from ..runtime.api.wire import LOG_PREFIX
from ..runtime.backends.hosting import Launch
from .endpoints import Endpoints, LaunchError
from .security import Security

_RECORD = re.compile(r"([IWE])\d{4} [\d:.]+ +\d+ \S+\] ?(.*)")
_ESCAPES = {"n": "\n", "t": "\t"}
# Lines that Triton always logs on a machine without a GPU, and one that its next line repeats.
_NOISE = re.compile(r"CudaDriverHelper|Error: Failed to initialize NVML|DCGM unable|ERROR: Failed to create instance")
# Triton shares locks with each model's Python process. It aborts with this exception if that process dies holding one.
_ABANDONED_LOCK = "boost::interprocess::lock_exception"
_STOP_SIGNAL = re.compile(r"Signal \((2|15)\) received\.$")
EXIT_TIMEOUT_SECONDS = 5  # how long Triton waits for open connections and running requests after a signal
SECRET_REFERENCE = f"${{{SECRET_VARIABLE}:?}}"  # `as_shell` lets the shell expand this, which fails if it is unset.
_STUB_NAME = "triton_python"
_SCAN_SECONDS = 1.0
_ENVIRONMENT = {
    "AIP_MODE": "",  # Vertex AI sets it, and Triton then opens one more port, on every address and with no secret.
    "PYTHONDONTWRITEBYTECODE": "1",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # The public model's forks never use its gRPC, so its threads need not pause.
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


class ServerLog:
    """Reads Triton's output, and passes on only its warnings and errors."""

    def __init__(self, output: IO[bytes], verbose: bool) -> None:
        self.serving = False  # While Triton loads, only our own warnings are passed on, and not Triton's.
        self.lock_was_abandoned = self.python_crashed = False  # These are reliable only after `reason` has returned.
        self.stop_signal: signal.Signals | None = None  # a signal that Triton says it has received
        self._verbose = verbose
        self._lines: deque[str] = deque(maxlen=30)
        self._reader = threading.Thread(target=self._read, args=(output,), daemon=True)
        self._reader.start()

    def reason(self) -> str:
        """Why the server ended, as far as its log says."""
        self._reader.join(2)
        return "\n".join(self._lines) or "It wrote nothing."

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                line = raw.decode(errors="replace").rstrip()
                self.lock_was_abandoned |= _ABANDONED_LOCK in line
                self.python_crashed |= line.startswith("Fatal Python error")
                if received := _STOP_SIGNAL.search(line):
                    self.stop_signal = signal.Signals(int(received[1]))
                record = _RECORD.fullmatch(line)
                text = _unquoted(record[2]) if record else line
                trouble = record[1] != "I" if record else bool(line) and line[0] not in "+|"
                if trouble and not _NOISE.match(text):
                    self._lines.append(text)
                if self._verbose or (trouble and (self.serving or text.startswith(LOG_PREFIX))):
                    _forward(line if self._verbose else text)


def _unquoted(message: str) -> str:
    if not message.startswith('"'):
        return message
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), message[1:-1]).rstrip()


def _forward(text: str) -> None:
    try:
        print(visible(text), file=sys.stderr, flush=True)
    except (OSError, ValueError):  # Reading must go on, or Triton would block on a full pipe.
        return
