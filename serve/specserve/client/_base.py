"""What the two gRPC clients share: their settings, and making sense of what a server says it holds."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..access import GRPC_HEADER, SECRET_VARIABLE, checked_secret
from ..runtime.api.errors import DeadlineExceeded, InvalidRequest, SpecserveError, Unavailable, brief
from ..runtime.api.results import Chunk, ModelInfo
from ._attempts import Attempts, Deadline
from ._channel import Tls
from ._replicas import Replica, Replicas
from ._targets import DEFAULT_URL

DEFAULT_TIMEOUT = 600.0
READY_POLL_SECONDS = 0.1


class BaseClient:
    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        model: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = 4,
        secret: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        """`url` may name several replicas. `model` is needed only if the server holds several.

        `timeout` is seconds for a whole request, retries included. `secret` is SPECSERVE_SECRET by default.
        """
        if isinstance(retries, bool) or not isinstance(retries, int) or retries < 0:
            raise InvalidRequest(f"retries is {brief(retries)}, but must be a whole number from 0.", param="retries")
        self._replicas = Replicas(url)
        self.url = self._replicas.url
        self.model = model
        self._route: str | None = None  # A Catalog sets the name or hub id by which replicas are chosen.
        self.timeout = Deadline(timeout).seconds
        self.retries = retries
        self._tls = Tls() if tls is True else tls or None
        if self._tls:
            self._tls.credentials()  # a missing file is reported now
        secret = os.environ.get(SECRET_VARIABLE) if secret is None else secret
        self._metadata = ((GRPC_HEADER, checked_secret(secret)),) if secret else ()

    def _attempts(self, timeout: float | None, retries: int | None = None) -> Attempts:
        self._replicas.check_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        return Attempts(self._replicas, deadline, self.retries if retries is None else retries, self._route)

    def _within(self, attempts: Attempts) -> dict[str, Any]:
        """The keywords of every call to a stub."""
        return {"timeout": attempts.deadline.remaining, "metadata": self._metadata}

    def _choose_model(self, replica: Replica, metadata: Mapping[str, Any]) -> str:
        public = public_models(metadata)
        if len(public) > 1:
            raise InvalidRequest(
                f"{replica.url} serves {', '.join(sorted(public))}. Choose one with model=.", param="model"
            )
        if not public:
            raise Unavailable(f"{replica.url} has no specserve model ready. Wait for it, or check the address.")
        return public[0]

    def _never_ready(self, deadline: Deadline, reason: object) -> DeadlineExceeded:
        return DeadlineExceeded(f"{self.url} was not ready within {deadline.seconds:g} s. {reason}")


def public_models(metadata: Mapping[str, Any]) -> list[str]:
    """The names of those that take requests, as the engines behind them do not."""
    return [name for name, model in metadata.items() if "messages" in (i.name for i in model.inputs)]


def cut_short(replica: Replica) -> Unavailable:
    return Unavailable(f"{replica.url} ended the stream before the answer was complete. Send it again.")


def lacks_start_up_facts(info: ModelInfo) -> bool:
    """Whether the repository leaves something for the running server to say."""
    return info.options is not None and info.exact is None


def with_start_up_facts(info: ModelInfo, answer: Sequence[Chunk]) -> ModelInfo:
    return replace(info, exact=json.loads(answer[-1].text)["exact"])


def model_info(config: Any) -> ModelInfo:
    info = ModelInfo.from_parameters(config.name, {key: value.string_value for key, value in config.parameters.items()})
    if info.options is None:
        raise SpecserveError(
            f"The server of {config.name} runs release 0.1, which does not say what it supports. "
            "Restart it with this release's `specserve serve`, which takes the same repository."
        )
    return info
