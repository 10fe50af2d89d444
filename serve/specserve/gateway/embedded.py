"""The gateway of `serve --openai-port`, which is a client of the Triton beside it."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ..client import AsyncClient, Tls
from ..launch.endpoints import listen
from ..launch.server import Server
from .app import make_app
from .server import GatewayServer

_A_DAY = 86400  # No timeout is needed here, because callers hang up and the server times out its engines.


def beside(
    server: Server, api_key: str | None, cors_origins: Sequence[str] = ()
) -> AbstractContextManager[Callable[[], None]]:
    """Call this before the server starts. Under mutual TLS, it makes a key for this run and has the server trust it."""
    security, endpoints = server.security, server.endpoints
    tls = Tls(security.cert, server_name=_name_in(security.cert)) if security.cert else None
    if tls and security.client_ca:
        cert, key = _self_signed()
        tls = replace(tls, cert=cert, key=key)
        server.trust(cert)

    @contextmanager
    def running() -> Iterator[Callable[[], None]]:
        client = AsyncClient(
            endpoints.url("grpc"),
            server.manifest.name,
            timeout=_A_DAY,
            retries=0,
            secret=security.secret,
            tls=tls or False,
        )
        with listen(endpoints.host, endpoints.openai_port or 0, "openai") as listener:
            gateway = GatewayServer(make_app(client, api_key, cors_origins=cors_origins), listener, security)
            gateway.start()
            try:
                yield gateway.check_alive
            finally:
                gateway.stop(server.is_out_of_time)

    return running()


def _name_in(file: Path) -> str:
    """A name that the certificate is valid for. It need not be the loopback address that we call."""
    cert = x509.load_pem_x509_certificates(file.read_bytes())[0]
    alternatives = [
        name for e in cert.extensions if isinstance(e.value, x509.SubjectAlternativeName) for name in e.value
    ]
    names = [str(name.value) for name in alternatives if isinstance(name, (x509.DNSName, x509.IPAddress))]
    names += [str(name.value) for name in cert.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    return names[0].replace("*", "gateway") if names else "localhost"


def _self_signed() -> tuple[bytes, bytes]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "specserve gateway")])
    valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=36500)
    cert = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    return cert.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
