"""Calls the Hugging Face hub, retries failures that may be transient, and explains the others."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from specserve.cli.progress import say
from specserve.runtime.api.files import DiskFull, writing_to

from ...errors import BuildError, RecipeError

Result = TypeVar("Result")

_WAITS = (1, 2, 4, 8, 16)  # the seconds before each retry, unless the hub says how long to wait
_LONG_TIMEOUT = 330  # for one call with its retries; the hub's rate limits reset every five minutes
_SHORT_TIMEOUT = 5  # for a caller that can do without the hub
_SET_TOKEN = "set HF_TOKEN to a token that may read it"


class HubUnreachable(BuildError):
    """The hub neither served nor refused a model, so files that were downloaded earlier may be used."""

    def __init__(self, model: str, cause: str, fix: str) -> None:
        super().__init__(f"Cannot download {model}: {cause}. {fix}, or name a local folder.")
        self.cause, self.fix = cause, fix


def ask_hub(model: str, revision: str | None, call: Callable[[], Result], patient: bool = True) -> Result:
    deadline, waits = time.monotonic() + (_LONG_TIMEOUT if patient else _SHORT_TIMEOUT), iter(_WAITS)
    while True:
        try:
            with writing_to(Path(constants.HF_HUB_CACHE), "HF_HUB_CACHE"):
                return call()
        except DiskFull as error:
            raise BuildError(f"Cannot save {model} in the hub's cache. {error}") from error
        except Exception as error:  # connection errors differ with the hub client's HTTP library
            response = _response_of(error)
            wait = _wait_after(response, next(waits, None))
            if wait is None or time.monotonic() + wait > deadline:
                raise _explained(error, response, model, revision) from error
            say(f"The hub answered {response.status_code} for {model}. Trying again in {wait} s.")
            time.sleep(wait)


def _response_of(error: BaseException | None) -> Any:
    """The hub's client reports most refusals of a download as a lost connection, with the refusal as its cause."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _is_transient(response: Any) -> bool:
    return response is not None and (response.status_code == 429 or response.status_code >= 500)


def _wait_after(response: Any, usual: int | None) -> int | None:
    if usual is None or not _is_transient(response):
        return None
    told = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", "").strip())
    if not told and response.status_code == 429:
        # This means that no requests remain for t seconds.
        told = re.search(r"r=0;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    return int(told[1]) if told else usual


def _explained(error: Exception, response: Any, model: str, revision: str | None) -> RecipeError | BuildError:
    if isinstance(error, hub_errors.HFValidationError):
        return RecipeError(f"{model!r} is neither a folder nor a hub id: {error}")
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return RecipeError(f"{model} has no revision {revision!r}. Name one of its branches, tags or commits.")
    if isinstance(error, OSError) and error.filename:
        return BuildError(f"Cannot save {model} in the hub's cache: {error}. Set HF_HOME to another folder.")
    if response is None:
        if constants.HF_HUB_OFFLINE:
            return HubUnreachable(model, "HF_HUB_OFFLINE is set", "Unset it")
        return HubUnreachable(model, str(error.__cause__ or error).rstrip("."), "Check the connection")
    status = response.status_code
    if status == 429:
        fix = "Try again in a few minutes" + ("" if hub.get_token() else " or set HF_TOKEN, which raises the limit")
        return HubUnreachable(model, "the hub limits the rate of requests (429)", fix)
    if _is_transient(response):
        return HubUnreachable(model, f"the hub fails with status {status}", "Try again later")
    return RecipeError(_refusal(response, model, revision))


def _refusal(response: Any, model: str, revision: str | None) -> str:
    status, gated = response.status_code, response.headers.get("X-Error-Code") == "GatedRepo"
    said = f"{status}: {words!r}" if (words := response.headers.get("X-Error-Message")) else status
    if status == 401 and hub.get_token():  # With a valid token, the status would be 403 or 404.
        return (
            f"The hub does not accept the token for {model} ({said}). It may be mistyped, expired or revoked. "
            "Set HF_TOKEN to a valid one, or run `hf auth login` again."
        )
    if gated and status == 401:
        return f"{model} is gated. Accept its licence on the hub, and {_SET_TOKEN}."
    if gated:
        return (
            f"{model} is gated, and the token's account has not been granted access ({said}). "
            "Accept its licence on the hub with that account, and wait for approval if it needs any."
        )
    if status == 403:
        return (
            f"The hub forbids reading {model} ({said}). If the model is gated or private, {_SET_TOKEN}; "
            "a fine-grained token needs permission to read gated repositories."
        )
    if status not in (401, 404) or response.headers.get("X-Error-Code") == "EntryNotFound":
        return f"The hub refuses {response.url} ({said}). See the model's page, or name a local folder."
    at = f" at revision {revision!r}" if revision else ""
    return (
        f"{model}{at} is not on the hub, and is not a folder beside the recipe. "
        f"Check the spelling; if the model is private, {_SET_TOKEN}."
    )
