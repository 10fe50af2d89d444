"""Certificate authorities made for one test."""

import datetime
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder, name, authority=None):
    """A certificate for the host `name`, or without an authority, a new authority."""
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    made = SimpleNamespace(cert=folder / f"{name}.crt", key=folder / f"{name}.key", private=private, subject=subject)
    signer, day = authority or made, datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        signer.subject, subject, private.public_key(), x509.random_serial_number(), now - day, now + day
    )
    extension = x509.SubjectAlternativeName([x509.DNSName(name)]) if authority else x509.BasicConstraints(True, None)
    pem = serialization.Encoding.PEM
    made.cert.write_bytes(
        builder.add_extension(extension, False).sign(signer.private, hashes.SHA256()).public_bytes(pem)
    )
    made.key.write_bytes(private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return made
