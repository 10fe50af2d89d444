"""One Triton process: started, waited for, and stopped without leaving anything behind."""

import fcntl
import functools
import getpass
import http.client
import os
import resource
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ..cli.progress import say
from ..machine.checks import ThisMachine
from ..machine.packages import require_extra
from ..runtime.api.manifest import Manifest
from ..runtime.backends import backend_named
from ..runtime.backends.hosting import FAILURE_FILE, Node
from ..runtime.triton.admission import BUSY_FILE, CONTROL_VARIABLE, DRAIN_FILE
from .cleanup import TRITON_NAME, cleaned_if_killed, end_session, scratch_folder, shm_prefix
from .endpoints import LOOPBACK, Endpoints, LaunchError, listen, relaying_metrics, reserved_loopback_port
from .integrity import ReplacementGuard
from .liveness import HUNG_MESSAGE, PAUSED_MESSAGE, StreamWatch, has_failed_requests
from .nodes import check_node
from .security import Security, compilers, preloaded
from .signals import caught_signals, ending_with_us, is_urgent
from .snapshot import check_servable, take_snapshot
from .triton import EXIT_TIMEOUT_SECONDS, ServerLog, Stubs, launch_command, session_processes

_POLL_SECONDS, _WATCH_SECONDS = 0.05, 0.1
_EXIT_SECONDS = 2 * EXIT_TIMEOUT_SECONDS
_SIGNALLED_SECONDS = EXIT_TIMEOUT_SECONDS + 1  # After that, Triton has dropped its requests and hangs.
_STACK_BYTES = 64 * 2**20
_KILLED = -signal.SIGKILL, 128 + signal.SIGKILL  # The second is how mpirun reports it.


Companion = AbstractContextManager[Callable[[], None]]  # runs while the server does, and gives a check that it is alive


def check_launchable(endpoints: Endpoints, security: Security) -> Endpoints:
    """Check all that can be checked without a repository. Return the endpoints with their defaults filled in."""
    security.check()
    endpoints = security.applied_to(endpoints)
    if security.cert:
        require_extra("tls", "Serving with TLS")
    compilers()
    return endpoints


