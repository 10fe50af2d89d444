"""One Triton process: started, waited for, and stopped without leaving anything behind."""

import ctypes
import http.client
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from ..runtime.manifest import Manifest
from .command import launch_command
from .endpoints import Endpoints, LaunchError
from .log import ServerLog

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 10
_PR_SET_PDEATHSIG = 1


class Server:
    """Triton on a model repository, for the length of a `with` block."""

    def __init__(self, root: Path, endpoints: Endpoints, verbose: bool = False) -> None:
        self.root = root.resolve()
        self.manifest = Manifest.read(self.root)
        self.endpoints = endpoints.claimed()
        self._verbose = verbose
        self._shm_prefix = f"specserve_{secrets.token_hex(6)}_"

    def __enter__(self) -> "Server":
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specserve-")))
            triton = launch_command(self.root, self.manifest, self.endpoints, scratch, self._shm_prefix)
            prctl = ctypes.CDLL(None).prctl
            self.process = subprocess.Popen(
                triton.command,
                env={**os.environ, **triton.environment},
                cwd=self.root,  # engine paths in the repository are relative to it
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A terminal's Ctrl-C must reach only us, and Triton must not outlive us.
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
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
            self.check_alive()
            if self._is_ready():
                self._log.serving = True
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def check_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            self._kill_group()
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            when = "serving" if self._log.serving else f"loading {self.root}"
            raise LaunchError(f"Triton {how} while {when}:\n{self._log.reason()}")

    def _is_ready(self) -> bool:
        with closing(http.client.HTTPConnection(self.endpoints.url("http"), timeout=1)) as connection:
            try:
                # Not the server's own route, which any stray folder in the repository keeps unready.
                connection.request("GET", f"/v2/models/{self.manifest.name}/ready")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _stop(self) -> None:
        if self._log.serving:  # while it loads, Triton ignores signals
            self._log.serving = False
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
        self._kill_group()
        self.process.wait()
        for region in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            region.unlink(missing_ok=True)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
