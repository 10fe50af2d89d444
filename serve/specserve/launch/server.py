"""One Triton process: started, waited for, and stopped without leaving anything behind."""

import functools
import http.client
import os
import resource
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path

from ..runtime.api.manifest import Manifest
from ..runtime.triton.admission import CONTROL_VARIABLE
from ..unchanged import Unchanged
from .command import launch_command
from .drain import is_idle, refuse_new_requests
from .endpoints import Endpoints, LaunchError
from .log import ServerLog
from .preflight import check_servable
from .processes import ending_with_us, session_processes
from .scratch import scratch_folder
from .security import Security
from .snapshot import take_snapshot

_POLL_SECONDS = 0.05
_SCAN_SECONDS = 1.0
_EXIT_SECONDS = 10
_STACK_BYTES = 64 * 2**20
_KILLED = -signal.SIGKILL, 128 + signal.SIGKILL  # The second is how mpirun reports it.


class Server:
    """Triton on a snapshot of a model repository, for the length of a `with` block."""

    def __init__(
        self,
        root: Path,
        endpoints: Endpoints,
        verbose: bool = False,
        security: Security | None = None,
        checksums: bool = True,
    ) -> None:
        self.root = root.resolve()
        self._unchanged = Unchanged(self.root)
        self.manifest = Manifest.read(self.root)
        self.security = security or Security()
        self.security.check()
        with self._unchanged.checked():
            check_servable(root, self.manifest, checksums)
        self._ports = ExitStack()
        self.endpoints = self._ports.enter_context(endpoints.reserved())
        self._verbose = verbose
        self._dead_stubs: set[int] = set()
        self._next_scan = 0.0
        self._shm_prefix = f"specserve_{secrets.token_hex(6)}_"

    def __enter__(self) -> "Server":
        with ExitStack() as stack:
            stack.push(self._ports)
            scratch = stack.enter_context(scratch_folder())
            with self._unchanged.checked():
                take_snapshot(self.root, snapshot := scratch / "repository")
            triton = launch_command(
                self.manifest.backend, self.manifest.gpus, self.endpoints, scratch, self._shm_prefix, self.security
            )
            self._control = scratch
            self.process = subprocess.Popen(
                triton.command,
                env={**os.environ, **triton.environment, CONTROL_VARIABLE: str(scratch)},
                cwd=snapshot,  # engine paths in the repository are relative to it
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A terminal's Ctrl-C must reach only us, and Triton must not outlive us.
                start_new_session=True,
                preexec_fn=functools.partial(_prepare_child, ending_with_us(signal.SIGTERM)),
            )
            stack.callback(self._stop)
            assert self.process.stdout
            self._log = ServerLog(self.process.stdout, self._verbose)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def wait_until_ready(self, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Return whether the model became ready before `give_up` said so. Loading has no time limit."""
        while not give_up():
            # Until it is ready, Triton reads the weights from the repository itself.
            with nullcontext() if self._log.serving else self._unchanged.checked():
                self.check_alive()
                is_ready = self._is_ready()
            if is_ready:
                self._log.serving = True
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def drain(self, give_up: Callable[[], bool]) -> bool:
        """Refuse new requests, and return whether the running ones ended before `give_up` said so.

        A signal cannot do this, because Triton then also refuses the engine calls that running requests need.
        """
        refuse_new_requests(self._control)
        while not is_idle(self._control):
            if give_up():
                return False
            self.check_alive()
            time.sleep(_POLL_SECONDS)
        return True

    def check_alive(self) -> None:
        status = self.process.poll()
        if status is None and not self._lost_a_stub():
            return
        self._kill_all()
        reason = self._log.reason()
        # If one dies with their lock, the other aborts. So Python died first, unless Triton was killed.
        if status is None or (self._log.lock_was_abandoned and status not in _KILLED):
            how = "lost the model's Python process (out of memory, or deadlocked?)"
        else:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        when = "serving" if self._log.serving else f"loading {self.root}"
        raise LaunchError(f"Triton {how} while {when}:\n{reason}")

    def _lost_a_stub(self) -> bool:
        """Whether a model's Python process has died. Triton does not notice, and goes on saying that it is ready."""
        if time.monotonic() < self._next_scan:
            return False
        self._next_scan = time.monotonic() + _SCAN_SECONDS
        before = self._dead_stubs
        self._dead_stubs = {
            p.pid for p in session_processes(self.process.pid) if p.dead and p.name.startswith("triton_python")
        }
        # A stub that Triton itself ended is reaped at once, so it is not seen twice.
        return bool(before & self._dead_stubs)

    def _is_ready(self) -> bool:
        with closing(http.client.HTTPConnection(self.endpoints.url("http"), timeout=1)) as connection:
            try:
                connection.request("GET", "/v2/health/ready")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _stop(self) -> None:
        if self._log.serving:  # while it loads, Triton ignores signals
            self._log.serving = False
            # Triton gets the signal directly. mpirun would abort the engines' workers while requests are running.
            tritons = [p.pid for p in session_processes(self.process.pid) if p.name == "tritonserver"]
            with suppress(ProcessLookupError):
                os.kill(tritons[0], signal.SIGTERM) if tritons else self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
        self._kill_all()
        self.process.wait()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)

    def _kill_all(self) -> None:
        for process in session_processes(self.process.pid):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)


def _prepare_child(tie_to_us: Callable[[], None] | None) -> None:
    if tie_to_us:
        tie_to_us()
    # Triton's HTTP server copies a form-encoded body, which is curl's default, onto its stack twice.
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft < _STACK_BYTES:  # This includes "unlimited", which is -1 and gives a thread only 2 MiB.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES if hard < 0 else min(hard, _STACK_BYTES), hard))
