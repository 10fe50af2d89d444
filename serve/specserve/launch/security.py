"""Who may call the server, and how its secrets are kept from the machine's other users."""

import datetime
import os
import platform
import secrets
import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from ..client import Tls
from ..runtime.api.access import ANONYMOUS_ADVICE, HTTP_HEADER, SECRET_VARIABLE, OwnPort
from ..runtime.api.files import blame_if_full
from .endpoints import HTTP_PORT, LOOPBACK, Endpoints, LaunchError

_RULE_FLAGS = ("--grpc-restricted-protocol", "--http-restricted-api")  # Their values hold secrets.

_FOR_CLIENTS = "inference,metadata,model-config,model-repository,statistics"
_FOR_NOBODY = "logging,trace,shared-memory"
_PRELOAD_SOURCE = Path(__file__).with_name("preload.c")
_INSTALL_COMPILER = "Install gcc or clang with the C library's headers, or run: pip install ziglang"


@dataclass(frozen=True)
class Security:
    secret: str | None = field(default=None, repr=False)
    cert: Path | None = None
    key: Path | None = None
    client_ca: Path | None = None
    allow_anonymous: bool = False

    def check(self) -> None:
        """Check the TLS files, because Triton reports a bad one only as a failure to listen."""
        if bool(self.cert) != bool(self.key) or (self.client_ca and not self.cert):
            raise LaunchError("TLS needs both --tls-cert and --tls-key, and --tls-client-ca needs TLS.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise LaunchError(
                f"{self.cert} and {self.key} are not a PEM certificate and its key, without a passphrase ({error})."
            ) from error
        try:
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise LaunchError(f"{self.client_ca} holds no PEM certificate ({error}).") from error

    def flags(self) -> list[str]:
        # Triton cannot turn these routes off, so they get a secret that nobody knows.
        rules = [f"{_FOR_NOBODY}:specserve-closed={secrets.token_hex(16)}"]
        rules += [f"{_FOR_CLIENTS}:{HTTP_HEADER}={self.secret}"] if self.secret else []
        flags = ["--model-control-mode=none"]
        flags += [f"{flag}={rule}" for rule in rules for flag in _RULE_FLAGS]
        files = {"server-cert": self.cert, "server-key": self.key, "root-cert": self.client_ca}
        flags += [f"--grpc-{name}={path.absolute()}" for name, path in files.items() if path]
        if self.cert:
            flags.append("--grpc-use-ssl-mutual=true" if self.client_ca else "--grpc-use-ssl=true")
        return flags

    def applied_to(self, endpoints: Endpoints) -> Endpoints:
        """Settle the addresses that were not given, and refuse any at which strangers could use the model."""
        # One upload to the HTTP port can crash Triton before it looks at the secret, and mutual TLS is not asked there.
        if endpoints.http_port is None and (endpoints.http_host or not (self.secret or self.client_ca)):
            endpoints = replace(endpoints, http_port=HTTP_PORT)
        if self.cert:  # The metrics have no TLS.
            endpoints = replace(endpoints, metrics_host=endpoints.metrics_host or LOOPBACK)
        if self.secret or self.allow_anonymous:
            return endpoints
        if not self.client_ca and endpoints.is_beyond_loopback("grpc"):
            raise LaunchError(
                f"On {endpoints.host}, anyone who can reach this machine could use the model. Set {SECRET_VARIABLE} "
                f"or pass --secret-file, or use mutual TLS with --tls-client-ca. {ANONYMOUS_ADVICE}"
            )
        if endpoints.is_beyond_loopback("http"):
            raise LaunchError(
                f"With HTTP on {endpoints.http_host}, anyone who can reach this machine could use the model, since "
                f"that port has no TLS. Set {SECRET_VARIABLE} or pass --secret-file. {ANONYMOUS_ADVICE}"
            )
        return endpoints

    def own_tls(self) -> Tls | None:
        """The settings with which `serve` calls its own Triton. Mutual TLS takes a certificate made for this run."""
        if not self.cert:
            return None
        cert, key = _self_signed() if self.client_ca else (None, None)
        return Tls(self.cert.read_bytes(), cert, key, _name_in(self.cert))

    def own_port(self, url: str, own: Tls | None) -> OwnPort:
        if not own:
            return OwnPort(url, self.secret)
        pems = (pem.decode("latin-1") if isinstance(pem, bytes) else None for pem in (own.ca, own.key, own.cert))
        return OwnPort(url, self.secret, own.server_name, tuple(pems))

    def trusting(self, own: Tls | None, scratch: Path) -> "Security":
        """These settings, with the certificate from `own_tls` added to those that Triton admits."""
        if not (self.client_ca and own and isinstance(own.cert, bytes)):
            return self
        (clients := scratch / "clients.pem").write_bytes(self.client_ca.read_bytes() + b"\n" + own.cert)
        return replace(self, client_ca=clients)


