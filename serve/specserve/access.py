"""The shared secret, as the server and its clients both take it."""

import re
from pathlib import Path

from .cli.text_files import read_text
from .runtime.api.errors import InvalidRequest

SECRET_VARIABLE = "SPECSERVE_SECRET"
ANONYMOUS_VARIABLE = "SPECSERVE_ALLOW_ANONYMOUS"
ANONYMOUS_ADVICE = f"To serve everyone, pass --allow-anonymous or set {ANONYMOUS_VARIABLE}=1."
HTTP_HEADER = "specserve-secret"
GRPC_HEADER = f"triton-grpc-protocol-{HTTP_HEADER}"


def checked_secret(secret: str, source: str = "The secret") -> str:
    """It travels in a header. The message never shows it."""
    if not re.fullmatch(r"[!-~]{1,512}", secret.strip()):
        raise InvalidRequest(
            f"{source} must be 1 to 512 printable ASCII characters, without spaces. "
            "Make one with `openssl rand -hex 32`."
        )
    return secret.strip()


def read_secret(file: Path | None, variable: str | None) -> str | None:
    """From the file if there is one, else from the variable's value. An empty secret is an error."""
    if file:
        return checked_secret(read_text(file.expanduser()), f"The secret in {file}")
    return None if variable is None else checked_secret(variable, "The secret in the environment")
