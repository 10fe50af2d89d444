"""The shared secret, TLS, and the routes that are closed."""

import asyncio
import json
import os
import ssl

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from specserve import AccessDenied, AsyncClient, Client, InvalidRequest, Tls, Unavailable
from specserve.launch.endpoints import Endpoints
from specserve.launch.security import Security
from support.certificates import issue
from support.commands import FREE_PORTS, build_repository, cli, http, serving
from support.machines import GpuMachine

SECRET = "s3cret:with=odd,signs"
CLOSED = [
    ("v2/logging", {"log_verbose_level": 1}),
    ("v2/trace/setting", {"trace_level": ["TIMESTAMPS"]}),
    ("v2/models/tiny/trace/setting", {"trace_level": ["TIMESTAMPS"]}),
    ("v2/systemsharedmemory/status", None),
    ("v2/repository/models/tiny/unload", {}),
    ("v2/repository/models/tiny/load", {}),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_target, tiny_draft):
    """On tensorrt, whose engines are models of their own."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "secret.txt").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    with GpuMachine(folder / "machine").active():
        repository = build_repository(folder, tiny_target, tiny_draft, backend="tensorrt")
        with serving(repository, "--secret-file", folder / "secret.txt", "--openai-port", 0) as server:
            yield server


def test_the_secret_admits_a_client(guarded, monkeypatch):
    async def ask():
        async with AsyncClient(guarded.url, secret=SECRET) as client:
            return await client.generate("Hi", max_tokens=5)

    monkeypatch.setenv("SPECSERVE_SECRET", SECRET)
    with Client(guarded.url) as client:
        assert client.generate("Hi", max_tokens=5).token_ids == asyncio.run(ask()).token_ids
    cli("health", "--url", f"http://{guarded.address('HTTP')}")
    body = {"prompt": "Hi", "max_tokens": 2}
    assert http(guarded.address("OpenAI"), "v1/completions", body, {"Authorization": f"Bearer {SECRET}"})[0] == 200
    assert SECRET not in guarded.stderr + guarded.ready_line


@pytest.mark.parametrize("secret", [None, "wrong"])
@pytest.mark.parametrize("model", ["tiny", "tiny_target", "tiny_draft"])
def test_no_route_generates_without_it(guarded, secret, model):
    for name in (model, None):
        with Client(guarded.url, name, secret=secret) as client, pytest.raises(AccessDenied):
            client.generate("Hi")
    headers = {"specserve-secret": secret, "Authorization": f"Bearer {secret}"} if secret else {}
    for route in ("generate", "generate_stream", "infer", "versions/1/generate"):
        assert http(guarded.address("HTTP"), f"v2/models/{model}/{route}", {"text_input": "Hi"}, headers)[0] == 403
    assert http(guarded.address("OpenAI"), "v1/completions", {"prompt": "Hi"}, headers)[0] == 401
    with (
        grpc.insecure_channel(guarded.url, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="restricted"),
    ):
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            service_pb2.ModelInferRequest(model_name=model), timeout=30
        )


def test_control_routes_are_closed_with_the_secret_and_with_none(guarded, tiny_repository):
    with serving(tiny_repository) as unguarded:
        for server in (guarded, unguarded):
            for route, body in CLOSED:
                status, text = http(server.address("HTTP"), route, body, {"specserve-secret": SECRET})
                assert status >= 400
                assert "restricted" in text or "not allowed" in text
            with (
                grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0)]) as channel,
                pytest.raises(grpc.RpcError, match="restricted"),
            ):
                service_pb2_grpc.GRPCInferenceServiceStub(channel).LogSettings(
                    service_pb2.LogSettingsRequest(), timeout=30
                )


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tiny_repository, tmp_path, mutual):
    authority, other = issue(tmp_path, "authority"), issue(tmp_path, "other")
    ours, caller, stranger = (
        issue(tmp_path, "llm.test", authority),
        issue(tmp_path, "app", authority),
        issue(tmp_path, "stranger", other),
    )
    flags = [
        "--tls-cert",
        ours.cert.name,
        "--tls-key",
        ours.key.name,
        *["--tls-client-ca", authority.cert.name] * mutual,
    ]
    with serving(tiny_repository, *flags, "--openai-port", 0, cwd=tmp_path) as server:

        def works(tls):
            with Client(server.url, tls=tls, retries=0) as client:
                try:
                    return bool(client.generate("Hi", max_tokens=2).token_ids)
                except Unavailable:
                    return False

        assert works(Tls(authority.cert, caller.cert, caller.key, "llm.test"))
        assert works(Tls(authority.cert, server_name="llm.test")) != mutual
        assert works(Tls(authority.cert, stranger.cert, stranger.key, "llm.test")) != mutual
        assert not works(Tls(other.cert, caller.cert, caller.key, "llm.test"))
        assert not works(Tls(authority.cert, caller.cert, caller.key, "another.test"))
        assert not works(False)
        identity = ["--tls-client-cert", caller.cert, "--tls-client-key", caller.key, "--tls-server-name", "llm.test"]
        cli("health", "--url", server.url, "--tls-ca", authority.cert, *identity)

        context = ssl.create_default_context(cafile=authority.cert)
        context.check_hostname, body = False, {"prompt": "Hi", "max_tokens": 2}
        if mutual:
            with pytest.raises(OSError):  # noqa: PT011
                http(server.address("OpenAI"), "v1/completions", body, context=context)
            context.load_cert_chain(caller.cert, caller.key)
        assert json.loads(http(server.address("OpenAI"), "v1/completions", body, context=context)[1])["choices"]


def test_with_tls_plain_http_stays_on_loopback_unless_asked(tiny_repository, tmp_path, monkeypatch):
    ours = issue(tmp_path, "llm.test")
    monkeypatch.setenv("SPECSERVE_SECRET", SECRET)
    flags = [tiny_repository, "--dry-run", "--host", "0.0.0.0", "--tls-cert", ours.cert, "--tls-key", ours.key]
    command = cli("serve", *flags).stdout
    assert all(
        f"--{flag} " in command
        for flag in ("grpc-address=0.0.0.0", "http-address=127.0.0.1", "metrics-address=127.0.0.1")
    )
    assert SECRET not in command
    assert "--http-address=0.0.0.0" in cli("serve", *flags, "--http-host", "0.0.0.0").stdout


def test_listening_beyond_loopback_with_neither_is_warned_of(tmp_path):
    assert "neither TLS nor a secret" in Security().warnings(Endpoints("0.0.0.0").beyond_loopback())[0]
    assert not Security().warnings(Endpoints("localhost").beyond_loopback())
    assert not Security(SECRET).warnings(Endpoints("0.0.0.0").beyond_loopback())
    anyone, plain = Security(cert=tmp_path).warnings(["grpc", "http"])
    assert "admits every caller" in anyone
    assert "plain text and with no secret" in plain


def test_unusable_secrets_and_certificates_are_refused(tiny_repository, tmp_path):
    first, second, serve = issue(tmp_path, "first"), issue(tmp_path, "second"), ["serve", tiny_repository, *FREE_PORTS]
    assert (
        "not a PEM certificate and its key"
        in cli(*serve, "--tls-cert", first.cert, "--tls-key", second.key, status=1).stderr
    )
    assert "needs both" in cli(*serve, "--tls-cert", first.cert, status=1).stderr
    (tmp_path / "empty").write_text("\n")
    assert "printable ASCII" in cli(*serve, "--secret-file", tmp_path / "empty", status=2).stderr
    with serving(tiny_repository, wait=False, env={**os.environ, "SPECSERVE_SECRET": ""}) as server:
        assert server.process.wait(60) == 2
    with pytest.raises(InvalidRequest, match="Cannot read"):
        Client(tls=Tls(tmp_path / "absent.pem"))
