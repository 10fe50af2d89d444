"""The shared secret, which the server requires and its clients send."""

import re
from pathlib import Path

from .runtime.api.errors import InvalidRequest

SECRET_VARIABLE = "SPECSERVE_SECRET"
ANONYMOUS_VARIABLE = "SPECSERVE_ALLOW_ANONYMOUS"
ANONYMOUS_ADVICE = f"To serve everyone, pass --allow-anonymous or set {ANONYMOUS_VARIABLE}=1."
HTTP_HEADER = "specserve-secret"
GRPC_HEADER = f"triton-grpc-protocol-{HTTP_HEADER}"


def checked_secret(secret: str, source: str = "The secret") -> str:
    """Check that the secret can travel in a header. The error never shows it."""
    if not re.fullmatch(r"[!-~]{1,512}", secret.strip()):
        raise InvalidRequest(
            f"{source} must be 1 to 512 printable ASCII characters, without spaces. "
            "Make one with `openssl rand -hex 32`."
        )
    return secret.strip()


def read_secret(file: Path | None, variable: str | None) -> str | None:
    """Read the secret from the file if there is one, or else from the variable's value. It must not be empty."""
    if file:
        from .cli.text_files import read_text  # The client imports this module, and must not load the command line.

        return checked_secret(read_text(file.expanduser()), f"The secret in {file}")
    return None if variable is None else checked_secret(variable, "The secret in the environment")
