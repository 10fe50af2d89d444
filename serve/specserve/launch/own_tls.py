"""The TLS settings with which `serve` calls its own Triton."""

import datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ..client import Tls


def own_tls(server_cert: Path, mutual: bool) -> Tls:
    """Under mutual TLS it has a certificate made for this run, which Triton must be told to trust."""
    cert, key = _self_signed() if mutual else (None, None)
    return Tls(server_cert.read_bytes(), cert, key, _name_in(server_cert))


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
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "specserve serve")])
    valid = now - datetime.timedelta(days=1), now + datetime.timedelta(days=36500)
    cert = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    return cert.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