class Server:
    """Triton on a snapshot of a model repository, for the length of a `with` block.

    Leaving the block kills Triton, unless a drain has finished and has time left for it to send its last answers.
    """

    def __init__(
        self,
        root: Path,
        endpoints: Endpoints,
        verbose: bool = False,
        security: Security | None = None,
        checksums: bool = True,
        upgrade: Callable[[Path, Manifest], None] = lambda snapshot, manifest: None,
        complete: Callable[[Manifest], Manifest] = lambda manifest: manifest,
        node: Node | None = None,
    ) -> None:
        """For an older repository, `complete` fills in its manifest, and `upgrade` changes its snapshot."""
        self.root = root.resolve()
        self._guard = ReplacementGuard(self.root)
        self.manifest = complete(Manifest.read(self.root))
        check_node(self.manifest, node)
        self._node_variables = node.to_environment() if node else {}
        self.security = security or Security()
        endpoints = check_launchable(endpoints, self.security)
        self.own_tls = self.security.own_tls()
        with self._guard.checked():
            check_servable(root, self.manifest, checksums)
        backend = backend_named(self.manifest.backend)
        self._launch = backend.launch(ThisMachine(), self.manifest.gpus, self.manifest.slots)
        self._ports = ExitStack()
        self.endpoints = self._ports.enter_context(endpoints.reserved())
        self._own_port = self.security.own_port(self.endpoints.url("grpc"), self.own_tls)
        self._triton_metrics_port = self._ports.enter_context(reserved_loopback_port())
        self._verbose, self._upgrade = verbose, upgrade
        self._give_up: Callable[[], bool] | None = None

    def __enter__(self) -> "Server":
        with ExitStack() as stack:
            stack.push(self._ports)
            watching = stack.enter_context(ExitStack())  # The watcher must outlast the folder's removal.
            scratch = stack.enter_context(scratch_folder())
            watch_session = watching.enter_context(cleaned_if_killed(scratch, shm_prefix(scratch)))
            with self._guard.checked():
                take_snapshot(self.root, snapshot := scratch / "repository")
                self._upgrade(snapshot, self.manifest)
            endpoints = replace(self.endpoints, metrics_host=LOOPBACK, metrics_port=self._triton_metrics_port)
            security = self.security.trusting(self.own_tls, scratch)
            triton = launch_command(self._launch, endpoints, scratch, shm_prefix(scratch), security)
            command, preload = stack.enter_context(preloaded(triton.command, scratch))
            # mpirun takes its workers with it on SIGTERM, whereas Triton would wait a minute for running requests.
            last_signal = signal.SIGTERM if self._launch.has_workers else signal.SIGKILL
            self._control = scratch
            self.process = subprocess.Popen(
                command,
                env={
                    **{name: value for name, value in os.environ.items() if name not in self._launch.dropped_variables},
                    **triton.environment,
                    **preload,
                    **_temporary_files_in(scratch),
                    **self._own_port.to_environment(),
                    **self._node_variables,
                    CONTROL_VARIABLE: str(scratch),
                },
                cwd=snapshot,  # engine paths in the repository are relative to it
                umask=0o077,  # Prompts pass through its shared memory.
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # A terminal's Ctrl-C must reach only us, and Triton must not outlive us.
                start_new_session=True,
                preexec_fn=functools.partial(_prepare_child, ending_with_us(last_signal)),
            )
            watch_session(self.process.pid)
            assert self.process.stdout
            self._log = ServerLog(self.process.stdout, self._verbose)
            self._stubs = Stubs(self.process.pid)
            self._streams = stack.enter_context(closing(StreamWatch(self._own_port)))
            stack.callback(self._stop)
            listener = listen(self.endpoints.host_of("metrics"), self.endpoints.metrics_port, "metrics")
            stack.enter_context(relaying_metrics(listener, endpoints.url("metrics")))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run_in_foreground(
        self, on_ready: Callable[[], None], drain_seconds: float, companion: Companion | None
    ) -> None:
        """Return after SIGINT, SIGTERM or SIGHUP. Raise LaunchError if the server ends by itself."""
        with caught_signals() as received, self:
            if not self.wait_until_ready(give_up=lambda: bool(received)):
                return
            with companion or nullcontext(lambda: None) as check_companion:
                on_ready()
                while not received:
                    self.check_alive()
                    check_companion()
                    time.sleep(_WATCH_SECONDS)
                deadline = time.monotonic() + drain_seconds
                if not (was_idle := self.drain(give_up=lambda: is_urgent(received) or time.monotonic() >= deadline)):
                    self.kill()  # The companion is still running, so it can pass the error on to its callers.
                    say("Stopping with requests still running.")
            # No answer is running, so the engine gets a few seconds to stop its own workers, even after Ctrl-C.
            if was_idle and self._launch.has_workers:
                self.drain(give_up=lambda: len(received) > 1)

    def wait_until_ready(self, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Return whether the model became ready before `give_up` said so. Loading has no time limit."""
        while not give_up():
            # Until it is ready, Triton reads the weights from the repository itself.
            with nullcontext() if self._log.serving else self._guard.checked():
                self.check_alive()
                if is_ready := self._has_loaded():
                    self._stubs.note_loaded(self.manifest.instances)
                    self.check_alive()
            if is_ready:
                self._log.serving = True
                self._streams.start()
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def drain(self, give_up: Callable[[], bool]) -> bool:
        """Refuse new requests, and return whether the running ones ended before `give_up` said so.

        A signal cannot do this, because Triton then also refuses the engine calls that running requests need.
        """
        self._give_up, unsignalled = give_up, time.monotonic()
        (self._control / DRAIN_FILE).touch()
        while not self._is_idle():
            if give_up():
                return False
            if not self._log.stop_signal:
                self.check_alive()
                unsignalled = time.monotonic()
            # Triton was signalled together with us, as systemd does by default, and now keeps its own deadline.
            elif self.process.poll() is not None or time.monotonic() - unsignalled > _SIGNALLED_SECONDS:
                return False
            time.sleep(_POLL_SECONDS)
        if not self._log.stop_signal:
            self.check_alive()  # A stub that has died also looks idle.
        return True

    def is_out_of_time(self) -> bool:
        """Whether to stop waiting for finished answers to reach their callers. Only a drain has time for that."""
        return self._give_up is None or self._give_up()

    def kill(self) -> None:
        """End every process now. Running requests lose their connections, which each client reports as an error."""
        self._give_up, self._log.serving = None, False
        end_session(self.process.pid)

    def check_alive(self) -> None:
        with suppress(FileNotFoundError):
            if failure := (self._control / FAILURE_FILE).read_text(encoding="utf-8"):
                self.kill()
                raise LaunchError(failure)
        status, stopping = self.process.poll(), self._is_stopping()
        if status is None and not stopping and not self._stubs.one_has_died():
            if self._streams.have_hung:
                self.kill()
                raise LaunchError(HUNG_MESSAGE)
            return
        when = "serving" if self._log.serving else f"loading {self.root}"
        status = self.process.poll()  # Triton may have died since, and taken its stubs with it.
        was_refused = status is None and has_failed_requests(self._triton_metrics_port, self.manifest.name)
        self.kill()
        reason = self._log.reason()
        if stopping and self._log.stop_signal:
            how = f"was stopped by {self._log.stop_signal.name}"
        elif was_refused and self._log.python_crashed:
            raise LaunchError(f"{PAUSED_MESSAGE}\n{reason}")
        # Triton aborts if its Python dies holding their shared lock. So Python died first, unless Triton was killed.
        elif status is None or (self._log.lock_was_abandoned and status not in _KILLED):
            how = f"lost the model's Python process ({'it crashed' if self._log.python_crashed else 'out of memory?'})"
        else:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise LaunchError(f"Triton {how} while {when}:\n{reason}")

    def _is_idle(self) -> bool:
        """Each instance of the public model holds a shared lock on this file while it has requests."""
        with (self._control / BUSY_FILE).open("a") as busy:
            try:
                fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def _has_loaded(self) -> bool:
        """Triton opens its ports once every model has loaded, and the metrics port last. If a model fails, it exits."""
        with suppress(OSError), socket.create_connection((LOOPBACK, self._triton_metrics_port), timeout=1):
            return True
        return False

    def _is_stopping(self) -> bool:
        """Whether another program has signalled Triton. It then turns callers away, but may not exit for a minute."""
        # The log alone is no proof, because a library may print a caller's text there.
        if not self._log.stop_signal:
            return False
        # Triton closes its HTTP port first, and waits for the callers there before gRPC shows anything.
        return self._refuses_grpc() if self.endpoints.http_port is None else self._refuses_http()

    def _refuses_http(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(self.endpoints.url("http"), timeout=1)) as connection:
                connection.request("GET", "/v2/health/live")
                connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            return isinstance(error, ConnectionError)
        return False

    def _refuses_grpc(self) -> bool:
        try:
            with self._own_port.channel(grpc, grpc) as channel:
                stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
                return not stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=1).live
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.UNAVAILABLE)

    def _stop(self) -> None:
        try:
            if not self.is_out_of_time():
                self._let_triton_exit()
        finally:
            self.kill()
            self.process.wait()

    def _let_triton_exit(self) -> None:
        """Triton may still hold the ends of finished answers, and it sends them before it exits."""
        self._log.serving = False
        # Triton gets the signal directly, because mpirun would abort it.
        tritons = session_processes(self.process.pid, TRITON_NAME)
        with suppress(ProcessLookupError):
            os.kill(tritons[0].pid, signal.SIGTERM) if tritons else self.process.terminate()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.process.poll() is None and not self.is_out_of_time() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _temporary_files_in(scratch: Path) -> dict[str, str]:
    """Variables that put Triton's temporary files in the server's folder, so that they are removed with it."""
    (folder := scratch / "tmp").mkdir()
    # PyTorch's compiled kernels must outlast the server, and are by default under TMPDIR.
    kernels = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_{_user()}"
    return {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": kernels}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return f"uid_{os.getuid()}"


def _prepare_child(tie_to_us: Callable[[], None] | None) -> None:
    if tie_to_us:
        tie_to_us()
    # Triton's HTTP server copies a form-encoded body, which is curl's default, onto its stack twice.
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if soft < _STACK_BYTES:  # This includes "unlimited", which is -1 and gives a thread only 2 MiB.
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES if hard < 0 else min(hard, _STACK_BYTES), hard))
