"""What the two gRPC clients share: their settings, and how they read a server's list of models."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..runtime.api.access import SECRET_VARIABLE, grpc_metadata
from ..runtime.api.errors import DeadlineExceeded, InvalidRequest, SpecserveError, Unavailable, brief
from ..runtime.api.results import Chunk, ModelInfo
from ..runtime.api.streams import GRACE_SECONDS
from ._channel import DEFAULT_URL, Tls
from ._protocol import Prompt
from ._replicas import Replica, Replicas
from ._retries import Attempts, Deadline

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
        self._route: str | None = None  # If this name or hub id is set, only replicas that serve it are used.
        self.timeout = Deadline(timeout).seconds
        self.retries = retries
        self._tls = Tls() if tls is True else tls or None
        if self._tls:
            self._tls.credentials()  # This reports a missing file at once.
        secret = os.environ.get(SECRET_VARIABLE) if secret is None else secret
        self._metadata = grpc_metadata(secret)

    def _attempts(self, timeout: float | None, retries: int | None = None) -> Attempts:
        self._replicas.check_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        return Attempts(self._replicas, deadline, self.retries if retries is None else retries, self._route)

    def _call_options(self, attempts: Attempts) -> dict[str, Any]:
        """The keyword arguments of a gRPC call that has one response."""
        return {"timeout": attempts.deadline.remaining, "metadata": self._metadata}

    def _stream_method(self, replica: Replica, attempts: Attempts) -> Callable[..., Any]:
        """gRPC's deadline only ends a stream that a stop has failed to end."""
        timeout = attempts.deadline.remaining + GRACE_SECONDS
        return partial(replica.stub.ModelStreamInfer, timeout=timeout, metadata=self._metadata)

    def _choose_model(self, replica: Replica, metadata: Mapping[str, Any]) -> str:
        public = public_models(replica, metadata)
        if len(public) > 1:
            raise InvalidRequest(
                f"{replica.url} serves {', '.join(sorted(public))}. Choose one with model=.", param="model"
            )
        return public[0]

    def _never_ready(self, deadline: Deadline, reason: object) -> DeadlineExceeded:
        return DeadlineExceeded(f"{self.url} was not ready within {deadline.seconds:g} s. {reason}")


def public_models(replica: Replica, metadata: Mapping[str, Any]) -> list[str]:
    """The names of the models that take requests, which the engines behind them do not."""
    if names := [name for name, model in metadata.items() if "messages" in (i.name for i in model.inputs)]:
        return names
    raise Unavailable(f"{replica.url} has no specserve model ready. Wait for it, or check the address.")


def cut_short(replica: Replica) -> Unavailable:
    return Unavailable(f"{replica.url} ended the stream before the answer was complete. Send it again.")


def with_runtime_facts(info: ModelInfo, answer: Chunk) -> ModelInfo:
    """Add what only a running server knows, from its answer to a request with `DESCRIBE_ID`."""
    return replace(info, exact=json.loads(answer.text)["exact"])


def model_info(config: Any) -> ModelInfo:
    info = ModelInfo.from_parameters(config.name, {key: value.string_value for key, value in config.parameters.items()})
    if info.options is None:
        raise SpecserveError(
            f"The server of {config.name} runs release 0.1, which does not say what it supports. "
            "Restart it with this release's `specserve serve`, which takes the same repository."
        )
    return info


def checked_prompts(prompts: Iterable[Prompt], concurrency: int) -> list[Prompt]:
    """Check the arguments of `generate_many`."""
    if isinstance(concurrency, bool) or not isinstance(concurrency, int) or concurrency < 1:
        raise InvalidRequest(
            f"concurrency is {brief(concurrency)}, but must be a whole number from 1.", param="concurrency"
        )
    if isinstance(prompts, (str, Mapping)) or not isinstance(prompts, Iterable):
        raise InvalidRequest(
            f"prompts is {brief(prompts)}, but must be a list of prompts. For one, call generate.", param="prompts"
        )
    return list(prompts)
