"""What the two clients share: the address, deadlines, choosing a model, and gRPC's errors."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import grpc

from ..runtime.errors import DeadlineExceeded, InvalidRequest, ServerError, SpecserveError, Unavailable, brief

DEFAULT_URL = "127.0.0.1:8001"
DEFAULT_TIMEOUT = 600.0
READY_POLL_SECONDS = 0.1

_URL = re.compile(r"(?:grpc://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::(\d{1,5}))?/?")


class Deadline:
    def __init__(self, seconds: float) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not 0 < seconds < math.inf:
            raise InvalidRequest(f"timeout is {brief(seconds)}, but must be a positive number of seconds.")
        self.seconds = seconds
        self._end = time.monotonic() + min(seconds, 1e8)  # gRPC overflows on much more

    @property
    def remaining(self) -> float:
        return max(0.0, self._end - time.monotonic())


class BaseClient:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        match = _URL.fullmatch(url.strip())
        if not match or not 0 < int(match[2] or 1) < 2**16:
            raise InvalidRequest(f"The url is {brief(url)}, but must be the gRPC HOST:PORT, as in {DEFAULT_URL}.")
        self.url = f"{match[1]}:{match[2] or 8001}"
        self.model = model
        self.timeout = Deadline(timeout).seconds
        self._closed = False
        self._channel_options: list[tuple[str, object]] = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            # gRPC's default backoff grows to two minutes, long after a restarted server is back.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if match[1] in ("localhost", "[::1]") or match[1].startswith("127."):
            self._channel_options.append(("grpc.enable_http_proxy", 0))

    def _deadline(self, timeout: float | None) -> Deadline:
        if self._closed:
            raise SpecserveError("This client is closed. Make a new one.")
        return Deadline(self.timeout if timeout is None else timeout)

    def _choose_model(self, metadata: Mapping[str, Any]) -> str:
        public = [name for name, model in metadata.items() if "messages" in (i.name for i in model.inputs)]
        if len(public) > 1:
            raise InvalidRequest(f"{self.url} serves {', '.join(sorted(public))}. Choose one with model=.")
        if not public:
            raise Unavailable(f"{self.url} has no specserve model ready. Wait for it, or check the address.")
        return public[0]

    def _cut_short(self) -> Unavailable:
        return Unavailable(f"{self.url} ended the stream before the answer was complete. Send it again.")

    def _never_ready(self, deadline: Deadline, reason: object) -> DeadlineExceeded:
        return DeadlineExceeded(f"{self.url} was not ready within {deadline.seconds:g} s. {reason}")

    @contextmanager
    def _translated(self, deadline: Deadline) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
            if code == grpc.StatusCode.DEADLINE_EXCEEDED or not deadline.remaining:
                raise DeadlineExceeded(
                    f"{self.url} did not finish within {deadline.seconds:g} s. Raise timeout, or ask for less."
                ) from error
            if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise Unavailable(
                    f"Cannot reach {self.url} ({details}). "
                    "Check that `specserve serve` is running and that this is its gRPC port."
                ) from error
            raise ServerError(f"{self.url} answered {code.name}: {details}") from error