def _name_in(file: Path) -> str:
    """A name that the certificate is valid for. It need not be the loopback address that we call."""
    from cryptography import x509

    cert = x509.load_pem_x509_certificates(file.read_bytes())[0]
    alternatives = [
        name for e in cert.extensions if isinstance(e.value, x509.SubjectAlternativeName) for name in e.value
    ]
    names = [str(name.value) for name in alternatives if isinstance(name, (x509.DNSName, x509.IPAddress))]
    names += [str(name.value) for name in cert.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    return names[0].replace("*", "gateway") if names else "localhost"


def _self_signed() -> tuple[bytes, bytes]:
    """A certificate and its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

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


def compilers() -> list[list[str]]:
    """The C compilers that are here. Zig's is last, since it takes half a second longer. NVIDIA's images have clang."""
    found = [[path] for name in ("gcc", "clang") if (path := shutil.which(name))]
    if find_spec("ziglang"):
        target = f"{platform.machine()}-linux-gnu.2.17"
        found.append([sys.executable, "-m", "ziglang", "cc", "-target", target, "-rtlib=none"])
    if not found:
        raise LaunchError(
            f"Keeping Triton's secrets and prompts from other users needs a C compiler. {_INSTALL_COMPILER}"
        )
    return found


@contextmanager
def preloaded(triton: Sequence[str], scratch: Path) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Triton's command without its secrets, and the variables that hold those and load `preload.c`.

    That library gives Triton the secrets back, closes its shared memory to other users, and keeps Open MPI on loopback.
    If the library fails to load, Triton refuses the command.
    """
    command, environment = list(triton), {}
    for index, argument in enumerate(command):
        if (flag := argument.partition("=")[0]) in _RULE_FLAGS:
            variable = f"SPECSERVE_ARGUMENT_{index}"
            command[index], environment[variable] = f"{flag}=@{variable}", argument
    # It is loaded from memory, because the temporary folder may be mounted with `noexec`.
    with open(os.memfd_create("specserve-preload"), "wb", buffering=0) as library:
        library.write(_compiled(scratch))
        path = f"/proc/{os.readlink('/proc/self')}/fd/{library.fileno()}"  # mpirun does not pass descriptors on.
        environment["LD_PRELOAD"] = ":".join(filter(None, [os.environ.get("LD_PRELOAD"), path]))
        yield command, environment


def _compiled(scratch: Path) -> bytes:
    (folder := scratch / "preload").mkdir()
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR", "TMPDIR"), str(folder))
    for compiler in compilers():
        command = [*compiler, "-shared", "-fPIC", "-O2", str(_PRELOAD_SOURCE), "-o", str(folder / "preload.so")]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | caches)
        if not done.returncode:
            return (folder / "preload.so").read_bytes()
    blame_if_full(scratch.parent, "TMPDIR")
    raise LaunchError(f"{_PRELOAD_SOURCE} could not be compiled. {_INSTALL_COMPILER}\n{done.stderr[-2000:]}")
