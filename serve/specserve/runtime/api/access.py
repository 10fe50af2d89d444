"""The shared secret, which the server requires and its clients send."""

import re

from .errors import InvalidRequest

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
